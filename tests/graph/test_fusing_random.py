"""Random small programs, with aliases and in-place writes, give the same under the fusing back end."""

import os
import random
from collections import Counter

import pytest
import torch
from torch.nn import functional as F

import fusednorm
from fusing import assert_same, fused, logged, observed
from helpers import F64, randn

NORMS = [
    "F.layer_norm({a}, (4,), w, w)",
    "F.rms_norm({a}, (4,), w, 1e-3)",
    "{a} * torch.rsqrt({a}.pow(2).mean(-1, keepdim=True) + 1e-3) * w",
    "F.batch_norm({a}, mean, var, w, w, True)",
    "F.batch_norm({a}, mean.clone(), var.clone(), w, w)",
    "F.group_norm({a}, 2, w, w)",
    "F.instance_norm({a})",
    "OWN.layer_norm({a}, (4,), w)",
    "OWN.batch_norm({a}, mean, var, w, None, True)",
]
SUMS = ["{a} + {b}", "{b} + {a}", "{a}.add_({b})", "{b}.add_({a})", "torch.add({a}, {b}, alpha=2)", "{a} + {b}[:1]"]
ENDINGS = ["F.silu({a})", "F.silu({a}, True)", "{a}.sigmoid_()", "{a} * F.silu({b})", "{a} * (1 + {b}[:, :1])", *SUMS]
NOISE = [
    "{b}.view(3, 4, 4)",
    "{b}.transpose(1, 2)",
    "{b}.detach()",
    "{b}.double()",
    "{b}.contiguous()",
    "{b}.type_as({a})",
    "{b}.mul_(0.5)",
    "{b}; {b}[0].mul_(2)",
    "{b}; {b}[1] = 0.25 * {a}[0]",
    "{b}; {b}.detach().add_(1)",
    "{b} + mean",
    "{b}.sin()",
    "{b} * 1; torch.neg({b}.detach(), out={a}.detach())",
    "{b}\n    with torch.no_grad(): {new} = {a} + {b}",
]


def random_program(rng):
    """Chains of a sum, a norm and what may follow, with other statements between."""
    lines, names = ["def program(v0, v1, w, mean, var):"], ["v0", "v1"]

    def add(template, latest):
        new = f"v{len(names)}"
        lines.append(f"    {new} = " + template.format(a=latest, b=rng.choice(names), new=new))
        names.append(new)
        return new

    latest = "v0"
    for _ in range(rng.randint(1, 3)):
        for choices in [SUMS] * rng.randint(0, 1) + [NORMS] + [ENDINGS] * rng.randint(0, 2):
            if rng.random() < 0.3:
                noise = add(rng.choice(NOISE), latest)
                latest = noise if rng.random() < 0.2 else latest
            latest = add(rng.choice(choices), latest)
    return "\n".join([*lines, f"    return {latest} * w, {rng.choice(names)}"])


def outcome(source, library, wrap):
    namespace = {"torch": torch, "F": F, "OWN": library}
    exec(source, namespace)
    running, program = [randn(4, seed=3, dtype=F64), randn(4, dtype=F64).exp()], wrap(namespace["program"])
    inputs = [randn(3, 4, 4, dtype=F64), randn(3, 4, 4, seed=1, dtype=F64), randn(4, seed=2, dtype=F64)]
    return observed(lambda *given: program(*given, *running), inputs) + running


@pytest.mark.filterwarnings("ignore:.*found no norm")
def test_random_programs(cpu):
    """FUSEDNORM_PROGRAMS asks for more of them."""
    rng, said, remaining = random.Random(0), Counter(), int(os.environ.get("FUSEDNORM_PROGRAMS", "80"))
    while remaining:
        source = random_program(rng)
        try:
            want = outcome(source, F, lambda program: program)
        except RuntimeError:  # torch's own check of in-place writes
            continue
        torch.compiler.reset()
        with logged() as log:
            try:
                assert_same(outcome(source, fusednorm.functional, fused), want, 1e-7)
            except Exception as error:
                error.add_note(source)
                raise
        said += log["fused"] + log["left"]
        remaining -= 1
    for words in "(x + residual)", ") + residual", "silu(", "gate", "scale", "in between", "another user":
        assert any(words in text for text in said), f"no program had {words!r}"
