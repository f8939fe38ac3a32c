"""Turns the JSON in docs/speed/ into the tables in docs/speed.md and the README's bar chart."""

import json
import re
from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean
from typing import Any

DOCS = Path(__file__).parents[1] / "docs"
OURS = "cupyops"
JAX = "jax.jit"  # whose memory is not measured

_HEADER = ("case", "wall", "device", "of limit", "peak", "peer", "its wall", "its peak", "speed-up")


def _row(case: dict[str, Any]) -> tuple[str, ...]:
    def peak(measured: dict[str, Any]) -> str:
        return f"{measured['peak_bytes'] / case['image_bytes']:.2f}" if case["limit_ms"] else ""

    ours, name = case["contenders"][OURS], _peer(case)
    device = f"{ours['device_ms']:.3g}" if ours["device_ms"] else ""
    of_limit = f"{ours['wall_ms'] / case['limit_ms']:.2f}×" if case["limit_ms"] else ""
    peers = ("",) * 4
    if name:
        peer = case["contenders"][name]
        its_peak = "" if name == JAX else peak(peer)
        peers = (name, f"{peer['wall_ms']:.3g}", its_peak, f"{_speed_up(case):.2f}×")
    return (case["name"], f"{ours['wall_ms']:.3g}", device, of_limit, peak(ours), *peers)


def _peer(case: dict[str, Any]) -> str | None:
    return next((name for name in case["contenders"] if name != OURS), None)


def _speed_up(case: dict[str, Any]) -> float:
    times = case["contenders"]
    return float(times[_peer(case)]["wall_ms"] / times[OURS]["wall_ms"])


def _full_rows(cases: list[dict[str, Any]]) -> list[tuple[str, ...]]:
    rows = [_HEADER, *map(_row, cases)]
    for series in dict.fromkeys(case["series"] for case in cases if case["series"]):
        mean = geometric_mean(_speed_up(case) for case in cases if case["series"] == series)
        rows.append((f"{series}: geometric mean", *[""] * (len(_HEADER) - 2), f"{mean:.2f}×"))
    return rows


def _short_speed_up(case: dict[str, Any]) -> str:
    if not _peer(case):
        return "none"
    ratio = _speed_up(case)
    return f"{ratio:.2f}" if ratio < 10 else f"{ratio:.0f}"


def _speed_up_rows(cases: list[dict[str, Any]]) -> list[tuple[str, ...]]:
    """A row for each name, whose cells list the speed-ups of the cases in each column."""
    cells: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for case in cases:
        cells[case["name"]][case["column"]].append(_short_speed_up(case))
    columns = dict.fromkeys(case["column"] for case in cases)
    rows = [(name, *["; ".join(row[column]) for column in columns]) for name, row in cells.items()]
    return [("case", *columns), *rows]


def table(results: dict[str, Any]) -> str:
    """The results in Markdown, aligned to be read on a terminal too. Times are in ms."""
    cases = results["cases"]
    rows = _speed_up_rows(cases) if "column" in cases[0] else _full_rows(cases)
    spreads = [(c["name"], m["spread"]) for c in cases for m in c["contenders"].values()]
    noisy = dict.fromkeys(name for name, spread in spreads if spread > 0.1)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, tuple("-" * width for width in widths))
    lines = [f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows]
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    heading = (
        f"{results['gpu']}, {versions}, {results['date']}.\n"
        f"A copy moved {results['copy_bytes_per_second'] / 1e12:.2f} TB/s. "
        f"Spread over 10%: {'; '.join(noisy) or 'none'}."
    )
    return "\n".join([heading, "", *lines])


def with_table(page: str, name: str, results: dict[str, Any]) -> str:
    """The page, with the table between the benchmark's two markers made anew."""
    start, end = f"<!-- {name} -->", f"<!-- /{name} -->"
    return re.sub(f"(?s){start}.*{end}", lambda _: f"{start}\n{table(results)}\n{end}", page)


def chart(results: dict[str, Any], path: Path) -> None:
    """Our speed-up over each peer, in wall time."""
    from matplotlib.figure import Figure

    bars = {
        f"{case['name']}\nagainst {name}": (case["contenders"][OURS]["wall_ms"], peer["wall_ms"])
        for case in results["cases"]
        for name, peer in case["contenders"].items()
        if name != OURS
    }
    figure = Figure(figsize=(8, 0.9 + 0.6 * len(bars)), layout="constrained")
    axes = figure.subplots()
    for shift, index, label, colour in ((-0.2, 1, "peer", "#b0b0b0"), (0.2, 0, OURS, "#2a7f3f")):
        shares = [times[index] / times[1] for times in bars.values()]
        drawn = axes.barh([i + shift for i in range(len(bars))], shares, 0.4, color=colour)
        drawn.set_label(label)
        axes.bar_label(drawn, [f" {times[index]:.3g} ms" for times in bars.values()])
    axes.set_yticks(range(len(bars)), list(bars))
    axes.set(xlim=(0, 1.15), xticks=[], title=f"Wall time on an {results['gpu']}")
    axes.invert_yaxis()
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(path, dpi=100)


def main() -> None:
    page = DOCS / "speed.md"
    for path in sorted((DOCS / "speed").glob("*.json")):
        results = json.loads(path.read_text(encoding="utf-8"))
        text = with_table(page.read_text(encoding="utf-8"), path.stem, results)
        page.write_text(text, encoding="utf-8")
        if path.stem == "ssim":
            chart(results, path.with_suffix(".png"))


if __name__ == "__main__":
    main()
