"""Reads figures from the recorded results in docs/speed/.

A figure whose case, peer or line is missing from the record has no values, and says so in a table.
"""

import json
import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

FOLDER = Path(__file__).parents[1] / "docs" / "speed"
OURS = "cupyops"
JAX = "jax.jit"  # whose memory is not measured
MISSING = "not recorded"

Result = dict[str, Any]  # a case, as `benchmarks.case.run` returns it


class Figure(NamedTuple):
    """One quantity, measured on any number of cases. It prints as their range."""

    values: list[float]
    unit: str = "×"
    on_other_hosts: tuple[float, ...] = ()

    def over_hosts(self, lowest: float, highest: float) -> "Figure":
        """Return the figure with the extremes of other runs, for a case that the host bounds."""
        return self._replace(on_other_hosts=(lowest, highest))

    def __str__(self) -> str:
        text = _span(self.values) + self.unit if self.values else MISSING
        if self.on_other_hosts:
            text += f" ({_span([*self.values, *self.on_other_hosts])} over hosts)"
        return text


def _span(values: list[float]) -> str:
    ends = dict.fromkeys(_rounded(end) for end in (min(values), max(values)))
    return " to ".join(ends)


def _rounded(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def load(name: str) -> dict[str, Any]:
    """Return the results that `python -m benchmarks` wrote for one benchmark."""
    return dict(json.loads((FOLDER / f"{name}.json").read_text(encoding="utf-8")))


def peer_of(case: Result) -> str | None:
    return next((name for name in case["contenders"] if name != OURS), None)


def wall_ms(case: Result, contender: str | None = OURS) -> float:
    return float(case["contenders"][contender]["wall_ms"])


def speed_up(case: Result) -> float:
    return wall_ms(case, peer_of(case)) / wall_ms(case)


def peak(case: Result, contender: str | None = OURS) -> float:
    """Return the peak memory of one call, in arrays of the case's size."""
    return float(case["contenders"][contender]["peak_bytes"] / case["image_bytes"])


class Cases:
    """The cases of a benchmark whose names match any of some patterns, in which * is a wildcard."""

    def __init__(self, benchmark: str, *patterns: str) -> None:
        cases = load(benchmark)["cases"]
        self.by_name = {case["name"]: case for case in cases}
        self.all = [case for case in cases if any(fnmatchcase(case["name"], p) for p in patterns)]
        self.with_peer = [case for case in self.all if peer_of(case)]

    def milliseconds(self) -> Figure:
        return Figure([wall_ms(case) for case in self.all], "")

    def microseconds(self) -> Figure:
        return Figure([1e3 * wall_ms(case) for case in self.all], " µs")

    def peer_milliseconds(self) -> Figure:
        return Figure([wall_ms(case, peer_of(case)) for case in self.with_peer], "")

    def speed_up(self) -> Figure:
        return Figure([speed_up(case) for case in self.with_peer])

    def slowdown(self) -> Figure:
        return Figure([1 / speed_up(case) for case in self.with_peer])

    def total_speed_up(self, peer_ms: Iterable[float] = ()) -> Figure:
        """Return the speed-up of all the cases in a row, over their peer or over given times."""
        theirs, ours = list(peer_ms) or self.peer_milliseconds().values, self.milliseconds().values
        return Figure([sum(theirs) / sum(ours)] if theirs and ours else [])

    def of_limit(self) -> Figure:
        return Figure([wall_ms(case) / case["limit_ms"] for case in self.all])

    def over_plain(self, suffix: str) -> Figure:
        """Return each case's time over that of the case whose name lacks the suffix."""
        plain = [self.by_name[case["name"].removesuffix(suffix)] for case in self.all]
        return Figure([wall_ms(a) / wall_ms(b) for a, b in zip(self.all, plain, strict=True)])

    def peak(self) -> Figure:
        return Figure([round(peak(case), 2) for case in self.all], "")

    def peer_peak(self) -> Figure:
        return Figure([round(peak(case, peer_of(case)), 2) for case in self.with_peer], "")


def _output(script: str) -> str:
    path = FOLDER / f"{script}.txt"
    return path.read_text(encoding="utf-8") if path.exists() else ""


def printed(script: str, phrase: str, unit: str = "") -> Figure:
    """Return the numbers that a script printed in place of the # in a phrase. * is a wildcard."""
    pattern = re.escape(phrase).replace(r"\*", ".*?").replace(r"\#", r"(\d[\d,]*(?:\.\d+)?)")
    numbers = re.findall(pattern, _output(script))
    return Figure([float(number.replace(",", "")) for number in numbers], unit)


def quotient(above: Figure, below: Figure) -> Figure:
    return Figure([a / b for a, b in zip(above.values, below.values, strict=False)])


def cliff(row: str, *operators: str) -> Figure:
    """Return the operators' costs with a gradient, from a row that `benchmarks.cliffs` printed."""
    lines = [line for line in _output("cliffs").splitlines() if line.startswith("|")]
    rows = [[cell.strip(" `") for cell in line.split("|")[1:-1]] for line in lines]
    cells = [
        cell
        for found in rows
        if found[0] == row
        for operator, cell in zip(rows[0], found, strict=True)
        if operator in operators and cell
    ]
    return Figure([float(cell.split(";")[-1].strip(" *")) for cell in cells])
