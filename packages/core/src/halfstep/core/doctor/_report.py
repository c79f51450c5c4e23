"""What a check finds, and how findings are printed."""

import dataclasses
import json
import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal

from halfstep.core.doctor._commands import reinstall_halfstep

Status = Literal["ok", "note", "problem"]


@dataclasses.dataclass
class Finding:
    """A check's result. A note needs no action; a problem breaks something, and has a fix."""

    topic: str
    status: Status
    detail: str
    fix: str | None = None
    facts: dict[str, Any] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass
class Starting:
    """Says that a check is starting, and which fix to offer if it crashes or hangs."""

    starting: str
    fix: str


def guarded(topic: str, check: Callable[[], Iterable[Finding]]) -> Iterator[Finding]:
    """Run a check, and turn whatever it raises into a finding."""
    try:
        yield from check()
    except Exception as error:
        detail = f"cannot be checked: {describe(error)}"
        yield Finding(topic, "problem", detail, reinstall_halfstep())


def describe(error: BaseException) -> str:
    """The error's type and first line only, as torch appends pages of advice and C++ frames."""
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"


def is_healthy(findings: Sequence[Finding]) -> bool:
    return all(finding.status != "problem" for finding in findings)


def as_json(findings: Sequence[Finding]) -> str:
    # docs/doctor.md promises the key "cure".
    entries = [{"cure" if k == "fix" else k: v for k, v in vars(f).items()} for f in findings]
    return json.dumps({"healthy": is_healthy(findings), "findings": entries}, indent=2)


def as_text(findings: Sequence[Finding]) -> str:
    width = max(len(finding.topic) for finding in findings)
    lines = []
    for finding in findings:
        label = "PROBLEM" if finding.status == "problem" else finding.status
        head = f"{label:<9}{finding.topic:<{width}}  "
        body = finding.detail + (f"\n-> {finding.fix}" if finding.fix else "")
        lines.append(head + textwrap.indent(body, " " * len(head)).lstrip())
    count = sum(finding.status == "problem" for finding in findings)
    return "\n".join([*lines, "", f"{count or 'No'} problem{'s' * (count != 1)} found."])
