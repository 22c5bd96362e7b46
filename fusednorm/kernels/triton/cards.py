"""What a plan knows of the card that it is for: its size, and the configs that were tuned for its kind."""

import json
import logging
import os
import re
import warnings
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from fusednorm.kernels.description import Buffer
from fusednorm.kernels.triton import configs, occupancy
from fusednorm.kernels.triton.configs import CHOICES, Key

RULES_FORMAT = 2
# For a class of calls, or for all of a kernel's, the fields that differ from the default config.
Rules = dict[Key, dict[str, int]]
# Format 1 had one record for all sizes. These are its rules that still mean the same, with their kernels and fields.
_FROM_FORMAT_1 = {
    "forward_affine_late": [(Key("rows_forward"), "late")],
    "stream_tile": [(Key("rows_forward", size=2 * configs.WIDEST_HELD), "chunk")],
    "channel_tile": [(Key("streamed"), "tile"), (Key("owned"), "tile")],
    "channel_per_thread": [(Key("streamed"), "per_thread"), (Key("owned"), "per_thread")],
    "channel_block": [(Key("streamed"), "lanes")],
    "channel_fewest_steps": [(Key("streamed"), "fewest_steps")],
    "owned_longest": [(Key("owned"), "longest")],
    "owned_tile": [(Key("owned", norm), "deep_tile") for norm in ("channel nchw", "channel nhwc", "column")],
}
_ONLY_IN_FORMAT_1 = ("forward_", "backward_", "widest_", "paired_")
logger = logging.getLogger("fusednorm")
# While the benchmark tries other rules, they are in force on every card.
on_trial: Rules | None = None
consulted: set[Key] = set()  # the classes of the calls that were planned under those


def _covers(general: Key, key: Key) -> bool:
    return all(own == other for own, other in zip(general, key, strict=True) if own)


class Card(NamedTuple):
    multiprocessors: int
    rules: Rules

    def config(self, key: Key) -> Any:
        """A rule for this class of calls comes before one for more of them."""
        if on_trial is not None:
            consulted.add(key)
        config = configs.default(key)
        for general in sorted(general for general in self.rules if _covers(general, key)):
            config = config._replace(**self.rules[general])
        return config


def card_of(tensor: Tensor | Buffer) -> Card:
    gpu = occupancy.gpu(tensor.get_device())
    return Card(gpu.multiprocessors, rules_for(gpu.name) if on_trial is None else on_trial)


def rules_file(kind: str) -> Path:
    caches = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    folder = os.environ.get("FUSEDNORM_RULES_DIR") or caches / "fusednorm"
    return Path(os.path.expanduser(folder), re.sub(r"\W+", "-", kind) + ".json")


def as_record(kind: str, rules: Rules) -> dict[str, Any]:
    """It holds only what differs, so that the rest follows later releases."""
    entries = [{"calls": key._asdict(), "config": values} for key, values in sorted(rules.items())]
    return {"format": RULES_FORMAT, "card": kind, "rules": entries}


def _checked(kernel: str, name: str, value: Any, spelt: str) -> int:
    if not isinstance(value, int) or value not in CHOICES.get(kernel, {}).get(name, ()):
        raise ValueError(f"tuning never sets {spelt!r} to {value!r}")
    return value


def _from_format_1(path: Path, values: dict[str, Any]) -> Rules:
    rules: Rules = {}
    left_out = [name for name in values if name not in _FROM_FORMAT_1 and name.startswith(_ONLY_IN_FORMAT_1)]
    for old_name in [name for name in values if name not in left_out]:
        if old_name not in _FROM_FORMAT_1:
            raise ValueError(f"tuning never sets {old_name!r}")
        for key, name in _FROM_FORMAT_1[old_name]:
            rules.setdefault(key, {})[name] = _checked(key.kernel, name, values[old_name], old_name)
    if left_out:
        message = f"fusednorm leaves out {', '.join(left_out)} from {path}, since its launches now differ by size."
        warnings.warn(f"{message} Run `fusednorm-bench task=tune` again to renew it.", RuntimeWarning, stacklevel=1)
    return rules


def _from_entry(entry: Any) -> tuple[Key, dict[str, int]]:
    match entry:
        case {
            "calls": {"kernel": str(kernel), "norm": str(norm), "precision": str(precision), "fusion": str(fusion)},
            "config": dict(values),
        } if isinstance(size := entry["calls"].get("size"), int):
            checked = {name: _checked(kernel, name, value, name) for name, value in values.items()}
            return Key(kernel, norm, precision, fusion, size), checked
    raise ValueError(f"{entry!r} is no launch rule")


def _from_record(kind: str, path: Path, record: Any) -> Rules:
    match record:
        case {"format": number} if number not in (1, RULES_FORMAT):
            raise ValueError(f"it has format {number!r}, and this version reads up to format {RULES_FORMAT}")
        case {"card": card} if card != kind:
            raise ValueError(f"it was tuned for {card!r}, and this card is {kind!r}")
        case {"format": 1, "card": _, "rules": dict(values)}:
            return _from_format_1(path, values)
        case {"format": 2, "card": _, "rules": list(entries)}:
            return dict(map(_from_entry, entries))
    raise ValueError("it holds no launch rules")


@cache
def rules_for(kind: str) -> Rules:
    path = rules_file(kind)
    try:
        rules = _from_record(kind, path, json.loads(path.read_bytes()))
    except (FileNotFoundError, NotADirectoryError):
        logger.debug("%s takes the default launch rules: there is no %s", kind, path)
    except (OSError, ValueError) as error:
        advice = "Delete it, or run `fusednorm-bench task=tune` again."
        warnings.warn(f"fusednorm ignores {path}: {error}. {advice}", RuntimeWarning, stacklevel=1)
    else:
        logger.debug("%s takes the launch rules tuned in %s: %s", kind, path, rules)
        return rules
    return {}
