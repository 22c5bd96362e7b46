"""The console commands. They need the `train` extra, which the library itself does not."""

import importlib
import importlib.util
import sys

import fusednorm

_EXTRA = ("hydra", "lightning", "matplotlib", "sklearn", "PIL")


def missing_modules() -> list[str]:
    return [module for module in _EXTRA if importlib.util.find_spec(module) is None]


def _run(name: str) -> None:
    if "--version" in sys.argv[1:]:  # Hydra would give its own
        print(f"fusednorm {fusednorm.__version__}")
        return
    if missing := missing_modules():
        sys.exit(
            f"fusednorm-{name} needs the 'train' extra (missing: {', '.join(missing)}). "
            'In a clone of fusednorm, run: pip install ".[train]"'
        )
    importlib.import_module(f"fusednorm.{name}.main").main()


def train() -> None:
    _run("train")


def bench() -> None:
    _run("bench")
