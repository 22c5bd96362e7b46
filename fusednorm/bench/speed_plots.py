"""The plots of task=speed."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from .speed_report import LARGE, Row, share_of_copy, speedup

PEERS = {"torch": "#1f78b4", "compile": "#33a02c", "liger": "#6a3d9a"}


def _draw_speedups(rows: list[Row], clock: str) -> Figure:
    panels = list(dict.fromkeys(row["mode"] for row in rows))
    labels = list(dict.fromkeys(f"{row['op']} {row['dtype']}" for row in rows))
    figure = Figure((3 + 4 * len(panels), 2 + 0.24 * len(labels)), layout="constrained")
    for mode, axes in zip(panels, figure.subplots(1, len(panels), sharey=True, squeeze=False)[0], strict=True):
        for lane, (peer, color) in enumerate(PEERS.items()):
            for row in (row for row in rows if row["mode"] == mode and peer in row["contenders"]):
                place, label = labels.index(f"{row['op']} {row['dtype']}") + 0.2 * lane, f"over {peer}"
                if (ratio := speedup(row, peer, clock)) is None:
                    axes.plot(1, place, "x", color=color, label=f"{label}: one of the two failed")
                    continue
                is_large = row["elements"] >= LARGE
                style: dict[str, Any] = {"color": color, "alpha": 0.7, "ms": 4, "mfc": color if is_large else "none"}
                axes.plot(ratio.value, place, "o", label=label if is_large else f"{label}, small input", **style)
                if ratio.low:
                    axes.hlines(place, ratio.low, ratio.high, color, lw=0.6, alpha=0.5)
        axes.axvline(1, color="black", lw=0.8)
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:g}x")
        axes.set(title=mode, xlabel="speed-up; a dot and a 95% interval for each shape", ylim=(len(labels), -1))
        axes.set_yticks(range(len(labels)), labels)
        axes.grid(alpha=0.25)
    if handles := {
        str(line.get_label()): line for axes in figure.axes for line in axes.lines if line.get_marker() != "None"
    }:
        figure.legend(handles.values(), handles, loc="outside lower center", ncols=3)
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
    rows = results["rows"]
    figures = {"speedup.png": _draw_speedups(rows, clock)}
    if widths := [row for row in rows if row["op"] == "layer_norm" and row["shape"].startswith("width")]:
        figures["widths.png"] = _draw_widths(widths, clock)
    for name, figure in figures.items():
        figure.suptitle(f"{results['hardware']['device']}, {results['backend']} back end, {clock} times")
        figure.savefig(folder / name, dpi=100)
