"""Make the tables of the README and docs/speed.md from the results in docs/speed/.

Given a benchmark's name, print its full table instead.
"""

import argparse
import re
from collections import defaultdict
from collections.abc import Callable
from statistics import geometric_mean
from typing import Any

from benchmarks import headlines
from benchmarks.recorded import FOLDER, JAX, MISSING, OURS, load, peer_of, speed_up

__all__ = ["JAX", "OURS", "PAGES", "table", "with_tables"]

_HEADER = ("case", "wall", "device", "of limit", "peak", "peer", "its wall", "its peak", "speed-up")


def _row(case: dict[str, Any]) -> tuple[str, ...]:
    def peak(measured: dict[str, Any]) -> str:
        return f"{measured['peak_bytes'] / case['image_bytes']:.2f}" if case["limit_ms"] else ""

    ours, name = case["contenders"][OURS], peer_of(case)
    device = f"{ours['device_ms']:.3g}" if ours["device_ms"] else ""
    of_limit = f"{ours['wall_ms'] / case['limit_ms']:.2f}×" if case["limit_ms"] else ""
    peers = ("",) * 4
    if name:
        peer = case["contenders"][name]
        its_peak = "" if name == JAX else peak(peer)
        peers = (name, f"{peer['wall_ms']:.3g}", its_peak, f"{speed_up(case):.2f}×")
    return (case["name"], f"{ours['wall_ms']:.3g}", device, of_limit, peak(ours), *peers)


def _full_rows(cases: list[dict[str, Any]]) -> list[tuple[str, ...]]:
    rows = [_HEADER, *map(_row, cases)]
    for series in dict.fromkeys(case["series"] for case in cases if case["series"]):
        mean = geometric_mean(speed_up(case) for case in cases if case["series"] == series)
        rows.append((f"{series}: geometric mean", *[""] * (len(_HEADER) - 2), f"{mean:.2f}×"))
    return rows


def _short_speed_up(case: dict[str, Any]) -> str:
    if not peer_of(case):
        return "none"
    ratio = speed_up(case)
    return f"{ratio:.2f}" if ratio < 10 else f"{ratio:.0f}"


def _speed_up_rows(cases: list[dict[str, Any]]) -> list[tuple[str, ...]]:
    """A row for each name, whose cells list the speed-ups of the cases in each column."""
    cells: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for case in cases:
        cells[case["name"]][case["column"]].append(_short_speed_up(case))
    columns = dict.fromkeys(case["column"] for case in cases)
    rows = [(name, *["; ".join(row[column]) for column in columns]) for name, row in cells.items()]
    return [("case", *columns), *rows]


def _noisy(cases: list[dict[str, Any]]) -> str:
    spreads = [(c["name"], m["spread"]) for c in cases for m in c["contenders"].values()]
    return "; ".join(dict.fromkeys(name for name, spread in spreads if spread > 0.1)) or "none"


def _machine(results: dict[str, Any]) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    return f"{results['gpu']}, {versions}"


def table(results: dict[str, Any]) -> str:
    """Return a benchmark's full table in Markdown, aligned for a terminal too. Times are in ms."""
    cases = results["cases"]
    rows = _speed_up_rows(cases) if "column" in cases[0] else _full_rows(cases)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, tuple("-" * width for width in widths))
    lines = [f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows]
    heading = (
        f"{_machine(results)}, {results['date']}.\n"
        f"A copy moved {results['copy_bytes_per_second'] / 1e12:.2f} TB/s. "
        f"Spread over 10%: {_noisy(cases)}."
    )
    return "\n".join([heading, "", *lines])


def _names() -> list[str]:
    return sorted(path.stem for path in FOLDER.glob("*.json"))


def _conditions() -> headlines.Table:
    runs = [load(name) for name in _names()]
    slowest = min(run["copy_bytes_per_second"] for run in runs)
    return [
        ("the recorded results", ""),
        ("machine", "; ".join(sorted(set(map(_machine, runs))))),
        ("date", ", ".join(sorted({run["date"] for run in runs}))),
        ("a copy moved", f"{slowest / 1e12:.2f} TB/s or more"),
        ("spread over 10%", _noisy([case for run in runs for case in run["cases"]])),
        ("full results", ", ".join(f"[{name}](speed/{name}.json)" for name in _names())),
    ]


# Each table stands on its page between the comments <!-- name --> and <!-- /name -->.
PAGES: dict[str, dict[str, Callable[[], headlines.Table]]] = {
    "README.md": {"summary": headlines.summary},
    "docs/speed.md": {
        "conditions": _conditions,
        "scripts": headlines.scripts,
        "losses": headlines.losses,
        "filters": headlines.filters,
        "projection": headlines.projection,
        "inverse problems": headlines.inverse_problems,
        "host": headlines.host,
        "awkward": headlines.awkward,
        "kept": headlines.kept,
    },
}


def with_tables(page: str, text: str) -> str:
    """Return the text of one of the `PAGES`, with its tables made anew."""
    for name, make in PAGES[page].items():
        header, *rows = make()
        lines = [f"| {' | '.join(row)} |" for row in (header, ("---",) * len(header), *rows)]
        start, end = f"<!-- {name} -->", f"<!-- /{name} -->"
        before, _, after = re.split(f"{start}|{end}", text)
        text = "\n".join([before + start, "", *lines, "", end + after])
    return text


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("name", nargs="?", choices=_names(), help="the benchmark to print")
    if name := parser.parse_args().name:
        print(table(load(name)))
        return
    for page in PAGES:
        path = FOLDER.parents[1] / page
        text = with_tables(page, path.read_text(encoding="utf-8"))
        path.write_text(text, encoding="utf-8")
        print(f"Wrote {page}")
        for line in text.splitlines():
            if line.startswith("|") and (headlines.MISSED in line or MISSING in line):
                print(line)


if __name__ == "__main__":
    main()
