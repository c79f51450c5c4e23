"""The lines of the log that say what was fused, and what was left and why."""

import logging

logger = logging.getLogger("halfstep.integrations.fairseq")

Outcome = tuple[str, str | None]  # a part of the run, and why it was left, if it was


def log_outcomes(outcomes: list[Outcome]) -> None:
    fused = ", ".join(part for part, reason in outcomes if reason is None)
    left = ", ".join(f"{part} ({reason})" for part, reason in outcomes if reason)
    level = logging.INFO if fused else logging.WARNING
    logger.log(level, "fused: %s; left: %s", fused or "nothing", left or "nothing")


def log_call(reason: str) -> None:
    logger.info("left, in this call and any like it: layers (%s)", reason)
