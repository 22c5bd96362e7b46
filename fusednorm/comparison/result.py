"""What `compare` returns: its figures, the table, and the recommendation that follows from them."""

from dataclasses import dataclass, field
from statistics import median

from fusednorm.comparison.holders import Holders
from fusednorm.measuring import Ratio, note_on_the_host, speedup
from fusednorm.tables import aligned

TORCH, CONVERT, RECOMPUTE, FUSED, FUSED_RECOMPUTE = "torch", "convert", "recompute", "fused", "fused + recompute"
TRACED, CHECKPOINTING, COMPILED, COMPILED_CONVERT = "Dynamo alone", "checkpointing", "compile", "compile + convert"
GRAPHED = "fused + graphs"
# Each asks more of the user than the one before.
_HOW = {
    CONVERT: "fusednorm.convert(model)",
    RECOMPUTE: "fusednorm.convert(model, recompute=True)",
    FUSED: 'torch.compile(fusednorm.convert(model), backend="fusednorm")',
    FUSED_RECOMPUTE: 'torch.compile(fusednorm.convert(model, recompute=True), backend="fusednorm")',
    GRAPHED: 'torch.compile(fusednorm.convert(model), backend="fusednorm", mode="reduce-overhead")',
    COMPILED: "torch.compile(model)",
    COMPILED_CONVERT: "torch.compile(fusednorm.convert(model))",
}
# What such a row gains is fusednorm's doing only as far as it beats this one too.
_CONTROLS = {FUSED: TRACED, FUSED_RECOMPUTE: TRACED, COMPILED_CONVERT: COMPILED}
LEAST_SPEEDUP, LEAST_SAVING = 1.01, 0.05
HOLDERS = 4  # operators that are named
# Two sound roundings differ by less than this factor. Below the floors, errors are chance: one ReLU flips, or not.
ERROR_FACTOR, OUTPUT_FLOOR, GRADIENT_FLOOR = 4, 1e-5, 1e-2


@dataclass
class Row:
    output_error: float | None = None
    gradient_error: float | None = None
    seconds: list[float] = field(default_factory=list)  # of a step, in each round
    peak_bytes: int = 0
    failure: str | None = None
    busy_seconds: float | None = None  # of a GPU, in one step

    def is_less_accurate_than(self, other: "Row") -> bool:
        pairs = (
            (self.output_error, other.output_error, OUTPUT_FLOOR),
            (self.gradient_error, other.gradient_error, GRADIENT_FLOOR),
        )
        return any(
            ours is not None and theirs is not None and not ours <= max(ERROR_FACTOR * theirs, floor)
            for ours, theirs, floor in pairs
        )

    def is_faster_than(self, other: "Row") -> bool:
        ratio = speedup(other.seconds, self.seconds)
        return ratio.is_clear and ratio.value >= LEAST_SPEEDUP


@dataclass(repr=False)
class Comparison:
    rows: dict[str, Row]
    norm_share: float  # of the time in torch's operators, leaving out second derivatives
    errors_are_exact: bool  # against float64, or against float32 for a half type; else against torch's own results
    notes: list[str]
    holders: Holders | None = None  # after a forward pass with `recompute=True`

    def speedup(self, name: str) -> Ratio:
        return speedup(self.rows[TORCH].seconds, self.rows[name].seconds)

    def _peers(self, name: str) -> list[Row]:
        found = [self.rows.get(peer) for peer in (TORCH, _CONTROLS.get(name, TORCH))]
        return [row for row in found if row is not None and row.failure is None]

    def _saving(self, name: str) -> float:
        return 1 - self.rows[name].peak_bytes / (min(peer.peak_bytes for peer in self._peers(name)) or 1)

    @property
    def recommendation(self) -> str:
        rows, plain = self.rows, self.rows[TORCH]
        options = [name for name in _HOW if name in rows and rows[name].failure is None]
        ours = [name for name in options if name not in (COMPILED, COMPILED_CONVERT)]
        if self.errors_are_exact and (worse := [name for name in ours if rows[name].is_less_accurate_than(plain)]):
            return f"Keep torch: results with {' and '.join(worse)} are further from the reference than torch's."
        advice, fastest, leanest = [], TORCH, TORCH
        for name in options:
            if all(map(rows[name].is_faster_than, [*self._peers(name), rows[fastest]])):
                fastest = name
            if self._saving(name) >= self._saving(leanest) + LEAST_SAVING:
                leanest = name
        if fastest != TORCH:
            advice.append(f"For speed, {self.speedup(fastest)}, use {_HOW[fastest]}.")
        if leanest != TORCH:
            advice.append(f"For {self._saving(leanest):.0%} less peak memory, use {_HOW[leanest]}.")
        if self.errors_are_exact and (better := [name for name in ours if plain.is_less_accurate_than(rows[name])]):
            advice.append(f"For accuracy, use {_HOW[better[0]]}: torch's norms lose digits on this input.")
        advice = advice or ["No gain: keep torch's norms for this model, input and machine."]
        can_checkpoint = CHECKPOINTING in rows and rows[CHECKPOINTING].failure is None
        if can_checkpoint and (saving := self._saving(CHECKPOINTING)) >= self._saving(leanest) + LEAST_SAVING:
            advice.append(
                f"The model's own checkpointing saves {saving:.0%}; its speed: {self.speedup(CHECKPOINTING)}."
            )
        return "\n".join(advice)

    def _cells(self, name: str) -> list[str]:
        row = self.rows[name]
        if row.failure is not None:
            return [name, "-", "-", "-", "-", "failed"]
        errors = ["-" if error is None else f"{error:.1e}" for error in (row.output_error, row.gradient_error)]
        gain = "" if name == TORCH else str(self.speedup(name))
        return [
            name,
            *errors,
            f"{1000 * median(row.seconds):,.2f}",
            f"{row.peak_bytes / 2**20:,.1f}",
            gain,
        ]

    def _what_is_still_held(self) -> list[str]:
        if self.holders is None:
            return []
        held, lines = self.holders.bytes_by_operator, []
        if self.holders.has_checkpoints and self._saving(RECOMPUTE) < LEAST_SAVING:
            lines += ["", "The model's activation checkpointing has left recompute=True nothing to drop."]
        if total := held.total():
            table = [[name, f"{size / 2**20:,.1f}", f"{size / total:.0%}"] for name, size in held.most_common(HOLDERS)]
            lines += ["", *aligned([["still held with recompute=True, by", "MiB", "share"], *table], figures=(1, 2))]
        return lines

    def __repr__(self) -> str:
        table = [["", "output error", "gradient error", "step, ms", "peak, MiB", "speed-up (95% interval)"]]
        table += map(self._cells, self.rows)
        lines = aligned(table, figures=range(1, 5))
        lines += ["", *self.notes, *(f"{name} failed: {row.failure}" for name, row in self.rows.items() if row.failure)]
        steps = {name: (median(row.seconds), row.busy_seconds) for name, row in self.rows.items() if row.seconds}
        lines += filter(None, [note_on_the_host(steps)])
        lines.append("The peak counts weights, activations and gradients, but no optimizer.")
        if self.norm_share:
            lines.append(
                f"Norms and their neighbours take at least {self.norm_share:.0%} of the time in torch's operators."
            )
        return "\n".join([*lines, "", self.recommendation, *self._what_is_still_held()])
