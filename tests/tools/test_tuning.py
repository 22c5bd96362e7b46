"""task=tune, with injected timings, and the file of rules that it leaves for the library."""

import json
import logging
import random
import warnings

import pytest
import torch

from cases import CASES
from commands import call, needs_extra, run
from fusednorm import functional as fn
from helpers import BF16, assert_parity, channels_last, randn

pytest.importorskip("triton")
from fusednorm.kernels.triton import cards, occupancy, plans
from fusednorm.kernels.triton.rules import CHOICES, Rules

pytestmark = pytest.mark.gpu


@pytest.fixture
def kind(triton, fresh_plans, tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEDNORM_RULES_DIR", str(tmp_path / "rules"))
    cards.rules_for.cache_clear()
    yield occupancy.gpu(randn(1).get_device()).name
    cards.rules_for.cache_clear()


@pytest.fixture
def timings(monkeypatch):
    """Maps a rule and its value to a factor on the time. Only rules that are in it are tried."""
    from fusednorm.bench import tuning

    factors, families = {}, tuning._tuning_families(on_gpu=False)

    def sampler(work, mode, rules, eagerly):
        applying = [factor for (rule, value), factor in factors.items() if getattr(rules, rule) == value]
        return lambda: torch.tensor([100.0, *(f() if callable(f) else f for f in applying)]).prod().item()

    def narrowed(on_gpu):
        tried = {rule for rule, _ in factors}
        return [
            family._replace(prefixes=tuple(r for r in tried if r.startswith(family.prefixes))) for family in families
        ]

    monkeypatch.setattr(tuning, "_sampler", sampler)
    monkeypatch.setattr(tuning, "_tuning_families", narrowed)
    return factors


def tune(tmp_path):
    return run("bench", tmp_path / "run", "task=tune", "rounds=6", "cache_mb=0")


@needs_extra
def test_clear_winners_are_saved_and_the_library_plans_with_them(kind, timings, tmp_path, caplog):
    noise = iter([0.5, 1.1, 0.5] * 99)
    timings |= {("forward_tile", 512): 0.9, ("forward_tile", 1024): 0.8, ("channel_tile", 4096): 0.9}
    timings |= {("backward_tile", 1024): 0.99, ("paired_tile", 8192): 1.2, ("owned_tile", 4096): lambda: next(noise)}
    winners = {"forward_tile": 1024, "channel_tile": 4096}
    assert tune(tmp_path)["rules"] == winners
    assert json.loads(cards.rules_file(kind).read_text()) == {"format": 1, "card": kind, "rules": winners}
    logging.getLogger().addHandler(caplog.handler)  # Hydra has replaced the handlers
    with caplog.at_level(logging.DEBUG, "fusednorm"):
        fn.layer_norm(x := randn(3, 5), (5,))
    assert f"tuned in {cards.rules_file(kind)}" in caplog.text
    assert cards.card_of(x).rules == Rules(**winners)


@needs_extra
def test_a_fast_rule_that_is_wrong_is_not_saved(kind, timings, tmp_path, monkeypatch):
    timings["forward_tile", 512], numbers = 0.1, plans._row_constants

    def with_too_narrow_a_tile(view):
        return numbers(view) | ({"BLOCK": 1} if cards.on_trial.forward_tile == 512 else {})

    monkeypatch.setattr(plans, "_row_constants", with_too_narrow_a_tile)
    results = tune(tmp_path)
    assert results["rules"] == {} and "wrong result" in results["rows"][0]["failure"]


@needs_extra
def test_tuning_stops_in_time_and_keeps_earlier_gains(kind, timings, tmp_path, monkeypatch):
    timings["forward_tile", 512] = 0.5
    tune(tmp_path)
    timings["channel_tile", 1024] = 0.5
    monkeypatch.setattr("fusednorm.bench.tuning.TUNING_SECONDS", 0)
    assert tune(tmp_path)["rules"] == {"forward_tile": 512}


@needs_extra
def test_a_folder_that_cannot_be_written_is_named_before_any_trial(kind, tmp_path):
    (tmp_path / "rules").touch()
    assert "FUSEDNORM_RULES_DIR" in call("bench", "task=tune", f"hydra.run.dir={tmp_path / 'run'}")


@needs_extra
def test_tuning_reaches_every_rule_that_has_a_choice():
    from fusednorm.bench.tuning import _tuning_families

    prefixes = tuple(prefix for family in _tuning_families(on_gpu=True) for prefix in family.prefixes)
    assert all(rule.startswith(prefixes) for rule, choices in CHOICES.items() if len(choices) > 1)


@needs_extra
def test_a_sweep_times_the_users_shapes_and_saves_nothing(kind, tmp_path):
    chosen = "ops=[layer_norm,var_mean]", "shapes=[3x5]", "dtypes=[fp32]", "modes=[forward]", "rounds=1"
    rows = run("bench", tmp_path / "run", "task=sweep", *chosen)["rows"]
    assert {("forward_tile", 4096), ("channel_block", 128)} <= {(row["rule"], row["to"]) for row in rows}
    assert all(row["speedup"][0] > 0 for row in rows) and not cards.rules_file(kind).exists()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (b'{"format": 1, "ca', "Unterminated"),
        (b"\xff\x00\xfe\x80\x80", "decode"),
        (b"[]", "no launch rules"),
        ({"card": "another card"}, "tuned for 'another card'"),
        ({"format": 2}, "format 2"),
        ({"rules": {"forward_tile": 1000}}, "'forward_tile' to 1000"),
        ({"rules": {"forward_tile": 1024.0}}, "'forward_tile' to 1024.0"),
        ({"rules": {"colour": 1}}, "'colour'"),
    ],
)
def test_a_damaged_or_foreign_file_is_ignored_with_one_warning(kind, change, cause):
    record, path = cards.as_record(kind, Rules(channel_tile=1024)), cards.rules_file(kind)
    path.parent.mkdir()
    path.write_bytes(change if isinstance(change, bytes) else json.dumps(record | change).encode())
    with pytest.warns(RuntimeWarning, match=f"ignores .*{path.name}.*{cause}"):
        fn.layer_norm(x := randn(3, 5), (5,))
    with warnings.catch_warnings(action="error"):
        assert cards.card_of(x).rules == Rules()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_an_editor_saved_again_is_read(kind, encoding):
    cards.rules_file(kind).parent.mkdir()
    cards.rules_file(kind).write_text(json.dumps(cards.as_record(kind, Rules(channel_tile=1024))), encoding)
    assert cards.rules_for(kind) == Rules(channel_tile=1024)


@pytest.mark.parametrize("seed", range(4))
def test_any_mix_of_the_choices_gives_right_results(kind, monkeypatch, seed):
    pick = random.Random(seed).choice
    monkeypatch.setattr(cards, "on_trial", Rules(**{rule: pick(choices) for rule, choices in CHOICES.items()}))
    for name, shape, arrange in [
        ("layer_norm", (5, pick([40, 4100, 8200])), torch.clone),
        ("batch_norm_add_relu", (6, 16, 7, 7), pick([torch.clone, channels_last])),
    ]:
        inputs = [arrange(t) if t.dim() > 1 else t for t in CASES[name].inputs(shape, BF16)]
        assert_parity(CASES[name].fused, CASES[name].exact, *inputs)
