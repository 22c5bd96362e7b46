"""The GPU back end: Triton kernels, launched by rule."""

from fusednorm.kernels.triton.channels import channels_backward, channels_forward
from fusednorm.kernels.triton.moments import merge, moments
from fusednorm.kernels.triton.rows import rows_backward, rows_forward

__all__ = ["channels_backward", "channels_forward", "merge", "moments", "rows_backward", "rows_forward"]
