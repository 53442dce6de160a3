"""The emulator stops at a planted fault, and says where it lies."""

import re

import pytest
import triton

from kernels_triton._support import tile_table
from tests import machine
from tests.emulated_gpu import jobs
from tests.emulated_gpu.program import Fault
from tests.emulated_gpu.stubs import UnknownInstructionError
from tests.kernels_triton import cases

pytestmark = [pytest.mark.slow, machine.needs_emulator]

_KERNELS = machine.ROOT / "kernels_triton"
_BARRIER = "tl.debug_barrier()"


def _lines_with(text, path):
    return [n for n, line in enumerate(path.read_text().splitlines(), 1) if text in line]


def _case(target, builder, forced=None, **shape):
    return jobs.match_twin, target, builder, "bfloat16", shape, forced


_RESIDENT = {"resident_cross_entropy": tile_table.strip(4096, 16)}
_IN_PLACE = dict(N=37, C=4), ("stream_NC", "residual_NC")
# The table's tile for the embedding gives each thread its own elements. A smaller one does not.
_SMALL = {"embedding_backward": tile_table.patch(2, 16, 4)}
_SMALL["layernorm_backward"] = tile_table.norm_backward(1, 4, 2)

# For each barrier of a file, in order, a job that races without it.
_WITNESSES = {
    "_support/sum_rows.py": [_case("gfx942", cases.bias_backward, N=601, C=40, accumulate=True)],
    "classifier.py": [
        *[_case("gfx942", cases.cross_entropy, N=7, V=1025)] * 2,
        *[_case("gfx942", cases.cross_entropy, _RESIDENT, N=7, V=1025)] * 2,
    ],
    "embedding.py": [_case("gfx942", cases.embedding_backward, _SMALL, B=3, T=13, C=16, V=50)],
    "layernorm.py": [
        (jobs.match_twin_in_place, "sm_89", cases.layernorm_forward, "bfloat16", *_IN_PLACE),
        _case("gfx942", cases.layernorm_backward, _SMALL, N=9, C=16),
    ],
    "reduce.py": [_case("sm_89", cases.total, N=77, accumulate=True)],
    "rotary.py": [_case("sm_89", cases.rotary, B=2, T=3, H=2, D=24)],
}
# These follow a sum across waves, whose own barrier orders global memory too, up to Triton 3.6.
_AFTER_A_SUM = [("_support/sum_rows.py", 0), ("classifier.py", 0), ("classifier.py", 2)]
_NEEDS_A_LATER_TRITON = [
    pytest.mark.any_triton,
    pytest.mark.skipif(triton.__version__.startswith("3.6."), reason="needs a later Triton"),
]


def _barriers():
    for path in sorted(_KERNELS.rglob("*.py")):
        name = path.relative_to(_KERNELS).as_posix()
        for index, number in enumerate(_lines_with(_BARRIER, path)):
            marks = _NEEDS_A_LATER_TRITON if (name, index) in _AFTER_A_SUM else []
            yield pytest.param(name, index, number, marks=marks, id=f"{name}-{index}")


@pytest.mark.parametrize(("name", "index", "number"), list(_barriers()))
def test_each_barrier_is_needed_and_its_loss_is_caught(apart, name, index, number):
    witness = _WITNESSES[name][index]
    apart(*witness)
    with pytest.raises(Fault, match="a race") as caught:
        apart(jobs.with_line_changed, _KERNELS / name, number, _BARRIER, "pass", *witness)
    for place in str(caught.value).split("The other place is"):
        assert re.search(rf"{name.split('/')[-1]}:\d+: .*(load|store)", place)


@pytest.mark.parametrize("target", ["gfx942", "sm_89"])
@pytest.mark.parametrize(
    ("file", "old", "new", "builder", "shape"),
    [
        ("reduce.py", "values = tl.load(x + at, at < count, other=0.0)",
         "values = tl.where(at < count, tl.load(x + at), 0.0)", cases.sum_squares, dict(N=5, P=1)),
        ("layernorm.py", "tl.store(rstds + rows, rstd, rows < N)", "tl.store(rstds + rows, rstd)",
         cases.layernorm_forward, dict(N=37, C=96)),
    ],
    ids=["load", "store"],
)  # fmt: skip
def test_a_missing_mask_is_caught(apart, target, file, old, new, builder, shape):
    (number,) = _lines_with(old, _KERNELS / file)
    with pytest.raises(Fault, match=rf"outside the kernel's tensors\n  {file}:{number}: "):
        apart(
            jobs.with_line_changed, _KERNELS / file, number, old, new,
            *_case(target, builder, **shape),
        )  # fmt: skip


