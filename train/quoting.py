"""Lets a path be typed as it is. Hydra's grammar has no accents, and gives meaning to brackets, commas and `=`."""

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

PATH_KEYS = {"data.path", "data.tokenizer", "model.name", "init_from", "resume", "hydra.run.dir", "hydra.sweep.dir"}


def _is_read_as_meant(override: str, is_sweep: bool) -> bool:
    try:
        (parsed,) = OverridesParser.create().parse_overrides([override])
    except HydraException:
        return False
    if parsed.is_sweep_override():
        return is_sweep
    return isinstance(parsed.value(), str | None)


def _quoted(argument: str, is_sweep: bool) -> str:
    key, has_value, value = argument.partition("=")
    if not has_value or key.lstrip("+") not in PATH_KEYS or _is_read_as_meant(argument, is_sweep):
        return argument
    paths = value.split(",") if is_sweep else [value]
    return f"{key}=" + ",".join(QuotedString(path, Quote.single).with_quotes() for path in paths)


def with_paths_quoted(arguments: list[str]) -> list[str]:
    is_sweep = not {"-m", "--multirun", "hydra.mode=MULTIRUN"}.isdisjoint(arguments)
    return [_quoted(argument, is_sweep) for argument in arguments]
