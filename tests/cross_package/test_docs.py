"""The manual's code runs, and its links lead somewhere."""

import re
import sys
import textwrap
from pathlib import Path

import pytest

import halfstep

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/**/*.md")])


def code_blocks(page):
    """Each block with its line number. Fragments that cannot run are marked `py` instead."""
    text = page.read_text()
    for block in re.finditer(r"^( *)```python\n(.*?)^\1```", text, re.MULTILINE | re.DOTALL):
        yield text.count("\n", 0, block.start(2)), textwrap.dedent(block[2])


def name_of(page):
    return str(page.relative_to(ROOT))


@pytest.mark.parametrize("page", [page for page in PAGES if any(code_blocks(page))], ids=name_of)
def test_the_code_blocks_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    previous, namespace = halfstep.set_backend("auto"), {"__name__": "__main__"}
    try:
        for line, code in code_blocks(page):
            if accelerate := sys.modules.get("accelerate"):  # it keeps one setup for a process
                accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
            exec(compile("\n" * line + code, str(page), "exec"), namespace)
    finally:
        halfstep.set_backend(previous)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page for page in ROOT.glob("docs/*.md") if name_of(page) not in readme] == []
