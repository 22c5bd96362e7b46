"""Makes a model's BatchNorms share their statistics between ranks."""

from typing import Any

from torch import nn
from torch.nn.modules import batchnorm

from fusednorm import adapters, compat
from fusednorm.conversion.probe import probe
from fusednorm.modules import FusedBatchNorm, SyncBatchNorm, change_class


def _only_adds_children(norm: nn.Module) -> bool:
    is_its_own = "forward" in vars(norm) or adapters.has_adapter(compat.original_class(type(norm)))
    return not is_its_own and probe(norm).ends_with_batch_norm


def _is_plain(norm: nn.Module) -> bool:
    return type(norm).forward in (compat.BatchNormBase.forward, batchnorm.SyncBatchNorm.forward, FusedBatchNorm.forward)


def _refuse_what_would_stay_local(norms: dict[str, nn.Module]) -> None:
    for name, norm in norms.items():
        if not (_is_plain(norm) or _only_adds_children(norm) or isinstance(norm, batchnorm.SyncBatchNorm)):
            raise ValueError(
                f"convert_sync_batchnorm: {name or 'the module'} ({type(norm).__name__}) has its own forward, which "
                "fusednorm cannot synchronise. Derive its class from SyncBatchNorm, or convert the other parts alone."
            )


def synchronise(module: nn.Module, process_group: Any) -> nn.Module:
    norms: dict[str, nn.Module] = {name: m for name, m in module.named_modules() if isinstance(m, compat.BatchNormBase)}
    _refuse_what_would_stay_local(norms)
    replacements: dict[nn.Module, nn.Module] = {}
    for norm in norms.values():
        if _is_plain(norm):
            replacements[norm] = batchnorm.SyncBatchNorm.convert_sync_batchnorm(norm, process_group)
            change_class(replacements[norm], SyncBatchNorm)
            if compat.RECOMPUTES in vars(norm):
                vars(replacements[norm])[compat.RECOMPUTES] = vars(norm)[compat.RECOMPUTES]
            continue
        if _only_adds_children(norm):
            change_class(norm, adapters.adapted_class(compat.original_class(type(norm))))
        attribute = "process_group" if isinstance(norm, batchnorm.SyncBatchNorm) else "_synchronised_over"
        setattr(norm, attribute, process_group)
    for path, norm in list(module.named_modules(remove_duplicate=False)):
        if path and norm in replacements:
            module.set_submodule(path, replacements[norm])
    return replacements.get(module, module)
