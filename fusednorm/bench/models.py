"""task=models: whole training steps of public models, with each way to use fusednorm and its alternatives."""

import gc
import importlib.util
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import fusednorm
from fusednorm import compat
from fusednorm.measuring import Memory, busy_seconds, describe, memory_of, now, seconds_of
from fusednorm.tables import Page
from fusednorm.train.records import write_json

from .public_models import PublicModel, public_model
from .settings import SETUPS, Settings
from .timing import SPEEDUP, interleave, mean_speedup, speedup_of

OURS = (
    *("convert", "fused", "recompute", "fused_recompute"),
    *("compile_convert", "compile_recompute", "compile_convert_no_layout"),
    *("fused_graphs", "liger_convert", "liger_recompute"),
)
# Each setup is also held against the one that it adds to.
BASELINES = {"recompute": "convert", "fused_recompute": "fused", "fused_graphs": "fused", "selective": "recompute"}
BASELINES |= {setup: peer for setup in SETUPS for peer in ("compile", "liger") if setup.startswith(f"{peer}_")}
MEMORY_BUDGET = 0.99  # any value under 1 makes the partitioner recompute pointwise operators
WARMUP_STEPS, BATCHES, RATE = 3, 4, 1e-3
LOSS_TOLERANCE = 0.05  # of torch's first loss, at any step
ATTENTIONS = ("flash_attention", "flash_attention_for_cpu", "efficient_attention", "cudnn_attention")
_aten = torch.ops.aten
# torch's selective checkpoint keeps the results of these operators, and repeats the others.
COSTLY = [
    *(_aten.mm.default, _aten.addmm.default, _aten.bmm.default, _aten.convolution.default),
    *(getattr(_aten, f"_scaled_dot_product_{kind}").default for kind in ATTENTIONS),
]


def _checkpoint_blocks(model: nn.Module, blocks: tuple[str, ...], is_selective: bool) -> None:
    options: dict[str, Any] = {"use_reentrant": False}
    if is_selective:
        options["context_fn"] = partial(create_selective_checkpoint_contexts, COSTLY)
    if hasattr(model, "gradient_checkpointing_enable"):  # a cache of keys would be filled twice
        model.config.use_cache = False  # type: ignore[union-attr]
    for block in (module for module in model.modules() if type(module).__name__ in blocks):
        block.forward = partial(_checkpointed, block.forward, options)


def _checkpointed(forward: Callable[..., Any], options: dict[str, Any], *arguments: Any, **keywords: Any) -> Any:
    # DenseNet goes on adding to the list that it passes.
    arguments = tuple([list(argument) if isinstance(argument, list) else argument for argument in arguments])
    return checkpoint(partial(forward, **keywords), *arguments, **options)


def _with_liger(model: nn.Module, family: str) -> Callable[[], Any]:
    """Patches its RMSNorm and SwiGLU. Liger's rotary kernel goes into transformers itself, so only during a block."""
    source = importlib.import_module(type(model).__module__)
    patch = getattr(importlib.import_module("liger_kernel.transformers"), f"apply_liger_kernel_to_{family}")
    before = dict(vars(source))
    patch(model=model, fused_linear_cross_entropy=False)
    rotary = source.apply_rotary_pos_emb
    vars(source).update(before)
    return partial(mock.patch.object, source, "apply_rotary_pos_emb", rotary)


def _setups_for(public: PublicModel, settings: Settings) -> list[str]:
    """CUDA graphs and Liger need a GPU."""
    on_gpu = settings.torch_device().type == "cuda"
    takes_liger = on_gpu and public.liger is not None and importlib.util.find_spec("liger_kernel") is not None
    return [
        setup
        for setup in settings.setups
        if (on_gpu or not setup.endswith("graphs")) and (takes_liger or not setup.startswith("liger"))
    ]


def _laid_out(tensor: Tensor, settings: Settings) -> Tensor:
    layouts = {4: torch.channels_last, 5: torch.channels_last_3d} if settings.channels_last else {}
    return tensor.to(memory_format=layouts.get(tensor.dim(), torch.preserve_format))


