"""The GPU back end: Triton kernels, launched by rule."""

from fusednorm.kernels.triton.channels import grad_input, grad_sums, normalize
from fusednorm.kernels.triton.moments import merge, moments
from fusednorm.kernels.triton.rows import rows_backward, rows_forward

__all__ = ["grad_input", "grad_sums", "merge", "moments", "normalize", "rows_backward", "rows_forward"]
