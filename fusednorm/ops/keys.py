"""What a plan may know of its input's layout. It serves all inputs that have the same key."""

from collections.abc import Hashable

from torch import Tensor

from fusednorm.kernels.layout import order_in_memory


def _is_a_batch_of_one(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    return len(shape) > 1 and 1 not in shape[1:] and strides[0] == shape[1] * strides[1]


def layout_key(x: Tensor) -> Hashable:
    """Tensors share it if their dimensions lie in one order, and have gaps, or are empty or of size 1, alike.

    In a dense tensor, a batch of one counts as any other.
    """
    shape, strides = x.shape, x.stride()
    if x.is_contiguous() and 0 not in shape and (1 not in shape or _is_a_batch_of_one(shape, strides)):
        return len(shape)
    order, classes = order_in_memory(shape, strides), [min(size, 2) for size in shape]
    gaps, span = [], 1
    for d in reversed(order):
        gaps.append(strides[d] - span)
        span = strides[d] * shape[d]
    if any(gaps) and (min(gaps) < 0 or 0 in shape):  # its dimensions overlap or interleave
        return shape, strides, "exact"
    if order[:1] == (0,) and shape[0] and not any(gaps):
        classes[0] = 2
    return order, tuple(classes), tuple(map(bool, gaps))
