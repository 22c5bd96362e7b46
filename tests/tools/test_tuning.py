"""task=tune, with injected timings, and the file of rules that it leaves for the library."""

import json
import logging
import random
import warnings
from pathlib import Path

import pytest
import torch

from cases import CASES
from commands import call, needs_extra, run
from fusednorm import functional as fn
from helpers import BF16, assert_parity, channels_last, randn

pytest.importorskip("triton")
from fusednorm.kernels.triton import cards, configs, occupancy, row_plans
from fusednorm.kernels.triton.configs import CHOICES, Key

pytestmark = pytest.mark.gpu
FORWARD, BACKWARD = (Key(f"rows_{way}", "layer", "half", "", 64) for way in ("forward", "backward"))
STREAMED, OWNED = (Key(kernel, "channel nchw", "half", "", configs.SMALL) for kernel in ("streamed", "owned"))
TUNED = {STREAMED: {"tile": 1024}}


@pytest.fixture
def kind(triton, fresh_plans, tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEDNORM_RULES_DIR", str(tmp_path / "rules"))
    cards.rules_for.cache_clear()
    yield occupancy.gpu(randn(1).get_device()).name
    cards.rules_for.cache_clear()


@pytest.fixture
def timings(monkeypatch):
    """Maps a class of calls, a field and its value to a factor on the time. Only those values are tried."""
    from fusednorm.bench import tuning

    factors = {}

    def sampler(work, mode, rules, eagerly):
        applying = [f for (key, name, value), f in factors.items() if rules.get(key, {}).get(name) == value]
        return lambda: torch.tensor([100.0, *(f(work) if callable(f) else f for f in applying)]).prod().item()

    monkeypatch.setattr(tuning, "_sampler", sampler)
    monkeypatch.setattr(tuning, "changes_to_try", lambda key, _: [{n: v} for own, n, v in factors if own == key])
    monkeypatch.setattr(tuning, "_usual_cases", lambda _, usual=tuning._usual_cases: usual(on_gpu=False))
    return factors


def tune(tmp_path, *overrides):
    return run("bench", tmp_path / "run", "task=tune", "rounds=6", "cache_mb=0", *overrides)


def rules_in(record):
    return {Key(**entry["calls"]): entry["config"] for entry in record["rules"]}


@needs_extra
def test_clear_winners_are_saved_and_the_library_plans_with_them(kind, timings, tmp_path, caplog):
    noise = iter([0.5, 1.1, 0.5] * 99)
    timings |= {(FORWARD, "rows", 8): 0.9, (FORWARD, "rows", 16): 0.8, (STREAMED, "tile", 4096): 0.9}
    timings |= {(BACKWARD, "warps", 4): 0.99, (OWNED, "tile", 4096): 1.2, (OWNED, "tile", 1024): lambda _: next(noise)}
    winners = {FORWARD: {"rows": 16}, STREAMED: {"tile": 4096}}
    assert rules_in(tune(tmp_path)) == winners
    saved = json.loads(cards.rules_file(kind).read_text())
    assert (saved["format"], saved["card"], rules_in(saved)) == (2, kind, winners)
    logging.getLogger().addHandler(caplog.handler)  # Hydra has replaced the handlers
    with caplog.at_level(logging.DEBUG, "fusednorm"):
        fn.layer_norm(x := randn(3, 5), (5,))
    assert f"tuned in {cards.rules_file(kind)}" in caplog.text
    assert cards.card_of(x).config(FORWARD) == configs.default(FORWARD)._replace(rows=16)
    assert cards.card_of(x).config(wider := FORWARD._replace(size=128)) == configs.default(wider)


@needs_extra
def test_a_loss_vetoes_a_gain_in_its_own_class_alone(kind, timings, tmp_path):
    def by_width(work):
        return 1.1 if work.inputs[0].shape[-1] == 100 else 0.5

    timings |= {(FORWARD, "warps", 4): by_width, (FORWARD._replace(size=128), "warps", 4): by_width}
    results = tune(tmp_path, "ops=[layer_norm]", "shapes=[3x40,3x100,3x128]", "dtypes=[bf16]")
    assert rules_in(results) == {FORWARD: {"warps": 4}} and len(results["rows"]) == 2


@needs_extra
def test_a_fast_rule_that_is_wrong_is_not_saved(kind, timings, tmp_path, monkeypatch):
    timings[FORWARD, "rows", 16], constants = 0.1, row_plans._row_constants
    monkeypatch.setattr(row_plans, "_row_constants", lambda v: constants(v) | ({"BLOCK": 1} if cards.on_trial else {}))
    results = tune(tmp_path)
    assert results["rules"] == [] and "wrong result" in results["rows"][0]["failure"]


@needs_extra
def test_tuning_stops_in_time_and_keeps_earlier_gains(kind, timings, tmp_path, monkeypatch):
    timings[FORWARD, "rows", 16] = 0.5
    tune(tmp_path)
    timings[STREAMED, "tile", 1024] = 0.5
    monkeypatch.setattr("fusednorm.bench.tuning.TUNING_SECONDS", 0)
    assert rules_in(tune(tmp_path)) == {FORWARD: {"rows": 16}}


@needs_extra
def test_a_folder_that_cannot_be_written_is_named_before_any_trial(kind, tmp_path):
    (tmp_path / "rules").touch()
    assert "FUSEDNORM_RULES_DIR" in call("bench", "task=tune", f"hydra.run.dir={tmp_path / 'run'}")


@needs_extra
def test_tuning_reaches_every_field_and_every_norm():
    from fusednorm.bench import tuning

    for kernel, choices in CHOICES.items():
        keys = [Key(kernel, size=size) for size in (1024, 32768)[: 1 + (kernel != "row_moments")]]
        assert {n for k in keys for change in tuning.changes_to_try(k, configs.default(k)) for n in change} == {
            *choices
        }
        assert {*choices} == {*configs.default(keys[0])._fields}
    ops = {op for cases in tuning._usual_cases(on_gpu=True) for op, _, _ in cases}
    assert ops == {"layer_norm", "rms_norm", "batch_norm", "group_norm_silu", "var_mean"}


@needs_extra
def test_it_times_the_users_shapes_and_need_not_save(kind, tmp_path):
    chosen = "ops=[rms_norm,var_mean]", "shapes=[3x5,3x20]", "dtypes=[fp32]", "rounds=1", "save=false"
    rows = run("bench", tmp_path / "run", "task=tune", *chosen)["rows"]
    assert {row["calls"]["kernel"] for row in rows} == set(CHOICES)
    assert all(row["speedup"][0] > 0 for row in rows) and not cards.rules_file(kind).exists()


def test_a_file_of_format_1_keeps_what_has_a_meaning_and_names_the_rest_once(kind):
    record = json.loads((Path(__file__).parents[1] / "stored" / "rules_0_3.json").read_text())
    cards.rules_file(kind).parent.mkdir()
    cards.rules_file(kind).write_text(json.dumps(record | {"card": kind}))
    with pytest.warns(RuntimeWarning, match="leaves out forward_tile, backward_stages, paired_tile from") as caught:
        for name in "layer_norm", "batch_norm":
            assert_parity(CASES[name].fused, CASES[name].exact, *CASES[name].inputs())
    card = cards.card_of(randn(1))
    assert sum(warning.category is RuntimeWarning for warning in caught) == 1  # the interpreter may add others
    assert card.config(STREAMED) == configs.Streamed(tile=1024, lanes=128)
    assert card.config(OWNED).longest == 2**18 and card.config(BACKWARD) == configs.default(BACKWARD)
    wide, held = (card.config(FORWARD._replace(norm="rms", size=size)) for size in (32768, 4096))
    assert (wide.chunk, held.chunk, held.late) == (4096, 0, True)
    assert cards._from_record(kind, Path(), cards.as_record(kind, card.rules)) == card.rules


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (b'{"format": 1, "ca', "Unterminated"),
        (b"\xff\x00\xfe\x80\x80", "decode"),
        (b"[]", "no launch rules"),
        ({"card": "another card"}, "tuned for 'another card'"),
        ({"format": 3}, "format 3"),
        ({"format": 1, "rules": {"channel_tile": 1000}}, "'channel_tile' to 1000"),
        ({"format": 1, "rules": {"colour": 1}}, "'colour'"),
        ({"rules": [{"calls": STREAMED._asdict(), "config": {"tile": 1000}}]}, "'tile' to 1000"),
        ({"rules": [{"calls": STREAMED._asdict(), "config": {"tile": 1024.0}}]}, "'tile' to 1024.0"),
        ({"rules": [{"calls": STREAMED._asdict(), "config": {"colour": 1}}]}, "'colour'"),
        ({"rules": [{"calls": "streamed"}]}, "is no launch rule"),
    ],
)
def test_a_damaged_or_foreign_file_is_ignored_with_one_warning(kind, change, cause):
    record, path = cards.as_record(kind, TUNED), cards.rules_file(kind)
    path.parent.mkdir()
    path.write_bytes(change if isinstance(change, bytes) else json.dumps(record | change).encode())
    with pytest.warns(RuntimeWarning, match=f"ignores .*{path.name}.*{cause}"):
        fn.layer_norm(x := randn(3, 5), (5,))
    with warnings.catch_warnings(action="error"):
        assert cards.card_of(x).rules == {}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_an_editor_saved_again_is_read(kind, encoding):
    cards.rules_file(kind).parent.mkdir()
    cards.rules_file(kind).write_text(json.dumps(cards.as_record(kind, TUNED)), encoding)
    assert cards.rules_for(kind) == TUNED


@pytest.mark.parametrize("seed", range(4))
def test_any_mix_of_the_choices_gives_right_results(kind, monkeypatch, seed):
    pick = random.Random(seed).choice
    rules = {Key(kernel): {name: pick(values) for name, values in own.items()} for kernel, own in CHOICES.items()}
    for kernel in "rows_forward", "rows_backward", "row_moments":  # or a GPU would take minutes to build these widths
        rules[Key(kernel)] |= {"rows": pick([1, 2]), **({"chunk": 0} if seed % 2 and kernel != "row_moments" else {})}
    monkeypatch.setattr(cards, "on_trial", rules)
    for name, shape, arrange in [
        ("layer_norm", (5, pick([40, 4100, 8200])), torch.clone),
        ("batch_norm_add_relu", (6, 16, 7, 7), pick([torch.clone, channels_last])),
    ]:
        inputs = [arrange(t) if t.dim() > 1 else t for t in CASES[name].inputs(shape, BF16)]
        assert_parity(CASES[name].fused, CASES[name].exact, *inputs)
