"""`make check-gpu`: tests, times and trains on a GPU, most valuable step first, and writes one report.

Each step is a process with a time limit. Its output is saved as it comes, and the report is rewritten after it.
With none named, it stops after ten minutes, and names those that are left. The report takes in every step that the
folder holds.
"""

import argparse
import importlib.util
import json
import math
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fusednorm.train import records

STEP_SECONDS, ALL_SECONDS = 450, 600
FEWEST_SECONDS = 20  # with less left, no step is started
OUT_OF_TIME = "not finished in the ten minutes"
REPORTED_LINES = 90
PARITY = [f"tests/kernels/test_{name}.py" for name in ("row_norms", "channel_norms", "moments", "checksums")]
WHOLE = [f"tests/{name}.py" for name in ("ecosystem/test_gpu_stack", "graph/test_cuda_graphs", "graph/test_readers")]
WHOLE += ["tests/ecosystem/test_liger.py", "tests/recompute"]
TINY_STEP = "batch_size=1 rounds=1 precision=32-true"
BRIEFLY = "trainer.max_steps=30 trainer.eval_every=30 timing.steps=20"
TINY_BENCH = "shapes=[tiny,tiny_nhwc] rounds=1"
TINY_RUN = "trainer.max_steps=2 timing.steps=1 timing.warmup_steps=1 optimizer.lr=1e-6"


class Step(NamedTuple):
    purpose: str
    program: str  # pytest, bench or train
    arguments: str
    rehearsal: str  # more arguments, which make it small enough for a CPU


STEPS = {
    "parity": Step("outputs and gradients against float64", "pytest", " ".join(PARITY), "-k 'modules or running'"),
    "graphs": Step(
        "CUDA graphs, streams, half results, recomputing and Liger", "pytest", " ".join(WHOLE), "-k group_of"
    ),
    "headline": Step(
        "ResNet-50 with each way to use fusednorm",
        "bench",
        "task=models models=[resnet50] setups=[torch,convert,fused,recompute,fused_recompute,checkpointing] "
        "channels_last=true rounds=6",
        TINY_STEP,
    ),
    "small_batch": Step(
        "ResNet-50 where the host's time counts",
        "bench",
        "task=models models=[resnet50] setups=[torch,convert,fused,fused_graphs] channels_last=true batch_size=32",
        TINY_STEP,
    ),
    "speed": Step("bf16, beside eager and Liger", "bench", "dtypes=[bf16] contenders=[fused,torch,liger]", TINY_BENCH),
    "language": Step(
        "Qwen3-0.6B, with and without Liger",
        "bench",
        "task=models models=[qwen3] setups=[torch,convert,recompute,liger,liger_recompute] rounds=6",
        TINY_STEP,
    ),
    "resnet50": Step("training", "train", f"experiment=resnet50 {BRIEFLY}", f"{TINY_RUN} batch_size=4 data.size=64"),
    "tests": Step(
        "the other GPU tests",
        "pytest",
        " ".join(["tests", *(f"--ignore={path}" for path in [*PARITY, *WHOLE])]),
        "-k ranks",
    ),
    "gpt2": Step("training", "train", f"experiment=gpt2 {BRIEFLY}", f"{TINY_RUN} batch_size=2 data.context=16"),
    "largest_batch": Step(
        "the largest batch of ResNet-50 that fits",
        "bench",
        "task=models models=[resnet50] setups=[torch,recompute] largest_batch=true rounds=1",
        f"{TINY_STEP} largest_batch=false",
    ),
    "widths": Step(
        "LayerNorm's share of copy bandwidth",
        "bench",
        "ops=[layer_norm] shapes=[width*] dtypes=[bf16] modes=[forward,train] contenders=[fused,torch,liger]",
        TINY_BENCH,
    ),
    "float16": Step("where cuDNN competes", "bench", "dtypes=[fp16] contenders=[fused,torch,liger]", TINY_BENCH),
    "host": Step("the cost of a call", "bench", "task=host", "rounds=1"),
    "compile": Step(
        "beside torch.compile", "bench", "dtypes=[bf16] contenders=[fused,compile]", f"{TINY_BENCH} ops=[rms_norm]"
    ),
    "tune": Step("the best launch rules for this card, saved beside the report", "bench", "task=tune", "rounds=6"),
}


def _command(name: str, folder: Path, rehearse: bool, bench_arguments: list[str]) -> list[str]:
    step = STEPS[name]
    arguments = shlex.split(f"{step.arguments} {step.rehearsal}" if rehearse else step.arguments)
    if step.program == "pytest":
        workers = (
            ["-n", "auto", "--maxprocesses", "12", "--dist", "loadgroup"] if importlib.util.find_spec("xdist") else []
        )
        module, arguments = "pytest", ["-m", "gpu", "-q", "--tb=line", "-rfs", *workers, *arguments]
    else:
        module = f"fusednorm.{step.program}.main"
        arguments += bench_arguments if step.program == "bench" else []
        arguments.append(f"hydra.run.dir='{folder / name}'")
    # -P: in a clone, the source folder would hide the installed package, which alone has the commands.
    return [sys.executable, "-P", "-u", "-m", module, *arguments]


