"""The callback. tests/ranks.py has sync_batchnorm=True."""

import pytest
import torch
from torch import nn

import fusednorm
import helpers
from helpers import assert_near, on_kernels, primitive_calls

pytest.importorskip("lightning")
from lightning.pytorch.tuner import Tuner

from fusednorm.lightning import ConvertNorms
from lit import Late, batches, trainer

pytestmark = pytest.mark.filterwarnings("error:.*fusednorm")


@pytest.mark.parametrize("stage", ["fit", "validate", "test", "predict"])
def test_each_stage_runs_the_kernels_on_layers_that_were_built_late(cpu, stage):
    module, same = Late(), trainer(ConvertNorms())
    with on_kernels("rows_forward", "channels_forward"):
        getattr(same, stage)(module, batches())
    for later in module, Late():
        with on_kernels():
            same.validate(later, batches())


def test_a_resumed_fit_ends_as_an_unbroken_one_with_torch(cpu, tmp_path):
    plain, first, resumed = Late(), trainer(), Late()
    trainer(max_epochs=2).fit(plain, batches())
    first.fit(Late(), batches())
    first.save_checkpoint(tmp_path / "last.ckpt")
    with on_kernels("rows_backward", "channels_backward"):
        trainer(ConvertNorms(), max_epochs=2).fit(resumed, batches(), ckpt_path=tmp_path / "last.ckpt")
    assert list(resumed.state_dict()) == list(plain.state_dict())
    for got, want in zip(resumed.state_dict().values(), plain.state_dict().values(), strict=True):
        assert_near(got.to(torch.float32), want, 1e-4)


@pytest.mark.parametrize("exclude", ["net.1", nn.BatchNorm1d, iter(["*.1"])])
def test_exclude(cpu, exclude):
    with primitive_calls() as calls:
        trainer(ConvertNorms(exclude=exclude)).fit(Late(), batches())
    assert set(calls) == {"rows_forward", "rows_backward"}


def test_recompute(cpu):
    plain, module = Late(), Late()
    trainer(ConvertNorms()).fit(plain, batches())
    with primitive_calls() as calls:
        trainer(ConvertNorms(recompute=True)).fit(module, batches())
    assert calls.count("channels_rebuild") == len(batches())
    torch.testing.assert_close(module.state_dict(), plain.state_dict(), rtol=0, atol=0)


class Tuned(Late):
    batch_size, lr = 2, 0.1

    def train_dataloader(self):
        return torch.utils.data.DataLoader(helpers.randn(64, 5), self.batch_size)

    val_dataloader = train_dataloader


@pytest.mark.parametrize(
    "search",
    [
        lambda tuner, module: tuner.scale_batch_size(module, max_trials=2),
        lambda tuner, module: tuner.scale_batch_size(module, max_trials=2, method="validate"),
        lambda tuner, module: tuner.lr_find(module, num_training=5),
    ],
)
def test_the_finders_try_the_converted_model(cpu, search, tmp_path):
    module, kinds = Tuned().built(), set()
    module.net[1].register_forward_pre_hook(lambda norm, _: kinds.add(id(type(norm))))
    search(Tuner(trainer(ConvertNorms(recompute=True), default_root_dir=tmp_path)), module)
    assert kinds == {id(fusednorm.BatchNorm1d)}
