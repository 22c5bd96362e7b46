"""Tables and plots of task=speed. A speed-up below 1 is a loss, and is shown the same way."""

import statistics
from collections import defaultdict
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

Row = dict[str, Any]
LARGE = 2_000_000  # elements; smaller inputs measure the host, and stay out of the means
PEERS = {"torch": "#1f78b4", "compile": "#33a02c", "liger": "#6a3d9a"}
CLOCKS = ("eager", "graph")


def _median(row: Row, name: str, clock: str) -> float | None:
    return row["contenders"].get(name, {}).get(clock, {}).get("median_us")


def speedup(row: Row, peer: str, clock: str) -> float | None:
    ours, theirs = _median(row, "fused", clock), _median(row, peer, clock)
    return theirs / ours if ours and theirs else None


def share_of_copy(row: Row, clock: str, name: str = "fused") -> float | None:
    """The bandwidth that the fewest passes would need in this time, over that of a copy."""
    time, copy = _median(row, name, clock), _median(row, "copy", clock)
    return row["passes"] / 2 * copy / time if time and copy else None


def heading(contenders: list[str]) -> str:
    columns = "".join(f"{name:>25}" for name in contenders)
    legend = "Median µs ± half the interquartile range (fusednorm's speed-up over it). train is forward plus backward."
    return f"{legend}\n{'op':20}{'shape':16}{'dtype':6}{'mode':8}{'clock':6}{columns}  of copy"


def _cell(row: Row, name: str, clock: str) -> str:
    entry = row["contenders"].get(name, {})
    if clock not in entry:
        return "failed" if "failure" in entry else "-"
    times, ratio = entry[clock], None if name == "fused" else speedup(row, name, clock)
    spread = (times["q3_us"] - times["q1_us"]) / 2 / times["median_us"]
    return f"{times['median_us']:,.0f} ±{spread:.0%}" + (f" ({ratio:.2f}x)" if ratio else "")


def lines(row: Row, contenders: list[str]) -> str:
    text = []
    for clock in (clock for clock in CLOCKS if _median(row, "copy", clock)):
        share = share_of_copy(row, clock) if row["elements"] >= LARGE else None
        cells = "".join(f"{_cell(row, name, clock):>25}" for name in contenders) + (f"{share:9.0%}" if share else "")
        text.append(f"{row['op']:20}{row['shape']:16}{row['dtype']:6}{row['mode']:8}{clock:6}{cells}")
    text += [
        f"    {name} failed: {entry['failure']}" for name, entry in row["contenders"].items() if "failure" in entry
    ]
    return "\n".join(text)


def summarize(rows: list[Row]) -> list[Row]:
    groups = defaultdict(list)
    for row in (row for row in rows if row["elements"] >= LARGE):
        for peer in PEERS:
            for clock in CLOCKS:
                if ratio := speedup(row, peer, clock):
                    groups[row["op"], row["dtype"], row["mode"], clock, peer].append(ratio)
    return [
        dict(zip(("op", "dtype", "mode", "clock", "peer"), key, strict=True))
        | {"speedup": statistics.geometric_mean(ratios), "worst": min(ratios), "shapes": len(ratios)}
        for key, ratios in groups.items()
    ]


def print_summary(summary: list[Row]) -> None:
    if summary:
        print(f"\nSpeed-up on inputs of at least {LARGE:,} elements: geometric mean (worst shape)")
    cells = defaultdict(list)
    for entry in summary:
        label = "{op:20}{dtype:6}{mode:8}{clock:6}".format(**entry)
        cells[label].append("{peer:>9} {speedup:6.2f}x ({worst:.2f}x)".format(**entry))
    for label, figures in cells.items():
        print(label, *figures)


def _draw_speedups(rows: list[Row], clock: str) -> Figure:
    panels = list(dict.fromkeys(row["mode"] for row in rows))
    labels = list(dict.fromkeys(f"{row['op']} {row['dtype']}" for row in rows))
    figure = Figure((3 + 4 * len(panels), 1.6 + 0.24 * len(labels)), layout="constrained")
    for mode, axes in zip(panels, figure.subplots(1, len(panels), sharey=True, squeeze=False)[0], strict=True):
        for lane, (peer, color) in enumerate(PEERS.items()):
            points = [
                (ratio, labels.index(f"{row['op']} {row['dtype']}") + 0.2 * lane)
                for row in rows
                if row["mode"] == mode and (ratio := speedup(row, peer, clock))
            ]
            if points:
                axes.scatter(*zip(*points, strict=True), s=14, color=color, alpha=0.7, label=f"over {peer}")
        axes.axvline(1, color="black", lw=0.8)
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:g}x")
        axes.set(title=mode, xlabel="speed-up; one dot for each shape", ylim=(len(labels), -1))
        axes.set_yticks(range(len(labels)), labels)
        axes.grid(alpha=0.25)
        if axes.collections:
            axes.legend(loc="best")
    return figure


def _draw_widths(rows: list[Row], clock: str) -> Figure:
    panels = list(dict.fromkeys((row["dtype"], row["mode"]) for row in rows))
    figure = Figure((1 + 2.6 * max(2, len(panels)), 3.2), layout="constrained")
    for panel, axes in zip(panels, figure.subplots(1, len(panels), sharey=True, squeeze=False)[0], strict=True):
        for name, color in {"fused": "#d95f02", **PEERS}.items():
            shares = [(r["size"][-1], share_of_copy(r, clock, name)) for r in rows if (r["dtype"], r["mode"]) == panel]
            if points := [(width, 100 * share) for width, share in shares if share]:
                axes.semilogx(*zip(*points, strict=True), marker=".", color=color, label=name, base=2)
        axes.set(title="layer_norm " + " ".join(panel), xlabel="width")
    figure.axes[0].set(ylabel="% of copy bandwidth", ylim=(0, None))
    figure.axes[0].legend()
    return figure


def draw(results: Row, folder: Path) -> None:
    clock = "graph" if results["on_gpu"] else "eager"
    rows = [row for row in results["rows"] if row["elements"] >= LARGE] or results["rows"]
    figures = {"speedup.png": _draw_speedups(rows, clock)}
    if widths := [row for row in rows if row["op"] == "layer_norm" and row["shape"].startswith("width")]:
        figures["widths.png"] = _draw_widths(widths, clock)
    for name, figure in figures.items():
        figure.suptitle(f"{results['hardware']['device']}, {results['backend']} back end, {clock} times")
        figure.savefig(folder / name, dpi=100)