def run_step(
    name: str, command: list[str], folder: Path, environment: dict[str, str], seconds: float
) -> dict[str, Any]:
    started = time.monotonic()
    with (folder / f"{name}.log").open("wb") as log:
        process = subprocess.Popen(
            command, stdout=log, stderr=log, env=os.environ | environment, start_new_session=True
        )
        try:
            outcome = "passed" if process.wait(seconds) == 0 else f"FAILED with status {process.returncode}"
        except subprocess.TimeoutExpired:
            outcome = f"STOPPED after {seconds:g} s"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
    return {"outcome": outcome, "seconds": round(time.monotonic() - started), "date": time.strftime("%Y-%m-%d %H:%M")}


def _excerpt(log: Path) -> str:
    # A progress bar rewrites its line; only its last state counts.
    lines = [line.rstrip().rpartition("\r")[2] for line in log.read_bytes().decode(errors="replace").split("\n")]
    text = "\n".join(lines[-REPORTED_LINES:]).strip("\n")
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}\n{text}\n{fence}"


def write_report(folder: Path, on_gpu: bool) -> Path:
    found = records.environment(on_gpu)
    title = "fusednorm on" if on_gpu else "A rehearsal with no GPU, on"
    lines = [f"# {title} {found['hardware']['device']}", ""]
    lines += [", ".join(f"{package} {version}" for package, version in found["versions"].items()), ""]
    lines += ["| step | covers | outcome | seconds | date |", "|---|---|---|---|---|"]
    details = []
    for name, step in STEPS.items():
        done = {"outcome": "not run", "seconds": "", "date": ""}
        if (saved := folder / f"{name}.json").exists():
            done = json.loads(saved.read_text())
            details += ["", f"## {name}", "", _excerpt(folder / f"{name}.log")]
        lines.append(f"| {name} | {step.purpose} | {done['outcome']} | {done['seconds']} | {done['date']} |")
    (report := folder / "report.md").write_text("\n".join([*lines, *details, ""]), encoding="utf-8")
    return report


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("make check-gpu", description=__doc__)
    parser.add_argument("words", nargs="*", help=f"steps ({', '.join(STEPS)}), and key=value for fusednorm-bench")
    parser.add_argument("--rehearse", action="store_true", help="run each step on small inputs, with no GPU")
    parser.add_argument("--folder", type=Path)
    given = parser.parse_args(argv)
    names, overrides = [word for word in given.words if "=" not in word], [word for word in given.words if "=" in word]
    if unknown := [name for name in names if name not in STEPS]:
        parser.error(f"no step is called {unknown[0]}; the steps are {', '.join(STEPS)}")
    if not (given.rehearse or torch.cuda.is_available()):
        sys.exit("make check-gpu needs a GPU, and torch finds none. make rehearse-gpu runs its steps on the CPU.")
    folder = given.folder or Path("outputs", "rehearse-gpu" if given.rehearse else "check-gpu")
    folder.mkdir(parents=True, exist_ok=True)
    outcomes, left = [], list(names or STEPS)
    deadline = math.inf if names else time.monotonic() + ALL_SECONDS
    while left and (seconds := min(STEP_SECONDS, deadline - time.monotonic())) >= min(FEWEST_SECONDS, STEP_SECONDS):
        name = left.pop(0)
        # Forced, so that a fall back to torch's operators cannot pass for the kernels.
        environment = {"FUSEDNORM_BACKEND": "triton"}
        if given.rehearse:  # whole models are too slow to interpret
            backend = "cpu" if STEPS[name].program == "train" or "task=models" in STEPS[name].arguments else "triton"
            environment = {"FUSEDNORM_BACKEND": backend, "CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}
        if name == "tune":  # a check does not change the rules that the user's own runs follow
            environment["FUSEDNORM_RULES_DIR"] = str(folder.resolve())
        print(f"{name}: {STEPS[name].purpose} (output in {folder / name}.log)", flush=True)
        records.write_json(folder / f"{name}.json", {"outcome": "INTERRUPTED", "seconds": "", "date": ""})
        done = run_step(name, _command(name, folder, given.rehearse, overrides), folder, environment, seconds)
        if done["outcome"].startswith("STOPPED") and seconds < STEP_SECONDS:
            done["outcome"] = OUT_OF_TIME
            left.insert(0, name)
        records.write_json(folder / f"{name}.json", done)
        report = write_report(folder, not given.rehearse)
        print(f"{name}: {done['outcome']}, {done['seconds']} s", flush=True)
        outcomes.append(done["outcome"])
    print(f"The report is {report}")
    if left:
        print(f"For the other steps, run it again with STEPS='{' '.join(left)}'")
    sys.exit(0 if set(outcomes) - {OUT_OF_TIME} == {"passed"} else 1)


if __name__ == "__main__":
    main()
