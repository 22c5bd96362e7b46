"""What the two Hydra commands share."""

import errno
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from fusednorm.ops import dispatch
from fusednorm.tables import Page

from .quoting import with_paths_quoted
from .records import own_device
from .settings import UsageError


def backend_for(on_gpu: bool) -> str:
    try:
        backend, _ = dispatch.choose(own_device(on_gpu))
        return backend
    except (RuntimeError, ValueError) as error:
        raise UsageError(str(error)) from None


class _Job(NamedTuple):
    overrides: list[str]
    folder: Path
    refusal: str | None = None


def _show_sweep(jobs: list[_Job], in_brief: Callable[[dict[str, Any]], dict[str, str]]) -> None:
    rows = []
    for job in jobs:
        swept = [text for text in job.overrides if any(text not in other.overrides for other in jobs)]
        rows.append(row := {"job": job.folder.name} | dict(text.lstrip("+").partition("=")[::2] for text in swept))
        results = job.folder / "results.json"
        row |= {"verdict": job.refusal} if job.refusal else in_brief(json.loads(results.read_text()))
    headings = sorted(dict.fromkeys(key for row in rows for key in row), key="verdict".__eq__)
    print()
    page = Page(Path(os.path.commonpath([job.folder.parent for job in jobs])), f"A sweep of {len(jobs)} jobs")
    page.table(*(key.ljust(max(len(row.get(key, "")) for row in rows)) for key in headings))
    for row in rows:
        page.row(*(row.get(key, "-") for key in headings))


def run_command(
    name: str,
    job: Callable[[DictConfig, Path], bool],
    help_text: Callable[[], str],
    in_brief: Callable[[dict[str, Any]], dict[str, str]] | None = None,
) -> None:
    """Run `job` once for each config of a sweep, and exit non-zero if any did not pass."""
    outcomes, swept = [], list[_Job]()
    # Hydra's template would take a $ for one of its own fields.
    OmegaConf.register_new_resolver("fusednorm_help", lambda: help_text().replace("$", "$$"), replace=True)

    @hydra.main("pkg://fusednorm.configs", name, version_base="1.3")
    def hydra_job(config: DictConfig) -> None:
        own, passed, refusal = HydraConfig.get(), False, "it ended in an error"
        try:
            passed, refusal = job(config, Path(own.runtime.output_dir)), ""
        except (UsageError, OSError) as error:
            if isinstance(error, OSError) and error.filename is None and error.errno != errno.ENOSPC:
                raise
            if own.mode != RunMode.MULTIRUN:
                sys.exit(f"fusednorm-{name}: {error}")
            refusal = f"refused: {error}"
            print(f"fusednorm-{name}: {error}", file=sys.stderr)
        finally:
            outcomes.append(passed)
            if own.mode == RunMode.MULTIRUN:
                swept.append(_Job(list(own.overrides.task), Path(own.runtime.output_dir), refusal))

    sys.argv[1:] = with_paths_quoted(sys.argv[1:])
    try:
        hydra_job()
    finally:
        if swept and in_brief:
            _show_sweep(swept, in_brief)
    if not all(outcomes):
        sys.exit(1)
