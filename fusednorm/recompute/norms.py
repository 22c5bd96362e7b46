"""What a norm's autograd node remembers, so that its result can be rebuilt."""

import weakref
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fusednorm import compat
from fusednorm.ops.rebuilding import Rebuilder
from fusednorm.recompute.recipes import Norm, Source

# As shares of the result's bytes: parameters that are not worth a copy, and those whose copy may stay unused.
LARGE_PARAMETERS, SMALL_PARAMETERS = 1 / 2, 1 / 128
# An allocator rounds up to this, so a smaller copy cannot raise a peak by more than any other small tensor does.
ONE_BLOCK = 512


class NormRecord:
    """It copies the parameters at once. FSDP frees them until the norm's backward, and an offloader overwrites them."""

    __slots__ = ("has_small_parameters", "parameters", "rebuilder", "sources", "storage", "witness")

    def __init__(self, rebuilder: Rebuilder, weight: Tensor | None, bias: Tensor | None, y: Tensor) -> None:
        self.rebuilder = rebuilder
        self.storage, self.witness = weakref.ref(y.untyped_storage()), compat.version_witness(y)
        self.sources: Sequence[Source | None] | None = None  # known once a later norm's walk has passed
        self.parameters: list[Tensor | None] | None = None
        nbytes = (0 if weight is None else weight.nbytes) + (0 if bias is None else bias.nbytes)
        self.has_small_parameters = nbytes <= SMALL_PARAMETERS * y.nbytes
        if rebuilder.measures and y.is_cuda and any(p is not None and p.data_ptr() % 16 for p in (weight, bias)):
            return  # an aligned copy would get another build of the kernel, which may order its sums otherwise
        if nbytes < LARGE_PARAMETERS * y.nbytes or nbytes < min(y.nbytes, ONE_BLOCK):
            self.parameters = [None if parameter is None else parameter.clone() for parameter in (weight, bias)]

    def end_of_visit(self) -> None:
        """A recipe that was made keeps its copy. A recurrent net would otherwise hold one for each step."""
        if not self.has_small_parameters:
            self.parameters = None

    def recipe(self) -> Norm | None:
        if self.sources is None or self.parameters is None:
            return None
        weight, bias = self.parameters
        return Norm(self.rebuilder, self.sources, weight, bias)


def record_of(node: Any) -> NormRecord | None:
    """The node must be a norm's. Its backward clears the record."""
    return getattr(node, "record", None)
