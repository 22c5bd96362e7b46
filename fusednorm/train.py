"""In a clone, this leads to the folder `train`. An installed fusednorm has that folder here, which then wins."""

from pathlib import Path

__path__ = [str(Path(__file__).parents[1] / "train")]
