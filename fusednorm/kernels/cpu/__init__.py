"""The CPU back end: Numba kernels on explicit SIMD vectors, run on torch's own threads."""

from fusednorm.kernels.cpu.channels import grad_input, grad_sums, normalize
from fusednorm.kernels.cpu.moments import merge, moments
from fusednorm.kernels.cpu.rows import rows_backward, rows_forward

__all__ = ["grad_input", "grad_sums", "merge", "moments", "normalize", "rows_backward", "rows_forward"]
