"""A stand-in for a GPU's driver, whose launches are executed on CPU tensors.

Inside `with emulating("gfx942")`, any function of `kernels_triton` runs as compiled for an MI300X.
Importing this module ends Triton's compiler at LLVM IR, for the rest of the process.
"""

import contextlib
import ctypes
import functools
import re
import struct
from typing import Any, NamedTuple

import torch
from triton.backends.amd.compiler import HIPBackend
from triton.backends.nvidia.compiler import CUDABackend

from kernels_triton._tuning import stand_in
from tests.emulated_gpu.program import Program

_SCRATCH_PARAMETERS = 2  # Triton adds two pointers to each kernel, which ours do not use
_SWIZZLE_BYTES = (0, 32, 64, 128)


def _stop_at_llvm_ir(backend):
    """Make the IR the kernel's binary, under another key in Triton's cache than the real one."""
    add_stages, version = backend.add_stages, backend.hash

    def ir_as_binary(ir, metadata):
        metadata["name"] = re.search(r"_kernel void @(\w+)", ir)[1]
        return ir.encode()

    def add_first_stages(self, stages, *arguments):
        add_stages(self, stages, *arguments)
        while next(reversed(stages)) != "llir":
            stages.popitem()
        stages[self.binary_ext] = ir_as_binary

    backend.add_stages, backend.hash = add_first_stages, lambda self: f"{version(self)}, emulated"


_stop_at_llvm_ir(HIPBackend)
_stop_at_llvm_ir(CUDABackend)


def _span(tensor):
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()


def _word(number, kind="i64"):
    return struct.pack({"fp32": "f4x", "fp64": "d", "u64": "Q"}.get(kind, "q"), number)


def _tensor_map(descriptor, layout):
    """What runtime/hopper.h calls a TensorMap. `layout` is the compiler's choice for it."""
    size, swizzle, box = (
        layout["elem_size"],
        _SWIZZLE_BYTES[layout["swizzle"]],
        layout["block_size"],
    )
    # The driver's cuTensorMapEncodeTiled refuses any other box.
    assert max(box) <= 256 and box[-1] * size % 16 == 0 and box[-1] * size <= (swizzle or 1024)
    fields = descriptor.base.data_ptr(), size, swizzle, *descriptor.shape, *descriptor.strides, *box
    return ctypes.create_string_buffer(struct.pack("12q", *fields))


@functools.cache
def _program(name, ir, arch):
    return Program(name, ir.decode(), arch)


class Launch(NamedTuple):
    program: Program
    grid: tuple[int, int, int]
    metadata: Any  # the compiler's
    kinds: list[str]  # of the arguments, as in "*bf16"


class Gpu(stand_in.Driver):
    def __init__(self, target):
        super().__init__(target)
        self.reached_by_address = []  # tensors that a kernel may touch, though it is not given them

    def get_active_torch_device(self):
        return torch.device("cpu")

    def load_binary(self, name, ir, *_):
        """Give Triton None as the kernel's module, so that it has nothing to unload at its exit.

        It then calls this again for each launch, which lets a test swap the program.
        """
        _, _, *limits = super().load_binary()
        return None, _program(name, ir, self.target.arch), *limits

    def launcher_cls(self, source, metadata):
        def launch(x, y, z, stream, program, *rest):
            kinds = list(source.signature.values())
            self.execute(Launch(program, (x, y, z), metadata, kinds), *rest[-len(kinds) :])

        return launch

    def execute(self, launch, *arguments):
        words, tensors, tensor_maps = [], list(self.reached_by_address), []
        for kind, argument in zip(launch.kinds, arguments, strict=True):
            if kind.startswith("tensordesc"):
                layout = launch.metadata.tensordesc_meta[len(tensor_maps)]
                tensor_maps.append(_tensor_map(argument, layout))
                address = ctypes.addressof(tensor_maps[-1])
                words += map(_word, [address, *argument.shape, *argument.strides])
                tensors.append(argument.base)
            elif kind.startswith("*"):
                words.append(_word(argument.data_ptr()))
                tensors.append(argument)
            elif kind != "constexpr":
                words.append(_word(argument, kind))
        words += [_word(0)] * _SCRATCH_PARAMETERS
        launch.program.run(launch.grid, launch.metadata, words, list(map(_span, tensors)))


@functools.cache  # a compiled kernel keeps the launcher of its first driver
def _gpu_for(target):
    return Gpu(stand_in.TARGETS[target])


@contextlib.contextmanager
def emulating(target):
    """In the block, kernels are compiled for `target` and executed here. Yields the `Gpu`."""
    with stand_in.driving(gpu := _gpu_for(target)):
        yield gpu