class Training:
    """One setup of one model. All setups start from the same weights, and see the same batches and dropout."""

    def __init__(self, public: PublicModel, setup: str, batches: list[Any], settings: Settings) -> None:
        self.public, self.batches = public, batches
        self.device, self.mixed = settings.torch_device(), settings.precision == "bf16-mixed"
        with self.device:
            model = public.model()
        if public.has_half_weights and self.mixed:
            model, self.mixed = model.bfloat16(), False
        for parameter in model.parameters():
            parameter.data = _laid_out(parameter.data, settings)
        if setup in OURS:
            fusednorm.convert(model, recompute=setup.endswith("recompute"))
        if setup in ("checkpointing", "selective"):
            _checkpoint_blocks(model, public.blocks, setup == "selective")
        self.call: Callable[..., Any] = model
        self.is_graphed = setup.endswith("graphs")
        mode = "reduce-overhead" if self.is_graphed else None
        if setup.startswith("fused"):
            self.call = torch.compile(model, backend="fusednorm", mode=mode)
        elif self.is_graphed:
            self.call = torch.compile(model, mode=mode)
        elif setup == "compile_budget":  # no guard holds the budget, so its graph must belong to other code
            self.call = torch.compile(lambda *arguments: model(*arguments))
        elif setup.startswith("compile"):
            self.call = torch.compile(model, options={"layout_optimization": not setup.endswith("no_layout")})
        self.around_forward: Callable[[], Any] = nullcontext
        if setup == "compile_budget":
            self.around_forward = partial(compat.activation_memory_budget, MEMORY_BUDGET)
        if setup.startswith("liger"):
            self.around_forward = _with_liger(model, str(public.liger))
        self.optimizer = torch.optim.SGD(model.parameters(), RATE, fused=True)
        self.losses: list[Tensor] = []

    def _loss(self) -> Tensor:
        arguments, target = self.batches[len(self.losses) % len(self.batches)]
        if self.is_graphed:
            torch.compiler.cudagraph_mark_step_begin()
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.mixed), self.around_forward():
            return self.public.loss(self.call(*arguments), target)

    def _step(self) -> None:
        (loss := self._loss()).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.losses.append(loss.detach())

    def microseconds(self) -> float:
        torch.manual_seed(len(self.losses))
        return 1e6 * seconds_of(self._step, self.device)

    def memory(self) -> Memory:
        memory = memory_of(self._loss, Tensor.backward, self.device)
        self.optimizer.zero_grad()
        return memory


def _measure(public: PublicModel, size: int, settings: Settings) -> dict[str, dict[str, Any]]:
    torch.compiler.reset()
    device, entries, trainings = settings.torch_device(), dict[str, dict[str, Any]](), {}
    drawn = (public.batch(size, device, seed) for seed in range(BATCHES))
    batches = [([_laid_out(x, settings) for x in arguments], target) for arguments, target in drawn]
    memories = {}
    for setup in _setups_for(public, settings):
        try:
            training, start = Training(public, setup, batches, settings), now(device)
            if training.is_graphed:  # a replay allocates nothing, since CUDA graphs keep a pool of their own
                memories[setup] = training.memory()
            training.microseconds()
            first = now(device) - start
            for _ in range(WARMUP_STEPS - 1):
                training.microseconds()
            trainings[setup], entries[setup] = training, {"first_step_s": first}
        except Exception as error:
            entries[setup] = {"failure": describe(error)}
    gc.collect()  # what compiling left behind would be collected during someone's step
    times, failures = interleave({name: training.microseconds for name, training in trainings.items()}, settings.rounds)
    for setup, training in trainings.items():
        if setup in failures:
            entries[setup]["failure"] = failures[setup]
            continue
        held, peak = memories.get(setup) or training.memory()
        busy = busy_seconds(training.microseconds, device)
        entries[setup]["busy_us"] = busy and 1e6 * busy
        losses = torch.stack(training.losses).tolist()
        entries[setup] |= {"times": times[setup], "held_bytes": held, "peak_bytes": peak, "losses": losses}
    _check_losses(entries)
    return entries


