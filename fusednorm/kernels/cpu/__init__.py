"""The CPU back end: Numba kernels on explicit SIMD vectors, run on torch's own threads."""

from fusednorm.kernels.cpu.channel_launches import channels_backward, channels_forward, merge, moments
from fusednorm.kernels.cpu.rows import rows_backward, rows_forward

__all__ = ["channels_backward", "channels_forward", "merge", "moments", "rows_backward", "rows_forward"]
