"""The leaderboard's three kinds of row: measured, quoted, and not run."""

import csv
import shlex
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

from IPython.display import Markdown, display
from scipy.stats import binomtest

from dcs_fscil import cli
from dcs_fscil.core.settings import changed_settings, dotted
from dcs_fscil.experiment.config import configure
from dcs_fscil.report.formats import Table
from dcs_fscil.report.metrics import PERCENT, average, paired_difference
from dcs_fscil.report.published import published
from dcs_fscil.report.results import Run
from dcs_fscil.report.rows import CONTROL, Measure, by_benchmark, rows_of
from dcs_fscil.report.schema import Setup
from dcs_fscil.report.tables import last_accuracy, means, table_of

from .pages import by_seed, mean_of


def tested_runs(results: Path) -> list[Run]:
    """The runs directly under `results` that were scored on test images."""
    runs = [Run.open(file.parent) for file in sorted(results.glob("*/results.json"))]
    return [run for run in runs if run.results.setup.evaluate_on == "test" and not run.results.smoke]


def sampling_note(accuracy: float, images: int) -> str:
    """How far the `accuracy` on a sample of test `images` may be from that on all of them (Wilson)."""
    low, high = binomtest(round(accuracy * images / 100), images).proportion_ci(method="wilson")
    return (
        f"The last session has only {images:,} test images. "
        f"For the first row, that gives a 95% interval of {100 * low:.1f} to {100 * high:.1f}."
    )


def measured(runs: Sequence[Run]) -> list[Table]:
    """One table for each benchmark among `runs`, with the best last session first."""
    measures: dict[str, Measure] = {
        "First": lambda result: result.accuracy[0],
        "Last": last_accuracy,
        "Average": lambda result: average(result.accuracy),
    }
    tables = []
    for group in by_benchmark(runs):
        rows, results = rows_of(group), group[0].results
        records = [
            means(row, measures, PERCENT) | {f"Over {CONTROL}": row.minus(row.control(rows), last_accuracy)}
            for row in rows
        ]
        records.sort(key=lambda record: -record["Last"].mean)
        name = group[0].folder.name if results.dataset == "folder" else results.dataset
        limit = results.setup.test_limit
        notes = [sampling_note(records[0]["Last"].mean, limit * len(results.classes))] if limit else []
        tables.append(table_of(rows, f"Measured here: {name}, {results.setup.split} split", records, *notes))
    return tables


def quoted(dataset: str, pretrained: bool | None = None) -> Table:
    """The published rows of `dataset`: all of them, or those whose backbone is or is not `pretrained`."""
    rows = [
        row
        for row in published()
        if row.dataset == dataset and row.study in ("", "leaderboard")
        if pretrained in (None, row.pretraining not in (None, "none"))
    ]
    records = [
        {"Method": row.label, "Last": row.accuracy[-1], "Average": row.average}
        | {"Backbone": row.backbone, "Source": row.source}
        for row in sorted(rows, key=lambda row: -row.accuracy[-1])
    ]
    return Table("Quoted, and not measured here", records, styles={"Last": "g", "Average": "g"})


def added_in_turn(folder: Path, names: Sequence[str]) -> Table:
    """The runs `names` in `folder`, each with the settings that it changes and what that gains."""
    runs = [Run.open(folder / name) for name in names]
    records: list[dict] = []
    for before, run in zip([runs[0], *runs], runs, strict=False):
        settings = dotted(run.results.config)
        changed = [f"{key}={settings[key]}" for key in changed_settings(before.results.config, settings)]
        step = paired_difference(by_seed(run, "plus-nogen"), by_seed(before, "plus-nogen"))
        accuracies = {arm: mean_of(run, arm) for arm in (CONTROL, "plus-nogen")}
        records.append(
            {"Added": ", ".join(changed) or "nothing", **accuracies, "Gain": step if changed else None}
        )
    return Table("Last-session accuracy (%)", records, ["Gain is that of plus-nogen over the row above."])


def searched(path: Path) -> Markdown:
    """The table of a file that `scripts/search_settings.py` wrote."""
    lines = ["| Arm | Setting | Values |", "| --- | --- | --- |"]
    candidates = csv.DictReader(path.read_text().splitlines())
    for (arm, setting), rows in groupby(candidates, lambda row: (row["arm"], row["setting"])):
        cells = [
            ("**{value}** ({accuracy})" if row["chosen"] == "True" else "{value} ({accuracy})").format(**row)
            for row in rows
        ]
        lines.append(f"| `{arm}` | `{setting}` | {'; '.join(cells)} |")
    return Markdown("\n".join(lines))


def missing_arms(command: str, runs: Sequence[Run]) -> list[str]:
    """The arms of `command` that none of `runs` has on the same data, backbone, epochs and generator."""
    options = cli._parser().parse_args(shlex.split(command.replace("\\\n", ""))[1:])
    config = configure(options.preset, None, cli._settings(options))
    setup = Setup.model_validate(config.model_dump())
    generator = {"generator_kind", "generator_model"} if setup.generator == "none" else set()
    alike = [
        run
        for run in runs
        if run.results.setup.model_dump(exclude=generator) == setup.model_dump(exclude=generator)
    ]
    return [arm for arm in config.arms if all(each.arm != arm for run in alike for each in run.results.runs)]


def show_not_run(runs: Sequence[Run], *commands: str) -> None:
    """Display each of `commands`, with those of its arms that have no result among `runs`."""
    for command in commands:
        missing = ", ".join(f"`{arm}`" for arm in missing_arms(command, runs))
        status = (
            f"**Not run:** {missing}. The command is"
            if missing
            else "Every arm of this command has been run:"
        )
        display(Markdown(f"{status}\n\n```sh\n{command}\n```"))
