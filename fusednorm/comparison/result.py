"""What `compare` returns: its figures, the table, and the recommendation that follows from them."""

from dataclasses import dataclass, field
from statistics import median

from fusednorm.measuring import Ratio, speedup
from fusednorm.tables import aligned

TORCH, CONVERT, FUSED, RECOMPUTING = "torch", "convert", "fused", "fused + recompute"
_COMPILED = 'torch.compile(fusednorm.convert(model), backend="fusednorm")'
_HOW = {CONVERT: "fusednorm.convert(model)", FUSED: _COMPILED}
_HOW[RECOMPUTING] = f"{_COMPILED}, with its forward pass under fusednorm.recompute_norms()"
LEAST_SPEEDUP, LEAST_SAVING = 1.01, 0.05
# Two sound roundings differ by less than this factor. Below the floors, errors are chance: one ReLU flips, or not.
ERROR_FACTOR, OUTPUT_FLOOR, GRADIENT_FLOOR = 4, 1e-5, 1e-2


@dataclass
class Row:
    output_error: float | None = None
    gradient_error: float | None = None
    seconds: list[float] = field(default_factory=list)  # of a step, in each round
    peak_bytes: int = 0
    failure: str | None = None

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
    norm_share: float  # of torch's step
    errors_are_exact: bool  # against float64; else against torch's own results
    notes: list[str]

    def speedup(self, name: str) -> Ratio:
        return speedup(self.rows[TORCH].seconds, self.rows[name].seconds)

    def _saving(self, name: str) -> float:
        return 1 - self.rows[name].peak_bytes / (self.rows[TORCH].peak_bytes or 1)

    @property
    def recommendation(self) -> str:
        rows, plain = self.rows, self.rows[TORCH]
        ours = [name for name in rows if name != TORCH and rows[name].failure is None]
        if not self.norm_share:
            return "No gain: the step runs no norm that fusednorm knows."
        if self.errors_are_exact and (worse := [name for name in ours if rows[name].is_less_accurate_than(plain)]):
            return f"Keep torch: results with {' and '.join(worse)} are further from float64 than torch's."
        advice, fastest = [], TORCH
        for name in ours:  # each asks more of the user than the one before, so it must be clearly faster
            if rows[name].is_faster_than(plain) and rows[name].is_faster_than(rows[fastest]):
                fastest = name
        if fastest != TORCH:
            advice.append(f"For speed, {self.speedup(fastest)}, use {_HOW[fastest]}.")
        leanest = max(ours, key=self._saving, default=TORCH)
        if self._saving(leanest) >= max(self._saving(fastest), 0) + LEAST_SAVING:
            advice.append(f"For {self._saving(leanest):.0%} less peak memory, use {_HOW[leanest]}.")
        if self.errors_are_exact and (better := [name for name in ours if plain.is_less_accurate_than(rows[name])]):
            advice.append(f"For accuracy, use {_HOW[better[0]]}: torch's norms lose digits on this input.")
        return "\n".join(advice) or "No gain: keep torch's norms for this model, input and machine."

    def _cells(self, name: str) -> list[str]:
        row = self.rows[name]
        if row.failure is not None:
            return [name, "-", "-", "-", "-", "failed"]
        errors = ["-" if error is None else f"{error:.1e}" for error in (row.output_error, row.gradient_error)]
        gain = "" if name == TORCH else str(self.speedup(name))
        return [name, *errors, f"{1000 * median(row.seconds):,.2f}", f"{row.peak_bytes / 2**20:,.1f}", gain]

    def __repr__(self) -> str:
        table = [["", "output error", "gradient error", "step, ms", "peak, MiB", "speed-up (95% interval)"]]
        table += map(self._cells, self.rows)
        lines = aligned(table, figures=range(1, 5))
        lines += ["", *self.notes, *(f"{name} failed: {row.failure}" for name, row in self.rows.items() if row.failure)]
        if self.norm_share:
            share = (
                f"Norms, with the activations and additions next to them, take {self.norm_share:.0%} of torch's step"
            )
            lines.append(
                share + (f": at most {1 / (1 - self.norm_share):.2f}× to gain." if self.norm_share < 0.9 else ".")
            )
        return "\n".join([*lines, "", self.recommendation])
