"""What a norm's autograd node remembers, so that its result can be rebuilt."""

import weakref
from typing import Any

from torch import Tensor

from fusednorm import compat
from fusednorm.ops.rebuilding import Rebuilder
from fusednorm.recompute.recipes import Norm, Source
from fusednorm.recompute.values import Borrowed

# Parameters up to this share of the result are copied at once, while FSDP still has them. Others wait until needed.
SMALL_PARAMETERS = 1 / 128


class NormRecord:
    """It has its own copy of the parameters, which FSDP frees until the norm's own backward."""

    __slots__ = ("borrowed", "nbytes", "parameters", "rebuilder", "sources", "storage", "witness")

    def __init__(self, rebuilder: Rebuilder, weight: Tensor | None, bias: Tensor | None, y: Tensor) -> None:
        self.rebuilder, self.nbytes = rebuilder, y.nbytes
        self.storage, self.witness = weakref.ref(y.untyped_storage()), compat.version_witness(y)
        self.sources: tuple[Source, Source | None] | None = None  # known once a later norm's walk has passed
        self.parameters: list[Tensor | None] | None = None
        self.borrowed: list[Borrowed | None] = []
        nbytes = (0 if weight is None else weight.nbytes) + (0 if bias is None else bias.nbytes)
        if y.is_cuda and any(parameter is not None and parameter.data_ptr() % 16 for parameter in (weight, bias)):
            return  # an aligned copy would get another build of the kernel, which may order its sums otherwise
        if nbytes <= SMALL_PARAMETERS * y.nbytes:
            self.parameters = [None if parameter is None else parameter.clone() for parameter in (weight, bias)]
        elif nbytes < y.nbytes:  # else a copy would cost more than the result
            self.borrowed = [None if parameter is None else Borrowed(parameter) for parameter in (weight, bias)]

    def recipe(self) -> Norm | None:
        if self.sources is None:
            return None
        if self.borrowed and all(parameter is None or parameter.is_intact() for parameter in self.borrowed):
            self.parameters = [None if parameter is None else parameter.tensor.clone() for parameter in self.borrowed]
        self.borrowed = []
        if self.parameters is None:
            return None
        weight, bias = self.parameters
        return Norm(self.rebuilder, *self.sources, weight, bias)


def record_of(node: Any) -> NormRecord | None:
    """The node must be a norm's. Its backward clears the record."""
    return getattr(node, "record", None)
