"""Turns the JSON in docs/speed/ into the tables in docs/speed.md and a bar chart for each."""

import json
import re
from pathlib import Path
from typing import Any

DOCS = Path(__file__).parents[1] / "docs"
OURS = "cupyops"

_HEADER = ("case", "by", "wall ms", "device ms", "limit ms", "peak images", "our speed-up")


def table(results: dict[str, Any]) -> str:
    """The results in Markdown, aligned to be read on a terminal too."""
    rows: list[tuple[str, ...]] = [_HEADER]
    spread = 0.0
    for case in results["cases"]:
        ours = case["contenders"][OURS]
        for name, measured in case["contenders"].items():
            first, sized = name == OURS, case["limit_ms"] > 0
            spread = max(spread, measured["spread"])
            rows.append(
                (
                    case["name"] if first else "",
                    name,
                    f"{measured['wall_ms']:.3f}",
                    f"{measured['device_ms']:.3f}",
                    f"{case['limit_ms']:.3f}" if first and sized else "",
                    f"{measured['peak_bytes'] / case['image_bytes']:.2f}" if sized else "",
                    "" if first else f"{measured['wall_ms'] / ours['wall_ms']:.2f}×",
                )
            )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, tuple("-" * width for width in widths))
    lines = [f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows]
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    heading = (
        f"{results['gpu']}, {versions}, {results['date']}.\n"
        f"A copy moved {results['copy_bytes_per_second'] / 1e12:.2f} TB/s. "
        f"The widest spread of any wall time was {spread:.0%}."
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
        chart(results, path.with_suffix(".png"))


if __name__ == "__main__":
    main()
