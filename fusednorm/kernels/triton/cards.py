"""What a plan knows of the card that it is for: its size, and the rules that were tuned for its kind."""

import json
import logging
import os
import re
import warnings
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from fusednorm.kernels.triton import occupancy
from fusednorm.kernels.triton.rules import CHOICES, Rules

RULES_FORMAT = 1
logger = logging.getLogger("fusednorm")
# While the benchmark tries other rules, they are in force on every card.
on_trial: Rules | None = None


class Card(NamedTuple):
    multiprocessors: int
    rules: Rules


def card_of(tensor: Tensor) -> Card:
    gpu = occupancy.gpu(tensor.get_device())
    return Card(gpu.multiprocessors, on_trial or rules_for(gpu.name))


def rules_file(kind: str) -> Path:
    caches = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    folder = os.environ.get("FUSEDNORM_RULES_DIR") or caches / "fusednorm"
    return Path(os.path.expanduser(folder), re.sub(r"\W+", "-", kind) + ".json")


def as_record(kind: str, rules: Rules) -> dict[str, Any]:
    """It holds only what differs, so that the other rules follow later releases."""
    changed = {name: value for name, value in vars(rules).items() if value != getattr(Rules, name)}
    return {"format": RULES_FORMAT, "card": kind, "rules": changed}


def _from_record(kind: str, record: Any) -> Rules:
    match record:
        case {"format": number} if number != RULES_FORMAT:
            raise ValueError(f"it has format {number!r}, and this version reads format {RULES_FORMAT}")
        case {"format": _, "card": card, "rules": dict(values)}:
            if card != kind:
                raise ValueError(f"it was tuned for {card!r}, and this card is {kind!r}")
            for name, value in values.items():
                if type(value) is not int or value not in CHOICES.get(name, ()):
                    raise ValueError(f"tuning never sets {name!r} to {value!r}")
            return Rules(**values)
    raise ValueError("it holds no launch rules")


@cache
def rules_for(kind: str) -> Rules:
    path = rules_file(kind)
    try:
        rules = _from_record(kind, json.loads(path.read_bytes()))
    except (FileNotFoundError, NotADirectoryError):
        logger.debug("%s takes the default launch rules: there is no %s", kind, path)
    except (OSError, ValueError) as error:
        advice = "Delete it, or run `fusednorm-bench task=tune` again."
        warnings.warn(f"fusednorm ignores {path}: {error}. {advice}", RuntimeWarning, stacklevel=1)
    else:
        logger.debug("%s takes the launch rules tuned in %s: %s", kind, path, as_record(kind, rules)["rules"])
        return rules
    return Rules()
