"""Every public name has an example, and it runs."""

import doctest
import inspect
import typing

import pytest
import torch

import fusednorm
from fusednorm import functional
from fusednorm.comparison import run
from fusednorm.kernels.contracts import ACTIVATIONS

PUBLIC = [
    getattr(module, name) for module in (fusednorm, functional) for name in module.__all__ if name != "functional"
]


@pytest.mark.parametrize("public", PUBLIC, ids=lambda public: public.__name__)
def test_the_example(public, monkeypatch):
    monkeypatch.setattr(run, "MOST_ROUNDS", 1)
    example = doctest.DocTestParser().get_doctest(public.__doc__, {"torch": torch, "fusednorm": fusednorm}, "", None, 0)
    outcome = doctest.DocTestRunner().run(example)
    assert outcome.attempted and not outcome.failed


def test_choices_are_literal_types():
    taking = [p for p in PUBLIC if "activation" in inspect.signature(p).parameters]
    assert len(taking) == 6
    for public in taking:
        literal, _ = typing.get_args(inspect.signature(public).parameters["activation"].annotation)
        assert typing.get_args(literal) == ACTIVATIONS[1:]
    assert "triton" in typing.get_args(inspect.signature(fusednorm.use_backend).parameters["name"].annotation)
