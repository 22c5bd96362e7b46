"""Reads a graph of Dynamo's as the graph that the matcher knows."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn import functional as F

from fusednorm import compat
from fusednorm.graph import effects
from fusednorm.graph.nodes import NAMES, Node

# Of the same signatures, but for a number on the left.
_SPELLINGS: dict[Any, Any] = {
    operator.add: torch.add,
    operator.iadd: Tensor.add_,
    operator.sub: torch.sub,
    operator.mul: torch.mul,
    operator.imul: Tensor.mul_,
    operator.truediv: torch.div,
    operator.pow: torch.pow,
    operator.getitem: Tensor.__getitem__,
    torch.rms_norm: F.rms_norm,
}
MAY_BE_VIEWS = ("cast", "reshape", "permute", "index")


def _excluded() -> None:
    """Stands in for each call in a module that `convert` was told to leave alone."""


def fake_of(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, fx.Node) else None


def _plain(structure: Any, function: Any) -> Any:
    """`function` of each node, in Python's own containers."""
    if isinstance(structure, tuple | list):
        return (list if isinstance(structure, list) else tuple)(_plain(item, function) for item in structure)
    if isinstance(structure, dict):
        return {key: _plain(item, function) for key, item in structure.items()}
    return function(structure) if isinstance(structure, fx.Node) else structure


def _follow_writes(graph: fx.Graph) -> None:
    """After `y.relu_()`, make later calls use its result, which is the same tensor, in place of `y`."""
    places = {node: place for place, node in enumerate(graph.nodes)}
    for node in graph.nodes:
        target = effects.written_over(node) if node.op.startswith("call") else None
        if target is not None and isinstance(fake_of(target), Tensor) and fake_of(node) is fake_of(target):
            for user in [user for user in target.users if places[user] > places[node]]:
                user.replace_input_with(target, node)


class Reading:
    """Its `calls` have concrete sizes. Two sizes that meet in an operator are equal in them only if they always are."""

    def __init__(self, source: fx.Graph, is_excluded: Callable[[fx.Node], bool] = lambda _: False) -> None:
        self._is_excluded = is_excluded
        _follow_writes(source)
        self.calls: list[Node] = []
        self.nodes: dict[fx.Node, Node] = {}  # a cast that does nothing has the node of its operand
        self.origins: dict[Node, fx.Node] = {}
        self._fakes, self._memories = compat.fake_tensors(), set[int | None]()
        for node in source.nodes:
            self._add(node)

    def pin_numbers(self, node: Node) -> None:
        """With `dynamic=True` a float is an input, which the matcher saw as a constant. Make Dynamo guard its value."""
        for operand in self.origins[node].all_input_nodes:
            if compat.is_guardable_float(value := fake_of(operand)):
                compat.guarded_float(value)

    def _argument(self, node: fx.Node) -> Any:
        value = fake_of(node)
        if isinstance(value, torch.Size):
            return (self.nodes[node],) * len(value)
        return compat.size_hint(value) if compat.is_guardable_float(value) else self.nodes[node]

    def _concrete(self, fake: Any) -> Tensor | None:
        if type(fake) not in compat.TRACED_TENSORS or fake.layout != torch.strided or fake.is_nested:
            return None
        shape, strides = ([compat.size_hint(size) for size in sizes] for sizes in (fake.shape, fake.stride()))
        with compat.real_tensors(), self._fakes:
            return torch.empty_strided(shape, strides, dtype=fake.dtype, device=fake.device)

    def _add(self, origin: fx.Node) -> None:
        fake = fake_of(origin)
        self.nodes[origin] = node = Node(self._concrete(fake))
        self.origins[node] = origin
        if node.value is not None:
            node.memory, node.needs_gradient, node.sizes = compat.memory_of(fake), fake.requires_grad, tuple(fake.shape)
        is_new = node.value is not None and node.memory not in self._memories
        self._memories.add(node.memory)
        operands = [self.nodes[operand] for operand in origin.all_input_nodes]
        if origin.op in ("placeholder", "get_attr"):
            node.follows_input = node.value is not None and node.value.dim() > 1 and not isinstance(fake, nn.Parameter)
            return
        if origin.op != "output":
            self._describe(node, origin)
            if self._is_excluded(origin):
                node.function = _excluded
            node.follows_input = any(operand.follows_input for operand in operands)
            is_known = not node.writes or effects.updated_statistics(origin) is not None
            node.is_new = is_new and is_known and node.name not in MAY_BE_VIEWS
            node.in_child = bool(origin.meta.get("nn_module_stack"))
            self.calls.append(node)
        if node.name == "cast" and fake is fake_of(origin.args[0]):
            self.nodes[origin], node.args = operands.pop(0), ()
        for operand in operands:
            operand.users += [node] * max(1, node.operands.count(operand))

    def _describe(self, node: Node, origin: fx.Node) -> None:
        function = effects.function_of(origin) or origin.target
        node.args, node.kwargs = _plain(origin.args, self._argument), _plain(origin.kwargs, self._argument)
        node.function = _SPELLINGS.get(function, function)
        if function is operator.truediv and not isinstance(node.args[0], Node):
            node.function, node.args = Tensor.__rtruediv__, node.args[::-1]
        if NAMES.get(function) == "cast" and node.value is not None and isinstance(x := node.args[0], Node):
            stays = x.value is not None and x.value.device == node.value.device and len(node.args) <= 2
            if stays and not {"copy", "memory_format"} & set(node.kwargs):
                node.function, node.args, node.kwargs = Tensor.to, (x, node.value.dtype), {}
        if (written := effects.updated_statistics(origin)) is not None:
            node.writes = bool(written)
        elif (target := effects.written_over(origin)) is not None:
            node.writes, written = True, compat.leaves(_plain(target, lambda operand: operand))
        else:
            node.writes = not effects.is_pure(origin, fake_of(origin))
            written = [n for n in origin.all_input_nodes if node.writes and compat.was_written(fake_of(n))]
        node.overwrites = frozenset(self.nodes[n].memory for n in written if isinstance(n, fx.Node)) - {None}
