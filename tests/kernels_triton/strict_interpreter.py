"""Makes the interpreter refuse what it would pass silently: wild accesses and int32 overflow."""

import contextlib
import dataclasses
import functools
import types
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

import kernels_triton  # noqa: F401  (repairs the interpreter first)

Builder, Executor = interpreter.InterpreterBuilder, interpreter.GridExecutor
_extents = []  # the bytes of each tensor of the running launch
_counts = []


def _tensors(arguments):
    for argument in arguments:
        tensor = argument if torch.is_tensor(argument) else getattr(argument, "base", None)
        if torch.is_tensor(tensor):
            yield tensor


def _require_inside(pointers, mask):
    touched = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
    for count in _counts:
        count.bytes += touched.size * pointers.get_element_ty().primitive_bitwidth // 8
    if touched.size:
        low, high = int(touched.min()), int(touched.max())
        if not any(start <= low and high < stop for start, stop in _extents):
            raise IndexError("a kernel reached outside its tensors")


class _Semantic(interpreter.TritonSemantic):
    def binary_op_sanitize_overflow_impl(self, left, right, operation):
        """Triton's own check for overflow, which takes two fifths of its time, done in NumPy."""
        kind = left.dtype
        if kind.int_bitwidth < 64:
            exactly = {"add": np.add, "sub": np.subtract, "mul": np.multiply}[operation.__name__]
            result = exactly(left.handle.data, right.handle.data, dtype=np.int64)
            if result.min() < kind.get_int_min_value() or result.max() > kind.get_int_max_value():
                raise OverflowError(f"{kind} overflow in {operation.__name__}")


def _reuse_block_types():
    """Each operation builds its result's type and shape anew, which takes a third of the time."""
    build_type, build_tensor, types_seen = tl.block_type.__init__, tl.tensor.__init__, {}

    def block_type(self, element_ty, shape):
        key = element_ty.name, *map(int, shape)
        if key not in types_seen:
            build_type(self, element_ty, shape)
            types_seen[key] = vars(self)
        self.__dict__ = types_seen[key]

    def tensor(self, handle, type):
        if (fields := vars(type).get("tensor_fields")) is None:
            build_tensor(self, None, type)
            fields = type.tensor_fields = dict(vars(self))
        vars(self).update(fields, handle=handle)

    tl.block_type.__init__, tl.tensor.__init__ = block_type, tensor


def install():
    _reuse_block_types()
    launch, load, store = Executor.__call__, Builder.create_masked_load, Builder.create_masked_store

    def checked_launch(self, *args, **kwargs):
        tensors = _tensors([*args, *kwargs.values()])
        _extents[:] = [(tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes) for tensor in tensors]
        if self.fn.__name__ == "_update_many":  # it reaches its tensors through their addresses
            size = args[14].primitive_bitwidth // 8
            for row, gradient in zip(args[0].tolist(), args[1].tolist(), strict=True):
                for address, itemsize in zip(
                    [*row[:4], gradient], (size, 4, 4, 4, size), strict=True
                ):
                    _extents.append((address, address + row[4] * itemsize))
        return launch(self, *args, **kwargs)

    def checked_load(self, pointers, mask, *args, **kwargs):
        _require_inside(pointers, mask)
        loaded = load(self, pointers, mask, *args, **kwargs)
        # On a GPU, masked lanes with no `other` hold anything. The interpreter would give zeros.
        if (args[0] if args else kwargs.get("other")) is None and loaded.data.dtype.kind == "f":
            loaded.data[~np.broadcast_to(mask.data, loaded.data.shape).astype(bool)] = np.nan
        return loaded

    def checked_store(self, pointers, values, mask, *args, **kwargs):
        _require_inside(pointers, mask)
        return store(self, pointers, values, mask, *args, **kwargs)

    Executor.__call__ = checked_launch
    Builder.create_masked_load, Builder.create_masked_store = checked_load, checked_store
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, debug=True)  # obeys device_assert
    interpreter.TritonSemantic = _Semantic
    numpy_type = functools.cache(interpreter._get_np_dtype)  # it builds a table at every call
    interpreter._get_np_dtype = lambda kind: (
        np.dtype(np.uint64) if kind.scalar.is_ptr() else numpy_type(kind.scalar)
    )


@contextlib.contextmanager
def counting_traffic():
    """Yields a count of the `bytes` that kernels load and store. It knows of no cache."""
    _counts.append(types.SimpleNamespace(bytes=0))
    try:
        yield _counts[-1]
    finally:
        _counts.pop()


@contextlib.contextmanager
def only_last_programs(count):
    """Run just the last programs along each axis of each grid: those with the largest offsets."""
    launch, set_size, set_index = Executor.__call__, Builder.set_grid_dim, Builder.set_grid_idx
    grid = []

    def short_launch(self, *args, **kwargs):
        grid[:] = [*self.grid, 1, 1][:3]
        self.grid = tuple(min(size, count) for size in grid)
        return launch(self, *args, **kwargs)

    def from_the_end(self, *index):
        set_index(self, *(size - 1 - i for size, i in zip(grid, index, strict=True)))

    with (
        mock.patch.object(Executor, "__call__", short_launch),
        mock.patch.object(Builder, "set_grid_dim", lambda self, *_: set_size(self, *grid)),
        mock.patch.object(Builder, "set_grid_idx", from_the_end),
    ):
        yield
