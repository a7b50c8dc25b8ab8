"""Reads the files in `results/speed/`, and draws their tables."""

from pathlib import Path
from statistics import median
from typing import Annotated, Literal, Self

from pydantic import BaseModel, Field, PositiveFloat

from dcs_fscil.report.formats import Cell, Table
from dcs_fscil.report.schema import FORMAT, read_result_file


class Series(BaseModel):
    """One side's figure in each repeat."""

    name: str
    values: Annotated[list[PositiveFloat], Field(min_length=1)]
    peak_bytes: int | None = None


class Row(BaseModel):
    """One comparison. `method` says how it was measured or, with no `ours`, why it was not."""

    what: str
    method: str
    unit: Literal["s", "FLOP", "images/s"] = "s"
    ours: Series | None = None
    baseline: Series | None = None

    @property
    def ratios(self) -> list[float]:
        """How many times better ours was, in each repeat."""
        if not (self.ours and self.baseline):
            return []
        pairs = zip(self.ours.values, self.baseline.values, strict=True)
        return [ours / theirs if self.unit == "images/s" else theirs / ours for ours, theirs in pairs]


def _number(value: float) -> str:
    return f"{value:.3g}" if value < 100 else f"{value:,.0f}"


def _spread(values: list[float], unit: str) -> str:
    extremes = f" ({_number(min(values))} to {_number(max(values))})" if len(values) > 1 else ""
    return f"{_number(median(values))}{unit}{extremes}"


def _figure(series: Series, unit: str, spread: bool) -> str:
    if unit == "FLOP":
        return f"{_number(median(series.values) / 1e15)} PFLOP"
    return _spread(series.values if spread else [median(series.values)], f" {unit}")


def _record(number: int, row: Row) -> dict[str, Cell]:
    sides = [side for side in (row.ours, row.baseline) if side]
    peaks = [f"{side.peak_bytes / 1e9:.1f}" for side in sides if side.peak_bytes]
    return {
        "What": f"({number}) {row.what}",
        "Ours": _figure(row.ours, row.unit, spread=not row.baseline) if row.ours else "not run",
        "Beside": row.baseline.name if row.baseline else None,
        "Baseline": _figure(row.baseline, row.unit, spread=False) if row.baseline else None,
        "Ratio": _spread(row.ratios, "x") if row.ratios else None,
        "Peak GB": " / ".join(peaks) or None,
    }


class Benchmarks(BaseModel):
    """The rows measured on one machine. It prints as its table, in a terminal and in Jupyter."""

    format: int = FORMAT
    hardware: str
    versions: dict[str, str]
    rows: list[Row] = []

    @classmethod
    def open(cls, path: Path | str) -> Self:
        """Read a file such as `dcs-fscil bench --out` writes."""
        return read_result_file(Path(path), cls)

    def table(self) -> Table:
        """Every row, with its method as a numbered note."""
        numbered = list(enumerate(self.rows, 1))
        notes = [f"({number}) {row.method}" for number, row in numbered]
        return Table(f"Speed on {self.hardware}", [_record(number, row) for number, row in numbered], notes)

    def __repr__(self) -> str:
        return str(self.table())

    __str__ = __repr__

    def _repr_html_(self) -> str:
        return self.table().html()
