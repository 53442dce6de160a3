"""LLVM's intrinsics for AMD's GPUs, as calls of `runtime/amd.h`."""

import re

from tests.emulated_gpu.stubs import FORMATS, UnknownInstructionError, bytes_of, type_of

# These only steer the scheduler, or wait for accesses, which here have ended when they return.
_NO_EFFECT = re.compile(r"s\.waitcnt|s\.setprio|sched\.(group\.)?barrier|iglp\.opt")
# These instructions take subnormal numbers as zeros.
_ARITHMETIC = {"exp2.f32": "exp2", "log.f32": "log2", "sqrt.f32": "sqrt", "rsq.f32": "rsqrt"}


def intrinsic(stub, full_name, values, constants, arch, is_fenced):
    """Write the stub of an intrinsic. `constants` has each value's number, where that is fixed."""
    name = full_name.removeprefix("llvm.amdgcn.")
    if _NO_EFFECT.fullmatch(name):
        return "void"
    if name in _ARITHMETIC:
        return stub.call(_ARITHMETIC[name], True, *values)

    if name == "workitem.id.x":
        return stub.call("thread_id")
    if found := re.fullmatch(r"workgroup\.id\.([xyz])", name):
        return stub.call("program_id", "xyz".index(found[1]))
    if name == "implicitarg.ptr":
        return stub.call("implicit_arguments")
    if name == "s.barrier":  # which waits for no access to global memory, unless a fence does
        return stub.call("barrier", is_fenced)
    if name == "wave.barrier":
        return stub.call("wave_barrier")

    # Triton's buffers all have no stride and the same size, so the base alone stands for one.
    if name.startswith("make.buffer.rsrc.") and constants[1:3] == [0, 2**31 - 2]:
        return stub.call("copy", values[:1], 0, 8)
    if name.startswith("raw.ptr.buffer.load.") and constants[2] == 0:
        return stub.call("buffer_load", *values[:2], bytes_of(stub.result))
    if name.startswith("raw.ptr.buffer.store.") and constants[3] == 0:
        return stub.call("buffer_store", values[:1], *values[1:3], bytes_of(type_of(values[0])))

    if re.fullmatch(r"readlane\.[if]32", name):
        return stub.call("read_lane", values[:1], values[1])
    if re.fullmatch(r"readfirstlane\.[if]32", name):
        return stub.call("read_lane", values[:1], 0)
    if name == "ds.bpermute":
        return stub.call("bpermute", values[0], values[1:])
    if name == "ds.swizzle":
        return stub.call("swizzle", values[:1], values[1])
    if re.fullmatch(r"permlanex16\.[if]32", name):  # its other operands are for inactive lanes
        return stub.call("permlanex16", values[1:2], *values[2:4])
    if re.fullmatch(r"update\.dpp\.[if]32", name):
        return stub.call("dpp", values[:1], values[1:2], *values[2:])
    if name == "perm":
        return stub.call("permute_bytes", *values)

    fragments = [[value] for value in values[:3]]
    mfma = re.fullmatch(r"mfma\.f32\.(16|32)x\1x(\d+)(f32|f16|bf16\.1k)", name)
    if mfma and constants[3:] == [0, 0, 0]:  # so that no lane's operand is broadcast
        side, depth, kind = int(mfma[1]), int(mfma[2]), mfma[3].removesuffix(".1k")
        if side * depth == (64 if kind == "f32" else 256):  # the others hold several blocks
            flushes = arch == "gfx90a" and kind != "f32"
            return stub.call("mfma", *fragments, side, depth, FORMATS[kind], flushes)
    if wmma := re.fullmatch(r"wmma\.f32\.16x16x16\.(f16|bf16)\.v8f32\.v16\w+", name):
        return stub.call("wmma", *fragments, FORMATS[wmma[1]])
    raise UnknownInstructionError(full_name)
