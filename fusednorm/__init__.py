"""Fused, accurate normalisation for PyTorch."""

from fusednorm import functional
from fusednorm.adapters import register_adapter
from fusednorm.comparison.run import compare
from fusednorm.conversion.explanation import explain
from fusednorm.conversion.swapping import convert, revert
from fusednorm.fusions import AddNorm, NormActivation
from fusednorm.modules import (
    BatchNorm1d,
    BatchNorm2d,
    BatchNorm3d,
    GroupNorm,
    InstanceNorm1d,
    InstanceNorm2d,
    InstanceNorm3d,
    LayerNorm,
    RMSNorm,
    SyncBatchNorm,
)
from fusednorm.moments import std, std_mean, var, var_mean
from fusednorm.ops.dispatch import use_backend
from fusednorm.recompute.dropping import recompute_norms

__version__ = "0.4.0"

__all__ = [
    "AddNorm",
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "GroupNorm",
    "InstanceNorm1d",
    "InstanceNorm2d",
    "InstanceNorm3d",
    "LayerNorm",
    "NormActivation",
    "RMSNorm",
    "SyncBatchNorm",
    "compare",
    "convert",
    "explain",
    "functional",
    "recompute_norms",
    "register_adapter",
    "revert",
    "std",
    "std_mean",
    "use_backend",
    "var",
    "var_mean",
]
