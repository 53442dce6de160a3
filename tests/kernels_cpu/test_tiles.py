"""The tiles of processors that this machine need not have: compiled for them, and emulated."""

import ctypes
import functools
import re
import shutil
import subprocess

import llvmlite.binding as llvm
import numpy as np
import pytest
from llvmlite import ir

from kernels_cpu import _tiles
from kernels_cpu._tiles import amx, bf16, integers, plain, processor
from kernels_ref._rounding import LARGEST_CODE, STRETCH
from tests.compare import assert_close

_X86, _ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
_STRIDE = 272  # in words; the rows of `a` are longer than the part that is read

# One for each start of a name in the tables: first those with `sdot` alone, then those with i8mm.
_ARM_NAMES = ["neoverse-n1", "apple-m1", "cortex-x1", "cortex-a76", "cortex-a78"]
_ARM_NAMES += ["cortex-a710", "neoverse-v1", "neoverse-n2", "neoverse-n3", "grace"]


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


def _integer_operands(dtype, tile):
    """The same for a whole stretch. The first rows and columns have the largest codes of all."""
    rng, largest, per_word = np.random.default_rng(0), LARGEST_CODE[dtype], 32 // int(dtype[3:])
    a = rng.integers(-largest, largest + 1, (32, _STRIDE * per_word))
    b = rng.integers(-largest, largest + 1, (STRETCH, 32))
    a[0], a[1], b[:, 0], b[:, 1] = largest, -largest, largest, -largest
    a += tile.a_offset
    panel = b.reshape(-1, per_word, 32).transpose(0, 2, 1).astype(dtype, order="C")
    return np.full((32, 32), 7, np.int32), a.astype(dtype), panel, a[:, :STRETCH] @ b


@pytest.mark.parametrize(
    ("tile", "triple", "cpu", "instruction"),
    [
        (amx.INT8, _X86, "sapphirerapids", "tdpbssd"),
        *((integers.vnni(8, 16), _X86, cpu, "vpdpbusd\t%zmm") for cpu in ("znver4", "cascadelake")),
        (integers.vnni(8, 8), _X86, "alderlake", "{vex}\tvpdpbusd\t%ymm"),
        (integers.vnni(16, 16), _X86, "icelake-client", "vpdpwssd\t%zmm"),
        (integers.vnni(16, 8), _X86, "alderlake", "{vex}\tvpdpwssd\t%ymm"),
        (integers.avx2(16, 8), _X86, "skylake", "vpmaddwd\t%ymm"),
        (integers.avx2(16, 16), _X86, "skylake-avx512", "vpmaddwd\t%zmm"),
        (integers.avx2(8, 16), _X86, "skylake-avx512", "vpmaddwd\t%zmm"),
        *((integers.SDOT, _ARM, cpu, "sdot") for cpu in _ARM_NAMES[:6]),
        *((integers.I8MM, _ARM, cpu, "smmla") for cpu in _ARM_NAMES[6:]),
        (amx.BFLOAT16, _X86, "sapphirerapids", "tdpbf16ps"),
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
        (integers.avx2(16, 8), "znver3"),
        (integers.vnni(8, 8), "alderlake"),
        (integers.vnni(16, 8), "alderlake"),
        (integers.vnni(8, 16), "znver4"),
        (integers.vnni(16, 16), "tigerlake"),
    ],
)
def test_a_tiles_inner_loops_neither_spill_nor_compute_the_rows_addresses(tile, cpu):
    label_and_jump_back = r"(\.LBB\w+):\n((?:\t.*\n)*?)\tj\w+\t\1\n"
    loops = [body for _, body in re.findall(label_and_jump_back, _assembly(tile, _X86, cpu))]
    assert loops
    for body in loops:
        scalar = [line for line in body.splitlines() if not line.startswith(("\tv", "\t{vex}"))]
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


def _on_arm(tile, sums, a, panel, adds, folder):
    if not (shutil.which("qemu-aarch64") and shutil.which("aarch64-linux-gnu-as")):
        pytest.skip("needs Debian's qemu-user and binutils-aarch64-linux-gnu")
    (folder / "operands").write_bytes(sums.tobytes() + a.tobytes() + panel.tobytes())
    program = _ARM_PROGRAM.format(stride=4 * _STRIDE, steps=len(panel), adds=adds)
    (folder / "main.s").write_text(program)
    (folder / "tile.s").write_text(_assembly(tile, _ARM, "neoverse-v1"))
    for command in (
        "aarch64-linux-gnu-as -march=armv8.6-a+sve main.s tile.s -o program.o",
        "aarch64-linux-gnu-ld program.o -o program",
        "qemu-aarch64 -cpu max program",
    ):
        printed = subprocess.check_output(command.split(), cwd=folder)
    return np.frombuffer(printed, sums.dtype).reshape(32, 32)


@pytest.mark.parametrize("adds", [0, 1])
@pytest.mark.parametrize(
    ("tile", "dtype"),
    [(bf16.ARM, "bfloat16"), (plain.widened(4), "bfloat16"), (plain.float32(4), "float32")],
)
def test_arms_tiles_under_qemu(tile, dtype, adds, tmp_path):
    sums, a, panel, product = _operands(dtype, 67)  # some steps are left after the unrolled loop
    assert_close(_on_arm(tile, sums, a, panel, adds, tmp_path), product + adds * sums, "float32")