@pytest.mark.parametrize(
    ("new", "finding"),
    [
        ("partials, ", "two programs write one place"),
        ("partials + I, tl.load(partials + I - 1, I > 0) + ", "one program reads"),
        ("partials + I, tl.load(partials + I + 1, I < 2) + ", "one program overwrites"),
    ],
)
def test_a_race_between_programs_is_caught(apart, new, finding):
    old, path = "partials + tl.program_id(0), ", _KERNELS / "reduce.py"
    change = *_lines_with(old, path), old, new.replace("I", "tl.program_id(0)")
    with pytest.raises(Fault, match=finding):
        apart(
            jobs.with_line_changed, path, *change, *_case("sm_89", cases.sum_squares, N=30011, P=3)
        )


_PING_PONG = tile_table.product(
    128, 256, 64, 8, 2, programs_per_processor=2, matrix_instr_nonkdim=16
)
_PERSISTENT = _case(
    "gfx942", cases.linear_gelu_backward, {"linear_gelu_backward": _PING_PONG}, N=768, C=256, F=256
)


@pytest.mark.any_triton
def test_the_persistent_product_is_right_on_an_mi300x(apart):
    apart(*_PERSISTENT)


def test_its_race_is_caught_if_its_loops_are_flattened(apart):
    with pytest.raises(Fault, match="_linear_gelu met a race"):
        apart(jobs.with_flattened_loops, *_PERSISTENT)


@pytest.mark.exhaustive
@pytest.mark.skipif(not triton.__version__.startswith("3.6."), reason="the fault is Triton 3.6's")
def test_the_split_head_that_the_tuner_leaves_out_races(apart):
    tile = tile_table.attention(128, 128, 8, 2, matrix_instr_nonkdim=16, split_heads=1)
    forced = {"attention_backward_queries": tile}
    with pytest.raises(Fault, match="attention_backward_queries met a race"):
        apart(*_case("gfx90a", cases.attention_backward, forced, B=1, T=384, H=1, D=86))


def test_a_stored_box_that_is_not_waited_for_is_caught(apart):
    tile = tile_table.product(64, 64, 32, 4, 2, TMA=1, programs_per_processor=1)
    case = _case(
        "sm_90", cases.linear_gelu_forward, {"linear_gelu_forward": tile}, N=128, C=64, F=64
    )
    apart(*case)
    with pytest.raises(Fault, match="overwritten before its wait"):
        apart(jobs.with_ir_changed, r".*call void @llvm.nvvm.cp.async.bulk.wait.*", "", *case)


_SHARED = r"ptr addrspace\(3\) @global_smem"
_SHARED_PLUS = "ptr addrspace(3) getelementptr (i8, ptr addrspace(3) @global_smem, i32 {})"


@pytest.mark.parametrize(
    ("target", "pattern", "replacement", "finding"),
    [
        ("gfx942", r".*call void @llvm.amdgcn.s.barrier.*", "", "with no barrier between"),
        ("sm_89", r".*call void @llvm.nvvm.barrier.cta.*", "", "a race"),
        ("sm_89", r".*call void @llvm.nvvm.cp.async.wait.group.*", "", "does not wait"),
        ("sm_90", r".*mbarrier.try_wait.*", "", "does not wait"),
        ("sm_90", r".*mbarrier.arrive.expect_tx.*", "", "never ends"),
        ("sm_90", r"(wgmma.wait_group.sync.aligned) \d", r"\1 9", "overwritten before its wait"),
        ("sm_89", r"(nvvm.cp.async.wait.group\(i32) \d", r"\1 9", "does not wait"),
        ("sm_89", _SHARED, _SHARED_PLUS.format(1), "misaligned"),
        ("gfx942", _SHARED, _SHARED_PLUS.format(65536), "outside the program's shared memory"),
    ],
)
def test_a_fault_of_the_compiler_is_caught(apart, target, pattern, replacement, finding):
    case = _case(target, cases.attention_forward, B=1, T=384, H=1, D=128)
    with pytest.raises(Fault, match=finding):
        apart(jobs.with_ir_changed, pattern, replacement, *case)


@pytest.mark.parametrize(
    ("target", "pattern", "replacement"),
    [
        ("gfx942", r"amdgcn\.update\.dpp", "amdgcn.unheard.of"),
        ("sm_89", r"nvvm\.shfl\.sync", "nvvm.unheard.of"),
        ("sm_89", r"st\.global", "red.global.add"),
        ("gfx942", r"store (.*addrspace\(3\).*), align", r"store atomic \1 monotonic, align"),
    ],
)
def test_an_unknown_instruction_is_an_error(apart, target, pattern, replacement):
    with pytest.raises(UnknownInstructionError, match="_total: the emulator does not know"):
        apart(jobs.with_ir_changed, pattern, replacement, *_case(target, cases.total, N=77))
