"""How the book's pages draw on `results/`, so that no figure is typed in."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace

from IPython.display import Image, Markdown, display

from dcs_fscil.core.text import markdown_text
from dcs_fscil.report.formats import Table
from dcs_fscil.report.metrics import Estimate, estimate, paired_difference
from dcs_fscil.report.results import Run
from dcs_fscil.report.schema import ArmResult
from dcs_fscil.report.style import Picture
from dcs_fscil.report.tables import last_accuracy

_said: list[str] = []  # each page runs in a process of its own
_setup: list[str] = []


def _unsaid(notes: Sequence[str], setup: Sequence[str]) -> list[str]:
    """The notes that the page has not given yet, and the set-up if it is not that of the item before."""
    new = [note for note in notes if note not in _said]
    _said.extend(new)
    if setup and list(setup) != _setup:
        _setup[:] = setup
        return [*new, *setup]
    return new


def show(*items: Table | Picture | None, setup: bool = True) -> None:
    """Display each table and picture that exists. A page that gives the `setup` itself can leave it out."""
    for item in items:
        if isinstance(item, Table):
            notes = _unsaid(item.notes, item.setup if setup else ())
            display(Markdown(replace(item, notes=notes, setup=()).markdown()))
        elif item:
            caption = " ".join([item.caption, *_unsaid((), item.setup if setup else ())])
            display(Image(item.encode("png", dpi=90)), Markdown(markdown_text(caption)))


def brief(table: Table) -> Table:
    """A table of sessions with only the first, the last, their average and the gains."""
    first, *_, last = (column for column in table.columns if column.isdigit())
    titles = {first: "First", last: "Last"}
    records = [{titles.get(column, column): cell for column, cell in row.items()} for row in table.records]
    gains = [column for column in table.columns if column.startswith("Gain")]
    notes = [note for note in table.notes if not re.search("column|each session", note)]
    return replace(table, records=records, notes=notes).only("First", "Last", "Average", *gains)


Score = Callable[[ArmResult], float]


def by_seed(run: Run, arm: str | None = None, score: Score = last_accuracy) -> dict[int, float]:
    """A score of each seed of `arm`, or of the run's only arm."""
    return {result.seed: score(result) for result in run.results.runs if arm in (None, result.arm)}


def mean_of(run: Run, arm: str | None = None, score: Score = last_accuracy) -> Estimate:
    """That score's mean over the seeds."""
    return estimate(list(by_seed(run, arm, score).values()))


def gain(run: Run, arm: str, control: str) -> Estimate:
    """The paired difference between two arms in the last session."""
    return paired_difference(by_seed(run, arm), by_seed(run, control))