@pytest.mark.parametrize(
    ("tile", "dtype"),
    [
        (integers.SDOT, "int8"),
        (integers.I8MM, "int8"),
        (integers.portable(8), "int8"),
        (integers.portable(16), "int16"),
    ],
)
def test_arms_integer_tiles_under_qemu(tile, dtype, tmp_path):
    *operands, product = _integer_operands(dtype, tile)
    np.testing.assert_array_equal(_on_arm(tile, *operands, 0, tmp_path), product)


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

    def tdpbssd(self, sums, *factors):
        a, b = (self.registers[i].view(np.int8).astype("i4").reshape(16, 16, 4) for i in factors)
        self.registers[sums].view(np.int32)[:] += np.einsum("mkp,knp->mn", a, b)


def _run_here(code, sums, a, panel, adds):
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_default_triple().create_target_machine()
    with llvm.create_mcjit_compiler(llvm.parse_assembly(code), target) as engine:
        engine.finalize_object()
        run = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 6)(engine.get_function_address("run"))
        run(sums.ctypes.data, a.ctypes.data, 4 * _STRIDE, panel.ctypes.data, len(panel), adds)
    return sums


def _on_amx(tile, *arguments):
    byte, word, unit = ctypes.c_uint8, ctypes.c_int64, _Amx()
    signatures = dict(ldtilecfg=[word], tilezero=[byte], tdpbf16ps=[byte] * 3, tdpbssd=[byte] * 3)
    signatures |= dict.fromkeys(["tileloadd64", "tilestored64"], (byte, word, word))
    callbacks = {n: ctypes.CFUNCTYPE(None, *s)(getattr(unit, n)) for n, s in signatures.items()}
    for name, callback in callbacks.items():
        llvm.add_symbol(f"emulated_{name}", ctypes.cast(callback, ctypes.c_void_p).value)
    return _run_here(_module_of(tile).replace("llvm.x86.", "emulated_"), *arguments)


@pytest.mark.parametrize("adds", [False, True])
def test_amx_with_its_instructions_emulated(adds):
    sums, a, panel, product = _operands("bfloat16", steps=64)
    expected = product + adds * sums
    assert_close(_on_amx(amx.BFLOAT16, sums, a, panel, adds), expected, "float32")


def test_amx_in_int8_with_its_instructions_emulated():
    *operands, product = _integer_operands("int8", amx.INT8)
    np.testing.assert_array_equal(_on_amx(amx.INT8, *operands, False), product)


def _as_intels_manual_says(builder, name, result, *arguments):
    """Each sum gets the products of its word's numbers. Only `vpdpbusd`'s first has no sign."""
    *sums, a, b = arguments
    bits = 8 if "vpdpbusd" in name else 16
    count, wide = result.count * 32 // bits, ir.IntType(32)
    a, b = (builder.bitcast(x, ir.VectorType(ir.IntType(bits), count)) for x in (a, b))
    a = (builder.zext if bits == 8 else builder.sext)(a, ir.VectorType(wide, count))
    products = builder.mul(a, builder.sext(b, a.type))
    for part in range(32 // bits):
        lanes = result(list(range(part, count, 32 // bits)))
        sums.append(builder.shuffle_vector(products, products, lanes))
    return functools.reduce(builder.add, sums)


@pytest.mark.parametrize("lanes", [8, 16])
@pytest.mark.parametrize("bits", [8, 16])
@pytest.mark.parametrize("kind", [integers.vnni, integers.avx2])
def test_the_integer_tiles_of_x86_with_their_instructions_emulated(kind, bits, lanes, monkeypatch):
    monkeypatch.setattr(integers, "call", _as_intels_manual_says)
    tile = kind(bits, lanes)
    *operands, product = _integer_operands(f"int{bits}", tile)
    np.testing.assert_array_equal(_run_here(_module_of(tile), *operands, False), product)


_AVX512 = "avx avx2 avx512f avx512bw avx512vnni"


@pytest.mark.parametrize(
    ("name", "features", "for_bf16", "is_faster", "for_int8", "fast"),
    [
        ("znver4", f"{_AVX512} avx512bf16", "AVX512-BF16", True, "VNNI int8", "int8"),
        ("znver3", "avx avx2", "widened bf16", False, "AVX2 int8", "int16"),
        ("znver2", "avx avx2", "widened bf16", False, "AVX2 int8", ""),
        ("alderlake", "avx avx2 avxvnni", "widened bf16", False, "VNNI int8", "int8 int16"),
        ("sapphirerapids", f"{_AVX512} amx-bf16 amx-int8", "AMX", True, "AMX int8", "int8"),
        ("cooperlake", f"{_AVX512} avx512bf16", "AVX512-BF16", False, "VNNI int8", "int8 int16"),
        ("sandybridge", "avx", "widened bf16", False, "portable int8", ""),
        ("neoverse-v1", "neon", "Arm bf16", True, "Arm i8mm", "int8"),
        ("neoverse-n1", "neon", "widened bf16", False, "Arm sdot", "int8"),
        ("cortex-a72", "neon", "widened bf16", False, "portable int8", ""),
        ("apple-m4", "bf16", "Arm bf16", False, "Arm sdot", ""),
    ],
)
def test_the_table_of_processors(name, features, for_bf16, is_faster, for_int8, fast, monkeypatch):
    monkeypatch.setattr(processor, "name", lambda: name)
    monkeypatch.setattr(processor, "features", features.split)
    monkeypatch.setattr(amx, "is_permitted", lambda: True)
    monkeypatch.setattr(_tiles, "for_type", _tiles.for_type.__wrapped__)
    assert (_tiles.for_type("bfloat16").name, _tiles.is_bfloat16_faster()) == (for_bf16, is_faster)
    assert (_tiles.for_type("int8").name, _tiles.fast_integers()) == (for_int8, fast.split())
