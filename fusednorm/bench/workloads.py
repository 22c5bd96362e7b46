"""What is timed: operations through the public API, and their peers."""

import importlib
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

import fusednorm
from fusednorm import functional as fn
from fusednorm.measuring import memory_of

from .shapes import Shape

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
TINY = 2**15  # elements
Operands = tuple[list[Tensor], list[Tensor]]  # inputs, and the gradients of the outputs


@dataclass(frozen=True)
class Op:
    kinds: tuple[str, ...]
    roles: str  # x input, r residual or gate, w weight, b bias, s and t scale and shift, m and v running statistics
    passes: dict[str, int]  # reads and writes of an input-sized tensor, by mode, if no cache holds a channel
    fused: Callable[..., Any]
    torch: Callable[..., Any]
    liger: Callable[..., Any] | None = None
    option: str | None = None  # the attribute of a shape that the functions take first

    def on(self, shape: Shape) -> "Op":
        if self.option is None:
            return self
        value = getattr(shape, self.option)
        liger = self.liger and partial(self.liger, value)
        return replace(
            self, fused=partial(self.fused, value), torch=partial(self.torch, value), liger=liger, option=None
        )

    def inputs(self, shape: Shape, dtype: Any, device: Any) -> list[Tensor]:
        size = shape.on(device)
        features = size[-1] if shape.kind in ("rows", "tokens", "heads") else size[1]
        # Mixed precision keeps BatchNorm's parameters in float32; a row norm's must match its input on a GPU.
        small_dtype = torch.float32 if shape.kind == "images" else dtype
        return [
            random_like_input(size, shape.channels_last, dtype, device)
            if role in "xr"
            else torch.rand((size[0], 1, features) if role in "st" else features, device=device)
            .add(0.5)
            .to(small_dtype)
            for role in self.roles
        ]


def random_like_input(size: tuple[int, ...], channels_last: bool, dtype: torch.dtype, device: torch.device) -> Tensor:
    order = (0, *range(2, len(size)), 1) if channels_last else tuple(range(len(size)))
    return torch.empty_permuted(size, order, device=device).normal_().to(dtype)


def _liger(name: str, *args: Any) -> Any:
    return getattr(importlib.import_module("liger_kernel.transformers.functional"), f"liger_{name}")(*args)


def _moments(name: str) -> Op:
    def with_library(library: Any) -> Callable[..., Any]:
        return lambda dims, x: getattr(library, name)(x, dims)

    kinds, passes = ("rows", "images", "colours"), {"forward": 1, "train": 3}
    return Op(kinds, "x", passes, with_library(fusednorm), with_library(torch), option="dims")


def _after_adding(norm: Callable[..., Tensor]) -> Callable[..., Any]:
    def unfused(x: Tensor, residual: Tensor, *parameters: Tensor) -> tuple[Tensor, Tensor]:
        total = x + residual
        return norm(total, x.shape[-1:], *parameters, 1e-5), total

    return unfused


def _written_layer_norm_2d(x: Tensor, w: Tensor, b: Tensor) -> Tensor:
    d = x - x.mean(1, keepdim=True)
    return w[:, None, None] * (d / (d.pow(2).mean(1, keepdim=True) + 1e-5).sqrt()) + b[:, None, None]


def _written_rms_norm(x: Tensor, w: Tensor) -> Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return w * (wide * (wide.pow(2).mean(-1, keepdim=True) + 1e-5).rsqrt()).to(x.dtype)


def _written_gated_rms_norm(x: Tensor, gate: Tensor, w: Tensor) -> Tensor:
    return (_written_rms_norm(x, w) * F.silu(gate.to(torch.promote_types(x.dtype, torch.float32)))).to(x.dtype)


