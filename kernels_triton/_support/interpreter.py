"""Repairs to Triton's CPU interpreter, without which `TRITON_INTERPRET=1` gives wrong results.

The interpreter holds bf16 values as raw uint16. It multiplies those bit patterns in `tl.dot` and
truncates when it narrows to bf16. In Triton 3.6 it also fails on a loop bound known only at run
time. Elementwise bf16 arithmetic stays wrong, so kernels widen to fp32 right after each load.
"""

from typing import Any

import ml_dtypes
import numpy as np
import triton
import triton.language as tl


def repair() -> None:
    """Patch the interpreter, for the rest of this process."""
    from triton.runtime import interpreter

    builder = interpreter.InterpreterBuilder
    plain_cast, plain_dot = builder.cast_impl, builder.create_dot
    plain_patch = interpreter._patch_lang_tensor

    def widened(handle: Any) -> Any:
        if handle.dtype.scalar != tl.bfloat16:
            return handle
        values = handle.data.view(ml_dtypes.bfloat16).astype(np.float32)
        return interpreter.TensorHandle(values, tl.float32)

    def cast(self: Any, source: Any, to: Any) -> Any:
        if to.scalar != tl.bfloat16:
            return plain_cast(self, widened(source), to)
        rounded = widened(source).data.astype(ml_dtypes.bfloat16)
        return interpreter.TensorHandle(rounded.view(np.uint16), tl.bfloat16)

    def dot(self: Any, left: Any, right: Any, *rest: Any) -> Any:
        return plain_dot(self, widened(left), widened(right), *rest)

    def patch_tensor(tensor_class: Any, scope: Any) -> None:
        plain_patch(tensor_class, scope)
        scope.set_attr(tensor_class, "__index__", lambda self: int(self.handle.data.item()))

    builder.cast_impl, builder.create_dot = cast, dot
    builder.binary_op = np.errstate(over="ignore")(builder.binary_op)  # as quiet as a GPU
    interpreter._patch_lang_tensor = patch_tensor
    if triton.__version__.startswith("3.6."):
        _patch_once_in_each_launch(interpreter)


def _patch_once_in_each_launch(interpreter: Any) -> None:
    """Triton 3.6 patches its whole language anew at each call of a helper, which takes most of the
    interpreter's time. Only the launch undoes that, so once for each module is enough.
    """
    plain_patch, plain_launch = interpreter._patch_lang, interpreter.GridExecutor.__call__
    modules: set[str] = set()

    def patch(function: Any) -> Any:
        if function.__module__ in modules:
            return None
        modules.add(function.__module__)
        return plain_patch(function)

    def launch(self: Any, *args: Any, **kwargs: Any) -> Any:
        modules.clear()
        return plain_launch(self, *args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch, launch
