"""Compares a user's adapter with the forward that it replaces, before it may serve."""

import copy
import warnings
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Proxy
from torch.utils.weak import WeakIdKeyDictionary

from fusednorm import compat

Adapter = Callable[..., Any]


def _twin(module: Any) -> nn.Module:
    """Returns a module of the original class, with the same parameters and its own buffers."""
    shared = {id(parameter): parameter for parameter in compat.parameters_of(module)}
    twin = object.__new__(module._original_class)
    vars(twin).update({k: v for k, v in vars(module).items() if k != "forward"})
    vars(twin).update(copy.deepcopy({name: vars(module)[name] for name in ("_buffers", "_modules")}, shared))
    return twin


def _run_aside(forward: Adapter, module: nn.Module, arguments: Any) -> Any:
    """Returns the result, with no effect on the module, the arguments or the random numbers."""
    args, kwargs = compat.map_leaves(lambda value: value.clone() if isinstance(value, Tensor) else value, arguments)
    gpus = {tensor.device for tensor in compat.tensors_in(arguments) if tensor.is_cuda}
    with torch.random.fork_rng(list(gpus)):
        return forward(_twin(module), *args, **kwargs)


def _difference(got: Any, want: Any, coarsest: float) -> str | None:
    ours, theirs = compat.tensors_in(got), compat.tensors_in(want)
    kinds = [", ".join(f"{tensor.dtype} {list(tensor.shape)}" for tensor in tensors) for tensors in (ours, theirs)]
    if kinds[0] != kinds[1]:
        return f"it returns {kinds[0]}, not {kinds[1]}"
    for mine, original in zip(ours, theirs, strict=True):
        if original.is_floating_point() and original.numel() and original.isfinite().all():
            error = ((mine.double() - original.double()).norm() / original.double().norm().clamp(min=1e-300)).item()
            if not error <= max(2 * max(coarsest, torch.finfo(original.dtype).eps), 1e-4):
                return f"its result is off by {error:.2%}"
    return None


def _made_up(arguments: Any) -> Any:
    """Gives fake tensors values. Their mean is not zero, which tells a norm that centres from one that does not."""
    generator = torch.Generator().manual_seed(0)

    def with_values(fake: Any) -> Any:
        if not isinstance(fake, Tensor):
            return fake
        shape = [compat.size_hint(size) for size in fake.shape]
        if not fake.is_floating_point():
            return torch.ones(shape, dtype=fake.dtype, device=fake.device)
        return (torch.randn(shape, generator=generator, device="cpu") + 1).to(fake.device, fake.dtype)

    return compat.map_leaves(with_values, arguments)


def _has_values_to_read(tensors: list[Tensor], args: tuple[Any, ...]) -> bool:
    if compat.is_tracing(tensors) or compat.is_exporting() or any(isinstance(value, Proxy) for value in args):
        return False
    if compat.transforms_active() or compat.forward_ad_active():
        return False
    return not (any(tensor.is_cuda for tensor in tensors) and torch.cuda.is_current_stream_capturing())


class AdapterCheck:
    """Once an adapter has shown a `difference`, it serves no module of its class."""

    def __init__(self, original: Any, adapter: Adapter) -> None:
        self.original, self.adapter = original, adapter
        self.difference: str | None = None
        self.has_passed = False
        self.checked = WeakIdKeyDictionary()  # for each module, the kinds of call

        @compat.constant_under_compile
        def passes_while_tracing() -> bool:
            """Dynamo runs this for real, from `lets_it_serve`."""
            if self.difference is not None or not (found := compat.examples_of_locals("module", "args", "kwargs")):
                return self._has_only_passed()
            self._compare(found[0], _made_up(found[1:]))
            return self.difference is None

        self.passes_while_tracing = passes_while_tracing

    def lets_it_serve(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        if torch.compiler.is_dynamo_compiling():
            return self.passes_while_tracing()
        if self.difference is not None:
            return False
        tensors = [t for t in (*args, *kwargs.values(), *compat.parameters_of(module)) if isinstance(t, Tensor)]
        kind: Hashable = module.training, compat.any_autocast_enabled(), *[tensor.dtype for tensor in tensors]
        if kind in self.checked.get(module, ()) or any(tensor.is_meta for tensor in tensors):
            return True
        if not _has_values_to_read(tensors, args):
            return self._has_only_passed()
        if self._compare(module, (args, kwargs)):
            self.checked.setdefault(module, set()).add(kind)
        return self.difference is None

    def _has_only_passed(self) -> bool:
        """The answer for a call that cannot be checked."""
        return self.has_passed and self.difference is None

    def _compare(self, module: nn.Module, arguments: Any) -> bool:
        """Returns whether the original gave a result to compare with."""
        name = type(module).__name__
        dtypes = {tensor.dtype for tensor in (*compat.tensors_in(arguments), *compat.parameters_of(module))}
        coarsest = max((torch.finfo(dtype).eps for dtype in dtypes if dtype.is_floating_point), default=0.0)
        with torch.no_grad(), compat.unwatched():
            try:
                want = _run_aside(self.original.forward, module, arguments)
            except Exception as error:
                warnings.warn(f"the adapter for {name} is unchecked: the original raised {error!r}", stacklevel=2)
                return False
            difference = _difference(_run_aside(self.adapter, module, arguments), want, coarsest)
        if difference is None:
            self.has_passed = True
        else:
            self.difference = difference
            message = f"the adapter for {name} differs from its forward: {difference}. The forward runs in its place"
            warnings.warn(message, stacklevel=2)
        return True
