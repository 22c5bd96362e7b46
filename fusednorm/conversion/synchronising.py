"""Makes a model's BatchNorms share their statistics between ranks."""

import warnings
from typing import Any

from torch import nn
from torch.nn.modules import batchnorm

from fusednorm import adapters, compat
from fusednorm.conversion.probe import probe
from fusednorm.modules import FusedBatchNorm, SyncBatchNorm, change_class


def _only_adds_children(norm: nn.Module) -> bool:
    is_its_own = "forward" in vars(norm) or adapters.has_adapter(compat.original_class(type(norm)))
    return not is_its_own and probe(norm).ends_with_batch_norm


def synchronise(module: nn.Module, process_group: Any) -> nn.Module:
    replacements: dict[nn.Module, nn.Module] = {}
    plain = (compat.BatchNormBase.forward, batchnorm.SyncBatchNorm.forward, FusedBatchNorm.forward)
    for name, norm in module.named_modules():
        if not isinstance(norm, compat.BatchNormBase):
            continue
        if type(norm).forward in plain:
            replacements[norm] = batchnorm.SyncBatchNorm.convert_sync_batchnorm(norm, process_group)
            change_class(replacements[norm], SyncBatchNorm)
            if compat.RECOMPUTES in vars(norm):
                vars(replacements[norm])[compat.RECOMPUTES] = vars(norm)[compat.RECOMPUTES]
        elif _only_adds_children(norm):
            change_class(norm, adapters.adapted_class(compat.original_class(type(norm))))
            attribute = "process_group" if isinstance(norm, batchnorm.SyncBatchNorm) else "_synchronised_over"
            setattr(norm, attribute, process_group)
        else:
            message = f"{name or 'the module'} ({type(norm).__name__}) has its own forward and is not synchronised"
            warnings.warn(message, stacklevel=3)
    for path, norm in list(module.named_modules(remove_duplicate=False)):
        if path and norm in replacements:
            module.set_submodule(path, replacements[norm])
    return replacements.get(module, module)


SyncBatchNorm._synchronise = staticmethod(synchronise)