def largest_fitting(fits: Callable[[int], bool], size: int) -> int:
    """Returns the largest size that `fits`, to within 2%, or 0. The search starts at `size`."""
    low, high = 0, size
    while fits(high):
        low, high = high, 2 * high
    while high - low > max(1, low // 50):
        middle = (low + high) // 2
        low, high = (middle, high) if fits(middle) else (low, middle)
    return low


def _largest_batch(public: PublicModel, setup: str, size: int, settings: Settings) -> dict[str, Any]:
    """Alone on the device. A batch may also be too large for an operator's indices, so the limit is named."""
    torch.compiler.reset()
    device, limits = settings.torch_device(), []
    training = Training(public, setup, [], settings)
    arguments, target = public.batch(1, device)

    def fits(size: int) -> bool:
        training.batches = []
        training.optimizer.zero_grad()
        gc.collect()
        torch.cuda.empty_cache()
        try:
            *inputs, targets = (tensor.expand(size, *tensor.shape[1:]).clone() for tensor in (*arguments, target))
            inputs = [_laid_out(x, settings) for x in inputs]
            training.batches = [(inputs, targets)]
            training.microseconds()
        except RuntimeError as error:
            limits.append("memory" if isinstance(error, torch.OutOfMemoryError) else describe(error))
            return False
        return True

    return {"largest_batch": largest_fitting(fits, size), "limit": limits[-1]}


def _check_losses(entries: dict[str, dict[str, Any]]) -> None:
    for setup, entry in entries.items():
        # Inductor draws other random numbers for dropout.
        peer = "compile" if setup.startswith("compile") else "torch"
        if "losses" in entry and "losses" in entries.get(peer, {}) and setup != peer:
            ours, theirs = (torch.tensor(entries[name]["losses"], dtype=torch.float64) for name in (setup, peer))
            entry["loss_gap"] = ((ours - theirs).abs().max() / theirs[0]).item()
            if not entry["loss_gap"] <= LOSS_TOLERANCE:
                entry["failure"] = f"its losses differ from {peer}'s by {entry['loss_gap']:.1%}"


def _add(page: Page, row: dict[str, Any]) -> None:
    plain = row["setups"].get("torch", {})
    for setup, entry in row["setups"].items():
        cells = ["failed", *"------"]
        if "times" in entry:
            is_compared = "times" in plain and setup != "torch"
            sizes = [
                f"{entry[key] / 2**20:,.0f}" + (f" ({entry[key] / plain[key]:.2f})" if is_compared else "")
                for key in ("held_bytes", "peak_bytes")
            ]
            gain = str(speedup_of(plain["times"], entry["times"])) if is_compared else "-"
            gap = f"{entry['loss_gap']:.2%}" if "loss_gap" in entry else "-"
            step, busy = (f"{us / 1000:,.1f}" if us else "-" for us in (entry["times"]["median_us"], entry["busy_us"]))
            cells = [step, busy, gain, *sizes, gap, f"{entry['first_step_s']:.1f}"]
        page.row(row["model"], setup, *cells)


def _summarize(page: Page, rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    pairs: dict[tuple[str, str], dict[str, Any]] = defaultdict(dict)
    for row in rows:
        times = {setup: entry["times"] for setup, entry in row["setups"].items() if "times" in entry}
        for setup in times:
            for peer in "torch", BASELINES.get(setup, "torch"):
                if peer in times and peer != setup:
                    pairs[setup, peer][row["model"]] = (times[peer], times[setup])
    summary = []
    if pairs:
        page.table("setup".ljust(25), "over   ", "model".ljust(15), SPEEDUP)
    for (setup, peer), by_model in pairs.items():
        ratios = {} if peer == "torch" else {model: speedup_of(*pair) for model, pair in by_model.items()}
        for model, ratio in (ratios | {"geometric mean": mean_speedup(list(by_model.values()))}).items():
            page.row(setup, peer, model, ratio)
            summary.append(
                {"setup": setup, "peer": peer, "model": model, "speedup": ratio.value, "interval": ratio[1:]}
            )
    return summary


def run(settings: Settings, results: dict[str, Any], page: Page) -> bool:
    rows, layout = results.setdefault("rows", []), " and channels_last" if settings.channels_last else ""
    page.paragraph(
        f"A step is forward, backward and SGD, in {settings.precision}{layout}. Speed-ups and shares are of torch "
        "eager's. Memory is what the step allocates: held after forward, and at its peak."
    )
    if results["on_gpu"] and settings.precision != "32-true":
        page.paragraph("Llama and Qwen3 have bfloat16 weights instead.")
    memories = (f"{kind}, MiB".ljust(12) for kind in ("held", "peak"))
    times = "step, ms", "card busy, ms"
    page.table("model".ljust(15), "setup".ljust(25), *times, SPEEDUP, *memories, "loss gap", "first step, s")
    for name in settings.models:
        public = public_model(name, results["on_gpu"])
        size = settings.batch_size or (public.gpu_batch if results["on_gpu"] else public.cpu_batch)
        rows.append({"model": name, "size": [size, *public.item], "setups": _measure(public, size, settings)})
        write_json(page.folder / "results.json", results)
        _add(page, rows[-1])
    if settings.largest_batch:
        page.table("model".ljust(15), "setup".ljust(25), "largest batch", "limit")
        for row in rows:
            for setup, entry in row["setups"].items():
                entry |= _largest_batch(public_model(row["model"], True), setup, row["size"][0], settings)
                page.row(row["model"], setup, entry["largest_batch"], entry["limit"])
    results["summary"] = _summarize(page, rows)
    failed = [(row["model"], *item) for row in rows for item in row["setups"].items() if "failure" in item[1]]
    for model, setup, entry in failed:
        page.paragraph(f"{model}: {setup} failed: {entry['failure']}")
    return not any(setup in OURS for _, setup, _ in failed)
