"""Writes a run as one self-contained HTML page."""

from __future__ import annotations

from collections import Counter

from jinja2 import Environment, PackageLoader, StrictUndefined

from autokernel.errors import MachineError
from autokernel.records import Profile, Result
from autokernel.report.figures import figure
from autokernel.store import Run


def write_report(run: Run, profile: Profile | None, result: Result) -> None:
    templates = Environment(loader=PackageLoader("autokernel.report", ""), autoescape=True, undefined=StrictUndefined)
    templates.filters["figure"] = figure
    page = templates.get_template("run.html").render(
        info=run.info(),
        profile=profile,
        result=result,
        sources={winner.task.name: winner.candidate.source for winner in run.winners()},
        statuses=Counter(attempt.latest.status.value for attempt in run.attempts() if attempt.latest),
    )
    try:
        result.report.write_text(page, encoding="utf-8")
    except OSError as failure:
        raise MachineError(f"Cannot write {result.report}: {failure.strerror}.", "Free some space.") from None
