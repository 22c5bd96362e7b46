"""Functions that only kernels call.

With `njit`, each would be optimised and turned into machine code that nobody runs, and again for each constant that it
is given. Here it is typed once for its types, and optimised only as part of a kernel.
"""

import inspect
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from numba import types
from numba.core import compiler
from numba.core.codegen import JITCodeLibrary
from numba.core.registry import cpu_target
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin


class _ForLinking(JITCodeLibrary):
    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self.codegen._data_layout

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


def _helper(function: Callable[..., Any], is_inlined: bool) -> Any:
    flags = compiler.Flags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = flags.no_rewrites = True
    flags.error_model, flags.forceinline = "numpy", is_inlined
    named = function.__code__.co_argcount

    @cache
    def compiled(arguments: tuple[Any, ...]) -> Any:
        library = _ForLinking(cpu_target.target_context.codegen(), function.__name__)
        contexts = cpu_target.typing_context, cpu_target.target_context
        return compiler.compile_extra(*contexts, function, arguments, None, flags, {}, library)

    class Typing(AbstractTemplate):
        key = function

        def generic(self, arguments: Any, keywords: Any) -> Any:
            plain = tuple(map(types.unliteral, arguments))
            if function.__code__.co_flags & inspect.CO_VARARGS:
                plain = (*plain[:named], types.StarArgTuple(plain[named:]))
            return compiled(plain).signature.replace(pysig=inspect.signature(function))

    @lower_builtin(function, types.VarArg(types.Any))
    def call(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        result = compiled(signature.args)
        context.add_linking_libs([result.library])
        return context.call_internal(builder, result.fndesc, signature, values)

    infer_global(function, types.Function(Typing))
    return function


inlined: Callable[[Any], Any] = partial(_helper, is_inlined=True)
subroutine: Callable[[Any], Any] = partial(_helper, is_inlined=False)
