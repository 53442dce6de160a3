"""The tiles of processors that this machine need not have: compiled for them, and emulated."""

import ctypes
import re
import shutil
import subprocess

import llvmlite.binding as llvm
import numpy as np
import pytest
from llvmlite import ir

from kernels_cpu import _tiles
from kernels_cpu._tiles import amx, bf16, plain, processor
from tests.compare import assert_close

_X86, _ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
_STRIDE = 80  # in words; the rows of `a` are longer than the part that is read


def _module_of(tile):
    """It has one function, `run`, which prepares the tile and then calls it."""
    module = ir.Module()
    inner = tile.function_in(module)
    run = ir.Function(module, inner.ftype, "run")
    builder = ir.IRBuilder(run.append_basic_block())
    tile.emit_preparation(builder)
    builder.call(inner, run.args)
    builder.ret_void()
    return str(module)


def _assembly(tile, triple, cpu):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = llvm.Target.from_triple(triple).create_target_machine(cpu=cpu, codemodel="small")
    module = llvm.parse_assembly(_module_of(tile))
    module.triple, module.data_layout = triple, str(target.target_data)
    passes = llvm.create_pass_builder(target, llvm.create_pipeline_tuning_options(speed_level=2))
    passes.getModulePassManager().run(module, passes)
    return target.emit_assembly(module)


def _operands(dtype, steps):
    """Sums, `a` and a panel as a tile reads them, and the product of the last two."""
    rng, per_word = np.random.default_rng(0), 4 // np.dtype(dtype).itemsize
    a = rng.normal(size=(32, _STRIDE * per_word)).astype(dtype)
    b = rng.normal(size=(steps * per_word, 32)).astype(dtype)
    panel = b.reshape(steps, per_word, 32).transpose(0, 2, 1).copy()
    product = a[:, : len(b)].astype(np.float64) @ b.astype(np.float64)
    return rng.standard_normal((32, 32), np.float32), a, panel, product


@pytest.mark.parametrize(
    ("tile", "triple", "cpu", "instruction"),
    [
        (amx.TILE, _X86, "sapphirerapids", "tdpbf16ps"),
        (bf16.AVX512, _X86, "znver4", "vdpbf16ps"),
        (plain.float32(16), _X86, "skylake-avx512", "vfmadd"),
        (plain.float32(8), _X86, "haswell", "vfmadd"),
        (bf16.ARM, _ARM, "neoverse-v1", "bfdot"),
        *((bf16.ARM, _ARM, cpu, "bfdot") for cpu in ("neoverse-n2", "neoverse-n3", "grace")),
        (plain.float32(4), _ARM, "cortex-a76", "fmla"),
    ],
)
def test_each_tile_compiles_to_its_instruction(tile, triple, cpu, instruction):
    assert instruction in _assembly(tile, triple, cpu)


@pytest.mark.parametrize(
    ("tile", "cpu"),
    [
        (bf16.AVX512, "znver4"),
        (plain.float32(16), "icelake-server"),
        (plain.float32(8), "znver3"),
    ],
)
def test_a_tiles_inner_loops_neither_spill_nor_compute_the_rows_addresses(tile, cpu):
    label_and_jump_back = r"(\.LBB\w+):\n((?:\t.*\n)*?)\tj\w+\t\1\n"
    loops = [body for _, body in re.findall(label_and_jump_back, _assembly(tile, _X86, cpu))]
    assert loops
    for body in loops:
        scalar = [line for line in body.splitlines() if not line.startswith("\tv")]
        assert len(scalar) <= 3  # the step, the place in the panel, and a comparison
        assert "%rsp" not in body


# A whole program for Linux on Arm. It calls the tile on the file `operands`, and prints the sums.
_ARM_PROGRAM = """
    .text
    .global _start
_start:
    ldr x0, =operands
    ldr x1, =operands + 4096
    mov x2, {stride}
    ldr x3, =operands + 4096 + 32 * {stride}
    mov x4, {steps}
    mov x5, {adds}
    bl run
    mov x0, 1
    ldr x1, =operands
    mov x2, 4096
    mov x8, 64 // write
    svc 0
    mov x0, 0
    mov x8, 93 // exit
    svc 0
    .data
operands:
    .incbin "operands"
"""


