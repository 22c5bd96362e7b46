"""The tables of task=speed. A speed-up below 1 is a loss, and is shown the same way."""

from collections import defaultdict
from typing import Any

from fusednorm.measuring import Ratio
from fusednorm.tables import Page

from .shapes import dimensions
from .timing import SPEEDUP, Times, mean_speedup, speedup_of
from .workloads import DTYPES

Row = dict[str, Any]
LARGE = 2_000_000  # elements; smaller inputs measure the host, and stay out of the means
CLOCKS = ("eager", "graph")
_KEYS = ("op", "dtype", "mode", "clock", "peer")


def _times(row: Row, name: str, clock: str) -> Times | None:
    return row["contenders"].get(name, {}).get(clock)


def speedup(row: Row, peer: str, clock: str) -> Ratio | None:
    ours, theirs = _times(row, "fused", clock), _times(row, peer, clock)
    return speedup_of(theirs, ours) if ours and theirs else None


def share_of_copy(row: Row, clock: str, name: str = "fused") -> float | None:
    """The bandwidth that the fewest passes would need in this time, over that of a copy."""
    times, copy = _times(row, name, clock), _times(row, "copy", clock)
    return row["passes"] / 2 * copy["median_us"] / times["median_us"] if times and copy else None


def gigabytes_a_second(row: Row, clock: str) -> float | None:
    """Of the fewest passes that the op needs."""
    times, moved = _times(row, "fused", clock), row["passes"] * row["elements"] * DTYPES[row["dtype"]].itemsize
    return moved / times["median_us"] / 1000 if times else None


def _shape(row: Row) -> str:
    size = dimensions(row["size"])
    return size if row["shape"].replace("x", "×") == size else f"{row['shape']} {size}"


def begin(page: Page, peers: list[str], on_gpu: bool) -> None:
    page.paragraph(
        "Median times, and fusednorm's speed-up with its 95% interval. train is forward plus backward. "
        "Memory is fusednorm's peak as a multiple of torch's, both with the input."
    )
    columns = [heading for peer in peers for heading in (f"{peer}, µs", f"over {peer}".ljust(34))]
    mode = "mode".ljust(14 if on_gpu else 7)
    page.table("op".ljust(19), "shape".ljust(30), "dtype", mode, "fused, µs", *columns, "GB/s  ", "of copy", "memory")


def _time(row: Row, name: str, clock: str) -> str:
    if times := _times(row, name, clock):
        return f"{times['median_us']:,.0f}"
    return "failed" if "failure" in row["contenders"].get(name, {}) else "-"


def add(page: Page, row: Row, peers: list[str]) -> None:
    ours, theirs = (row["contenders"].get(name, {}).get("peak_bytes") for name in ("fused", "torch"))
    for clock in (clock for clock in CLOCKS if _times(row, "copy", clock)):
        share = share_of_copy(row, clock) if row["elements"] >= LARGE else None
        cells = [cell for peer in peers for cell in (_time(row, peer, clock), speedup(row, peer, clock) or "-")]
        cells += [f"{rate:,.0f}" if (rate := gigabytes_a_second(row, clock)) else "-"]
        cells += [f"{share:.0%}" if share else "-", f"{ours / theirs:.2f}" if ours and theirs else "-"]
        mode = f"{row['mode']}, graph" if clock == "graph" else row["mode"]
        page.row(row["op"], _shape(row), row["dtype"], mode, _time(row, "fused", clock), *cells)


def summarize(rows: list[Row]) -> list[Row]:
    groups = defaultdict(list)
    for row in (row for row in rows if row["elements"] >= LARGE):
        for peer in (name for name in row["contenders"] if name not in ("fused", "copy")):
            for clock in CLOCKS:
                if (ours := _times(row, "fused", clock)) and (theirs := _times(row, peer, clock)):
                    groups[row["op"], row["dtype"], row["mode"], clock, peer].append((theirs, ours))
    summary = []
    for key, pairs in groups.items():
        mean, worst = mean_speedup(pairs), min(speedup_of(*pair).value for pair in pairs)
        figures = {"speedup": mean.value, "interval": [mean.low, mean.high], "worst": worst, "shapes": len(pairs)}
        summary.append(dict(zip(_KEYS, key, strict=True)) | figures)
    return summary


def end(page: Page, rows: list[Row], summary: list[Row]) -> None:
    for row in rows:
        for name, entry in row["contenders"].items():
            if "failure" in entry:
                page.paragraph(
                    f"{row['op']} {_shape(row)} {row['dtype']} {row['mode']}: {name} failed: {entry['failure']}"
                )
    if summary:
        page.paragraph(f"The geometric mean over inputs of at least {LARGE:,} elements.")
        page.table("op".ljust(19), "dtype", "mode   ", "clock", "over   ", SPEEDUP, "worst shape")
    for entry in summary:
        page.row(*(entry[key] for key in _KEYS), Ratio(entry["speedup"], *entry["interval"]), f"{entry['worst']:.2f}")
