"""What the two Hydra commands share."""

import errno
import sys
from collections.abc import Callable
from pathlib import Path

import hydra
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from fusednorm.ops import dispatch

from .records import own_device
from .settings import UsageError


def backend_for(on_gpu: bool) -> str:
    try:
        backend, _ = dispatch.choose(own_device(on_gpu))
        return backend
    except (RuntimeError, ValueError) as error:
        raise UsageError(str(error)) from None


def run_command(name: str, job: Callable[[DictConfig, Path], bool], help_text: Callable[[], str]) -> None:
    """Run `job` once for each config of a sweep, and exit non-zero if any did not pass."""
    outcomes = []
    # Hydra's template would take a $ for one of its own fields.
    OmegaConf.register_new_resolver("fusednorm_help", lambda: help_text().replace("$", "$$"), replace=True)

    @hydra.main("pkg://fusednorm.configs", name, version_base="1.3")
    def hydra_job(config: DictConfig) -> None:
        try:
            outcomes.append(job(config, Path(HydraConfig.get().runtime.output_dir)))
        except UsageError as error:
            sys.exit(f"fusednorm-{name}: {error}")
        except OSError as error:
            if error.filename is None and error.errno != errno.ENOSPC:
                raise
            sys.exit(f"fusednorm-{name}: {error}")

    hydra_job()
    if not all(outcomes):
        sys.exit(1)