@pytest.mark.skipif(
    not (shutil.which("qemu-aarch64") and shutil.which("aarch64-linux-gnu-as")),
    reason="needs Debian's qemu-user and binutils-aarch64-linux-gnu",
)
@pytest.mark.parametrize("adds", [0, 1])
@pytest.mark.parametrize(
    ("tile", "dtype"),
    [(bf16.ARM, "bfloat16"), (plain.widened(4), "bfloat16"), (plain.float32(4), "float32")],
)
def test_arms_tiles_under_qemu(tile, dtype, adds, tmp_path):
    steps = 67  # so that some are left over after the unrolled loop
    sums, a, panel, product = _operands(dtype, steps)
    (tmp_path / "operands").write_bytes(sums.tobytes() + a.tobytes() + panel.tobytes())
    (tmp_path / "main.s").write_text(
        _ARM_PROGRAM.format(stride=4 * _STRIDE, steps=steps, adds=adds)
    )
    (tmp_path / "tile.s").write_text(_assembly(tile, _ARM, "neoverse-v1"))
    for command in (
        "aarch64-linux-gnu-as -march=armv8.6-a+sve main.s tile.s -o program.o",
        "aarch64-linux-gnu-ld program.o -o program",
        "qemu-aarch64 -cpu max program",
    ):
        printed = subprocess.check_output(command.split(), cwd=tmp_path)
    result = np.frombuffer(printed, np.float32).reshape(32, 32)
    assert_close(result, product + adds * sums, "float32")


class _Amx:
    """AMX's instructions as Intel's manual defines them, since qemu has none."""

    def ldtilecfg(self, address):
        settings = np.frombuffer(ctypes.string_at(address, 64), np.uint8)
        assert settings[0] == 1 and not settings[1:16].any()
        shapes = zip(settings[48:56], settings[16:32].view("<u2"), strict=True)
        self.registers = [np.full(shape, 255, np.uint8) for shape in shapes]

    def tilezero(self, register):
        self.registers[register][:] = 0

    def tileloadd64(self, register, address, stride):
        for i, row in enumerate(self.registers[register]):
            ctypes.memmove(row.ctypes.data, address + i * stride, len(row))

    def tilestored64(self, register, address, stride):
        for i, row in enumerate(self.registers[register]):
            ctypes.memmove(address + i * stride, row.ctypes.data, len(row))

    def tdpbf16ps(self, sums, *factors):
        a, b = (self.registers[i].view("bfloat16").astype("f4").reshape(16, 16, 2) for i in factors)
        self.registers[sums].view(np.float32)[:] += np.einsum("mkp,knp->mn", a, b)


@pytest.mark.parametrize("adds", [False, True])
def test_amx_with_its_instructions_emulated(adds):
    byte, word, unit = ctypes.c_uint8, ctypes.c_int64, _Amx()
    signatures = dict(ldtilecfg=[word], tilezero=[byte], tdpbf16ps=[byte] * 3)
    signatures |= dict.fromkeys(["tileloadd64", "tilestored64"], (byte, word, word))
    callbacks = {n: ctypes.CFUNCTYPE(None, *s)(getattr(unit, n)) for n, s in signatures.items()}
    for name, callback in callbacks.items():
        llvm.add_symbol(f"emulated_{name}", ctypes.cast(callback, ctypes.c_void_p).value)
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    module = llvm.parse_assembly(_module_of(amx.TILE).replace("llvm.x86.", "emulated_"))
    target = llvm.Target.from_default_triple().create_target_machine()
    with llvm.create_mcjit_compiler(module, target) as engine:
        engine.finalize_object()
        run = ctypes.CFUNCTYPE(None, *[word] * 6)(engine.get_function_address("run"))
        sums, a, panel, product = _operands("bfloat16", steps=64)
        expected = product + adds * sums
        run(sums.ctypes.data, a.ctypes.data, 4 * _STRIDE, panel.ctypes.data, len(panel), adds)
    assert_close(sums, expected, "float32")


@pytest.mark.parametrize(
    ("name", "features", "tile", "is_faster"),
    [
        ("znver4", "avx512f avx512bf16", "AVX512-BF16", True),
        ("znver3", "avx", "widened bf16", False),
        ("sapphirerapids", "avx512f avx512bf16 amx-bf16", "AMX", True),
        ("cooperlake", "avx512f avx512bf16", "AVX512-BF16", False),
        ("neoverse-v1", "neon", "Arm bf16", True),
        ("neoverse-n1", "neon", "widened bf16", False),
        ("apple-m4", "bf16", "Arm bf16", False),
    ],
)
def test_the_table_of_processors(name, features, tile, is_faster, monkeypatch):
    monkeypatch.setattr(processor, "name", lambda: name)
    monkeypatch.setattr(processor, "features", features.split)
    monkeypatch.setattr(amx, "is_permitted", lambda: True)
    monkeypatch.setattr(_tiles, "for_bfloat16", _tiles.for_bfloat16.__wrapped__)
    assert (_tiles.for_bfloat16().name, _tiles.is_bfloat16_faster()) == (tile, is_faster)