def _half_of_the_heads(x: Tensor) -> Tensor:
    return x[:, :, : x.shape[2] // 2]


# Where torch has no operator, the peer is the formula as models write it.
OPS = {
    "var_mean": _moments("var_mean"),
    "std_mean": _moments("std_mean"),
    "layer_norm": Op(
        ("rows",),
        "xwb",
        {"forward": 2, "train": 5},
        lambda x, w, b: fn.layer_norm(x, w.shape, w, b),
        lambda x, w, b: F.layer_norm(x, w.shape, w, b),
        lambda x, w, b: _liger("layer_norm", x, w, b, 1e-5),
    ),
    "rms_norm": Op(
        ("rows",),
        "xw",
        {"forward": 2, "train": 5},
        lambda x, w: fn.rms_norm(x, w.shape, w, 1e-5),
        lambda x, w: F.rms_norm(x, w.shape, w, 1e-5),
        lambda x, w: _liger("rms_norm", x, w, 1e-5, 0.0, "llama", False),
    ),
    "add_layer_norm": Op(
        ("rows",),
        "xrwb",
        {"forward": 4, "train": 8},
        lambda x, r, w, b: fn.add_layer_norm(x, r, w.shape, w, b),
        _after_adding(F.layer_norm),
    ),
    "add_rms_norm": Op(
        ("rows",),
        "xrw",
        {"forward": 4, "train": 8},
        lambda x, r, w: fn.add_rms_norm(x, r, w.shape, w, 1e-5),
        _after_adding(F.rms_norm),
        lambda x, r, w: _liger("fused_add_rms_norm", x, r, w, 1e-5, 0.0, "llama", False),
    ),
    "batch_norm": Op(
        ("images",),
        "xmvwb",
        {"forward": 3, "train": 8},
        lambda x, m, v, w, b: fn.batch_norm(x, m, v, w, b, True),
        lambda x, m, v, w, b: F.batch_norm(x, m, v, w, b, True),
    ),
    "batch_norm_relu": Op(
        ("images",),
        "xmvwb",
        {"forward": 3, "train": 8},
        lambda x, m, v, w, b: fn.batch_norm(x, m, v, w, b, True, activation="relu"),
        lambda x, m, v, w, b: F.batch_norm(x, m, v, w, b, True).relu_(),
    ),
    "batch_norm_add_relu": Op(
        ("images",),
        "xrmvwb",
        {"forward": 4, "train": 11},
        lambda x, r, m, v, w, b: fn.batch_norm(x, m, v, w, b, True, activation="relu", residual=r),
        lambda x, r, m, v, w, b: F.batch_norm(x, m, v, w, b, True).add_(r).relu_(),
    ),
    "group_norm": Op(
        ("groups",),
        "xwb",
        {"forward": 3, "train": 8},
        lambda groups, x, w, b: fn.group_norm(x, groups, w, b),
        lambda groups, x, w, b: F.group_norm(x, groups, w, b),
        lambda groups, x, w, b: _liger("group_norm", x, w, b, len(w), groups, 1e-5),
        option="groups",
    ),
    "group_norm_silu": Op(
        ("groups",),
        "xwb",
        {"forward": 3, "train": 8},
        lambda groups, x, w, b: fn.group_norm(x, groups, w, b, activation="silu"),
        lambda groups, x, w, b: F.silu(F.group_norm(x, groups, w, b)),
        option="groups",
    ),
    "instance_norm": Op(
        ("volumes",),
        "xwb",
        {"forward": 3, "train": 8},
        lambda x, w, b: fn.instance_norm(x, weight=w, bias=b),
        lambda x, w, b: F.instance_norm(x, weight=w, bias=b),
    ),
    "instance_norm_leaky": Op(
        ("volumes",),
        "xwb",
        {"forward": 3, "train": 8},
        lambda x, w, b: fn.instance_norm(x, weight=w, bias=b, activation="leaky_relu"),
        lambda x, w, b: F.leaky_relu_(F.instance_norm(x, weight=w, bias=b)),
    ),
    "nchw_layer_norm": Op(
        ("features",),
        "xwb",
        {"forward": 2, "train": 5},
        lambda x, w, b: fn.layer_norm(x, w.shape, w, b, dim=1),
        _written_layer_norm_2d,
    ),
    "gated_rms_norm": Op(
        ("tokens", "heads"),
        "xrw",
        {"forward": 3, "train": 8},
        lambda x, gate, w: fn.rms_norm(x, w.shape, w, 1e-5, gate=gate, activation="silu"),
        _written_gated_rms_norm,
    ),
    "ada_layer_norm": Op(
        ("tokens",),
        "xst",
        {"forward": 2, "train": 5},
        lambda x, scale, shift: fn.layer_norm(x, x.shape[-1:], scale=scale, shift=shift),
        lambda x, scale, shift: F.layer_norm(x, x.shape[-1:]) * (1 + scale) + shift,
    ),
    "qk_rms_norm": Op(
        ("heads",),
        "xw",
        {"forward": 1, "train": 4},  # autograd fills the other half of the gradient
        lambda x, w: fn.rms_norm(_half_of_the_heads(x), w.shape, w, 1e-5),
        lambda x, w: _written_rms_norm(_half_of_the_heads(x), w),
    ),
}


class Workload:
    """One operation on one shape, with enough copies of its inputs to overflow the cache."""

    def __init__(self, op: Op, shape: Shape, dtype: torch.dtype, device: torch.device, cache_bytes: int) -> None:
        torch.manual_seed(0)
        op = op.on(shape)
        self.op, self.device = op, device
        self.inputs = op.inputs(shape, dtype, device)
        self.grads = [torch.randn_like(y) for y in _as_tuple(op.torch(*self.inputs))]
        # A tiny shape is there to show host overhead, and may stay in cache.
        is_tiny = self.inputs[0].numel() < TINY
        self.copies = 2 if is_tiny else max(2, -(-cache_bytes // self.inputs[0].nbytes))
        self.sets: dict[tuple[int, ...], Iterator[Operands]] = {}
        doubles = self._leaves([t.double() for t in self.inputs])
        self.exact = self._run(op.torch, doubles, [g.double() for g in self.grads], "train")

    def _leaves(self, inputs: list[Tensor]) -> list[Tensor]:
        return [t.clone().requires_grad_(role not in "mv") for t, role in zip(inputs, self.op.roles, strict=True)]

    @staticmethod
    def _run(function: Callable[..., Any], inputs: list[Tensor], grads: list[Tensor], mode: str) -> tuple[Tensor, ...]:
        if mode == "forward":
            with torch.no_grad():
                return _as_tuple(function(*inputs))
        outputs = _as_tuple(function(*inputs))
        return outputs + torch.autograd.grad(outputs, [t for t in inputs if t.requires_grad], grads)

    def _laid_out_like(self, like: Tensor) -> Iterator[Operands]:
        def arranged(tensors: list[Tensor]) -> list[Tensor]:
            return [
                torch.empty_like(like, dtype=t.dtype).copy_(t) if t.shape == like.shape else t.clone() for t in tensors
            ]

        if like.stride() not in self.sets:
            copies = [(self._leaves(arranged(self.inputs)), arranged(self.grads)) for _ in range(self.copies)]
            self.sets[like.stride()] = itertools.cycle(copies)
        return self.sets[like.stride()]

    def step(self, function: Callable[..., Any], mode: str) -> Callable[[], tuple[Tensor, ...]]:
        """Inputs and gradients come in the layout that `function` returns, as they would in a model built on it.

        So one that gives up channels_last, as torch's GroupNorm does on CUDA, is not charged for a transpose.
        """
        x, *_ = leaves = self._leaves(self.inputs)
        with torch.set_grad_enabled(mode == "train"):
            y, *_ = _as_tuple(function(*leaves))
        sets = self._laid_out_like(y if y.shape == x.shape else x)
        return lambda: self._run(function, *next(sets), mode)

    def copy_step(self) -> Callable[[], Tensor]:
        """The ceiling: one read and one write, into memory that exists already."""
        sets = self._laid_out_like(self.inputs[0])
        return lambda: next(sets)[0][0].detach().copy_(next(sets)[0][0].detach())

    def peak_bytes(self, step: Callable[[], object]) -> int:
        """With the input, which any contender needs."""
        return self.inputs[0].nbytes + memory_of(step, lambda _: None, self.device).peak

    def error(self, results: tuple[Tensor, ...]) -> float:
        """The worst relative distance of an output or gradient from float64."""
        with torch.no_grad():
            errors = [
                torch.dist(got.double(), want) / want.norm() for got, want in zip(results, self.exact, strict=False)
            ]
            return torch.stack(errors).max().item()


def _as_tuple(result: Any) -> tuple[Tensor, ...]:
    return result if isinstance(result, tuple) else (result,)
