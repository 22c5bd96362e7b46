"""Runs a forward on fake tensors, and keeps the torch calls that it makes."""

from collections.abc import Callable, Sequence
from operator import getitem
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fusednorm import compat
from fusednorm.graph.nodes import Graph, Node, Refusal, is_constant, leaves, mapped
from fusednorm.graph.standin import StandIn

# Questions about a tensor whose answers are the same for any tensor that the recording will serve.
_SIZE_BLIND = {"dtype", "device", "is_cuda", "is_cpu", "layout", "ndim", "dim", "is_floating_point", "is_complex"}
_SIZE_BLIND |= {"is_contiguous", "_assert", "promote_types", "result_type"}
_SIZES = {"shape", "size", "numel", "__len__", "stride"}


class Example(NamedTuple):
    shape: Sequence[int]
    strides: Sequence[int]
    dtype: torch.dtype
    device: torch.device
    trainable: bool = False
    is_parameter: bool = False

    @classmethod
    def of(cls, tensor: Tensor) -> "Example":
        return cls(
            tensor.shape,
            tensor.stride(),
            tensor.dtype,
            tensor.device,
            tensor.requires_grad,
            isinstance(tensor, nn.Parameter),
        )


def ambient() -> tuple[Any, ...]:
    """The settings of this thread that change what a torch call returns."""
    casts = [torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None for kind in ("cpu", "cuda")]
    return torch.is_grad_enabled(), torch.get_default_dtype(), *casts


class _Recorder(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls, self.nodes = list[Node](), dict[int, Node]()
        self.ambient, self.depth, self.reads_sizes = ambient(), 0, False
        self.refusal: Refusal | None = None

    def holding(self, node: Node) -> Node:
        self.nodes[id(node.value)] = node
        return node

    def node_of(self, value: Any) -> Any:
        if isinstance(value, Tensor) and id(value) in self.nodes:
            return self.nodes[id(value)]
        if is_constant(value):
            return value
        raise Refusal(f"uses a {type(value).__name__} that is not its own")

    def inside_child(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        def counted(*args: Any, **kwargs: Any) -> Any:
            self.depth += 1
            try:
                return forward(*args, **kwargs)
            finally:
                self.depth -= 1

        return counted

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return self._record(function, args, kwargs or {})
        except Refusal as refusal:
            self.refusal = refusal  # in case the forward catches it
            raise

    def _record(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = getattr(
            getattr(function, "__self__", None) if function.__name__ == "__get__" else function, "__name__", ""
        )
        node = Node(None, function, mapped(self.node_of, args), mapped(self.node_of, kwargs), in_child=self.depth > 0)
        node.follows_input = any(operand.follows_input for operand in node.operands)
        if name in _SIZE_BLIND or name in _SIZES:
            self.reads_sizes |= name in _SIZES and node.follows_input
            return function(*args, **kwargs)
        if name in ("item", "tolist", "__bool__", "__float__", "__int__", "__index__"):
            raise Refusal("reads a tensor's values in Python")
        if ambient() != self.ambient:
            raise Refusal("switches autocast or gradients on or off")
        tensors = [leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        versions = compat.versions(tensors)
        node.value = result = function(*args, **kwargs)
        node.writes = versions != compat.versions(tensors) or node.name in ("batch_norm", "instance_norm")
        is_sequence = type(result) in (tuple, list) and all(isinstance(part, Tensor) for part in result)
        if not (isinstance(result, Tensor) or is_sequence):
            raise Refusal(f"uses {name}")
        if any(result is tensor for tensor in tensors) and not node.writes:
            if node.name not in ("cast", "permute"):  # what others return could depend on sizes
                self.reads_sizes |= name not in ("dropout", "_dropout")
            return result
        if node.name == "cast" and result.device == args[0].device and not {"copy", "memory_format"} & set(kwargs):
            node.function, node.args, node.kwargs = Tensor.to, (node.args[0], result.dtype), {}
        self._append(node)
        for index, part in enumerate(result if is_sequence else ()):
            self._append(Node(part, getitem, (node, index), {}, False, node.in_child, node.follows_input))
        return result

    def _append(self, node: Node) -> None:
        for operand in node.operands:
            operand.users.append(node)
        self.calls.append(self.holding(node))


def record(module: nn.Module, stand_in: StandIn, arguments: Any, state: Sequence[Example]) -> Graph:
    """`arguments` are (args, kwargs), with an `Example` for each tensor. The graph's inputs are those, then `state`."""
    grad_mode = torch.is_grad_enabled()
    with compat.real_tensors(), torch.inference_mode(False), torch.set_grad_enabled(grad_mode), compat.fake_tensors():
        recorder, inputs = _Recorder(), list[Node]()

        def fake(example: Any, follows_input: bool = True) -> Any:
            if not isinstance(example, Example):
                return example
            # No fake needs a gradient, so nothing is saved, and a checkpoint around this call sees nothing.
            value = torch.empty_strided(example.shape, example.strides, dtype=example.dtype, device=example.device)
            value = nn.Parameter(value, requires_grad=False) if example.is_parameter else value
            inputs.append(recorder.holding(Node(value, follows_input=follows_input, trainable=example.trainable)))
            return value

        args, kwargs = mapped(fake, arguments)
        root, *children = copies = stand_in.build(module, [fake(example, False) for example in state])
        for child in children:
            vars(child)["forward"] = recorder.inside_child(child.forward)
        try:
            with recorder:
                output = root.forward(*args, **kwargs)
        except Exception as error:
            raise recorder.refusal or error from None
    if recorder.refusal is not None:
        raise recorder.refusal
    stand_in.check_unchanged(copies)
    graph = Graph(inputs, recorder.calls, mapped(recorder.node_of, output), recorder.reads_sizes)
    returned = Node(None, args=(graph.output,))
    for operand in returned.operands:
        operand.users.append(returned)
    return graph
