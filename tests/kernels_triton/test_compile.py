"""What the compiler can prove for each GPU, with none at hand.

The interpreter accepts code that the compiler rejects, and cannot share a process with it. The
stand-in driver raises for a kernel that needs more shared memory than its target has.
"""

import json
import re

import pytest
import triton

from gpt2._model.layer_setup import Additions
from gpt2._model.lora import Lora
from kernels_triton._support import tile_table
from kernels_triton._tuning.stand_in import TARGETS
from perf import machine_code
from tests import machine
from tests.internals import ARCHITECTURES
from tests.kernels_triton import compile_jobs
from tests.kernels_triton.shapes import SHAPES

pytestmark = pytest.mark.slow

_MATRIX = {"sm_80": "mma.sync", "sm_89": "mma.sync", "sm_90": "wgmma"}
_MATRIX |= {"sm_100": "tcgen05.mma", "sm_120": "mma.sync"}
_MATRIX |= {"gfx90a": "v_mfma", "gfx942": "v_mfma", "gfx1100": "v_wmma"}
_ATTENTION = {"attention_forward", "attention_backward_queries", "attention_backward_keys"}
_STREAMING = {"layernorm_forward", "layernorm_backward", "gelu_forward", "gelu_backward"}
_STREAMING |= {"cross_entropy", "embedding_forward", "embedding_backward", "attention_decode"}
_STREAMING |= {"sum_squares", "adamw_update", "subtract_row", "draw_tokens"}
_FOR_NEOX = {"rotary", "lamb_moments", "lamb_update"}
_FOR_MUON = {"muon_direction", "matrix_squares", "normalize_matrices", "muon_update"}
_FOR_QWEN = {"swiglu_forward", "swiglu_backward", "qk_norm_forward", "qk_norm_backward"}
_BLAS = {"linear_forward", "linear_backward_input", "linear_backward_weight", "newton_schulz_step"}
_BLAS |= {"linear_add"}
_FUSED_HEAD = {"target_logits", "linear_exp", "finish_losses", "scale_rows"}
_TUNED = ["sm_80", "sm_89", "sm_90", "sm_100", "sm_120", "gfx90a", "gfx942"]


def _any_triton_for(some, values):
    return [pytest.param(v, marks=[pytest.mark.any_triton] * (v in some)) for v in values]


def _exhaustive_but(usual, values):
    return [v if v in usual else pytest.param(v, marks=pytest.mark.exhaustive) for v in values]


# CI has time for our users' cards: a T4, an RTX 40, an H100 and an MI250X.
_MARKS = {"sm_75": [], "sm_89": [], "sm_90": [pytest.mark.any_triton], "gfx90a": []}
_ON_EACH_TARGET = pytest.mark.parametrize(
    "target", [pytest.param(x, marks=_MARKS.get(x, pytest.mark.exhaustive)) for x in TARGETS]
)


@pytest.mark.parametrize("target", _any_triton_for(["sm_90", "gfx90a"], TARGETS))
def test_a_d12_step_compiles(apart, target, capfd):
    dtype = "float16" if target == "sm_75" else "bfloat16"
    kernels = apart(compile_jobs.training, target, "d12", 64, 1024, dtype)
    names = {name for name, _ in kernels}
    assert names >= _STREAMING - {"gelu_forward", "gelu_backward"}
    assert all(used.fuses_multiply_add for _, used in kernels)
    assert "error" not in capfd.readouterr().err  # some AMD failures are only printed
    if target == "sm_75":  # attention is PyTorch's
        assert not names & _ATTENTION and "adjust_loss_scale" in names
        return
    assert names >= _ATTENTION
    for name, used in kernels:
        assert used.shared_bytes <= TARGETS[target].shared_bytes
        if name in _ATTENTION or name == "linear_gelu":
            assert used.matrix_instruction == _MATRIX[target], name


@pytest.mark.parametrize("target", _any_triton_for(["sm_90"], ["sm_90", "gfx942"]))
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_the_tiny_preset_compiles(apart, target, dtype):
    kernels = apart(compile_jobs.training, target, "tiny", 16, 64, dtype, "block")
    assert not any(used.uses_tf32 for _, used in kernels)


@_ON_EACH_TARGET
def test_a_step_with_muon_compiles(apart, target):
    dtype = "float16" if target == "sm_75" else "bfloat16"
    kernels = apart(compile_jobs.training, target, "d12", 64, 1024, dtype, optimizer="muon")
    assert {name for name, _ in kernels} >= _FOR_MUON
    assert not any(used.spilled_bytes for name, used in kernels if name in _FOR_MUON)


@_ON_EACH_TARGET
@pytest.mark.parametrize("head_size", [64, 128])
def test_a_step_of_the_modern_block_compiles(apart, target, head_size):
    dtype = "float16" if target == "sm_75" else "bfloat16"
    changes = ARCHITECTURES["qwen3"] | dict(n_layer=3, n_kv_head=4, head_size=head_size)
    kernels = apart(compile_jobs.training, target, "d12", 64, 1024, dtype, changes=changes)
    assert {name for name, _ in kernels} >= _FOR_QWEN | {"attention_decode"}
    if target == "sm_75":  # whose attention is PyTorch's
        return
    assert {u.matrix_instruction for name, u in kernels if name in _ATTENTION} == {_MATRIX[target]}
    if target in _TUNED:
        assert [(name, used.spilled_bytes) for name, used in kernels if used.spilled_bytes] == []


@_ON_EACH_TARGET
def test_a_step_with_the_fused_head_compiles(apart, target):
    dtype = "float16" if target == "sm_75" else "bfloat16"
    product = tile_table.product(128, 128, 32, 8, 2, TMA=int(target in ("sm_90", "sm_100")))
    tuned = {"linear_cross_entropy": product}
    options = dict(changes=dict(n_layer=3), tuned=tuned)
    kernels = apart(compile_jobs.training, target, "d12", 64, 1024, dtype, **options)
    if target == "sm_75":  # which has no bf16 for that head
        return
    assert dict(kernels).keys() >= _FUSED_HEAD
    assert dict(kernels)["linear_exp"].matrix_instruction == _MATRIX[target]
    new = _FUSED_HEAD | {"layernorm_forward", "layernorm_backward"}
    if target in _TUNED:
        assert [name for name, used in kernels if name in new and used.spilled_bytes] == []


@pytest.mark.parametrize("target", _exhaustive_but(["sm_75", "sm_90", "gfx90a"], TARGETS))
@pytest.mark.parametrize("head_size", _exhaustive_but([64], [64, 128]))
def test_a_packed_step_with_dropout_and_lora_compiles(apart, target, head_size):
    dtype = "float16" if target == "sm_75" else "bfloat16"
    lora = Lora(8, 16, frozenset({"h.0.attn.c_attn", "h.1.mlp.c_fc", "h.1.mlp.c_proj"}))
    options = dict(
        changes=dict(n_layer=2, head_size=head_size), additions=Additions(0.1, 0.1, lora)
    )
    kernels = apart(compile_jobs.training, target, "d12", 8, 1024, dtype, lora_rank=8, **options)
    assert dict(kernels).keys() >= _ATTENTION
    if target in _TUNED:
        assert [(name, used.spilled_bytes) for name, used in kernels if used.spilled_bytes] == []


_GEMMA_270M = ARCHITECTURES["gemma3"] | dict(
    n_layer=2, n_head=4, n_kv_head=1, head_size=256, n_embd=640, mlp_width=2048, vocab_size=262144,
    sliding_window=512, window_pattern="SL", sliding_rotary_base=1e4, rotary_base=1e6,
)  # fmt: skip


@_ON_EACH_TARGET
@pytest.mark.parametrize("frozen_dtype", _exhaustive_but(["int4"], ["int4", None]))
def test_a_step_of_gemma_3_270m_compiles(apart, target, frozen_dtype):
    """A layer of each kind: with LoRA on packed rows, or else in full on plain ones."""
    dtype, options = "float32" if target == "sm_75" else "bfloat16", dict(changes=_GEMMA_270M)
    if frozen_dtype:
        lora = Lora(8, 8, frozenset({"h.0.attn.c_attn.q"}))
        options |= dict(additions=Additions(lora=lora, frozen_dtype=frozen_dtype), lora_rank=8)
    kernels = apart(compile_jobs.training, target, "d12", 4, 1024, dtype, **options)
    assert dict(kernels).keys() >= _ATTENTION | _FOR_QWEN | ({"widen"} if frozen_dtype else set())
    assert all(used.shared_bytes <= TARGETS[target].shared_bytes for _, used in kernels)
    if target in _TUNED:
        assert all(used.matrix_instruction for name, used in kernels if name in _ATTENTION)
        assert [(name, used.spilled_bytes) for name, used in kernels if used.spilled_bytes] == []


@_ON_EACH_TARGET
def test_the_losses_with_weights_compile(apart, target):
    dtype = "float16" if target == "sm_75" else "bfloat16"
    kernels = apart(compile_jobs.weighted_losses, target, dtype)
    expected = {"cross_entropy", "resident_cross_entropy", "split_cross_entropy"}
    assert dict(kernels).keys() >= expected | (set() if target == "sm_75" else _FUSED_HEAD)
    if target in _TUNED:
        assert [name for name, used in kernels if used.spilled_bytes] == []


@pytest.mark.parametrize("target", _MATRIX)
@pytest.mark.parametrize(
    ("kernel", "mark", "compiled"),
    [
        ("linear_gelu_backward", "PREFETCH", "linear_gelu"),
        ("resident_cross_entropy", "BLOCK", "resident_cross_entropy"),
    ],
)
def test_the_tuner_has_a_tile_for_each_alternative(apart, target, kernel, mark, compiled):
    used = apart(compile_jobs.least_spilling, target, kernel, mark, compiled)
    assert used.spilled_bytes == 0 or target not in _TUNED
    assert used.matrix_instruction == (_MATRIX[target] if mark == "PREFETCH" else None)


@pytest.mark.parametrize(
    "target", _any_triton_for(["sm_90"], ["sm_90", "sm_89", "gfx90a", "gfx1100"])
)
def test_the_pytorch_library_compiles(apart, target):
    kernels = apart(compile_jobs.library, target, "bfloat16")
    others = {"layernorm_backward", "cross_entropy_backward", "update_many", "sum_by_tensor"}
    assert {name for name, _ in kernels} >= _ATTENTION | others
    assert all(used.shared_bytes <= TARGETS[target].shared_bytes for _, used in kernels)
    updates = [used for name, used in kernels if name == "update_many"]
    assert [(used.load_bits, used.spilled_bytes) for used in updates] == [(128, 0)] * 3


@pytest.mark.any_triton
def test_a_kernel_that_is_launched_is_noted_for_the_record_of_cards(apart, tmp_path):
    noted, launched = apart(compile_jobs.noted_and_launched, tmp_path / "kernels")
    assert noted == launched
    assert re.fullmatch("gelu_forward [0-9a-f]{16}", *noted)


@pytest.mark.skipif(triton.__version__ != "3.6.0", reason="the record is of Triton 3.6.0's code")
def test_the_manual_says_what_the_record_of_cards_says(apart):
    (card,) = json.loads(machine_code.RECORD.read_text()).values()
    manual = (machine.ROOT / "docs/hardware.md").read_text()
    for job, entries in apart(machine_code.todays_kernels, card["target"]).items():
        have_run = entries.intersection(card["kernels"])
        assert f"| {job} | {len(have_run)} of {len(entries)} |" in manual


@pytest.mark.parametrize("target", ["gfx90a", "gfx1100"])
@pytest.mark.parametrize("head_size", [64, 128])
def test_the_portable_tiles_fit_the_cards_with_least_shared_memory(apart, target, head_size):
    assert dict(apart(compile_jobs.with_portable_tiles, target, head_size)).keys() >= _ATTENTION


@pytest.mark.any_triton
def test_tf32_appears_when_asked_for(apart):
    assert [used.uses_tf32 for _, used in apart(compile_jobs.attention_with_tf32)] == [True]


@pytest.mark.exhaustive  # tests/emulated_gpu compiles them too, but for the compiler's last stage
@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("function", [b.__name__ for b in SHAPES if b.__name__ not in _BLAS])
def test_the_parity_cases_compile(apart, target, dtype, function):
    kernels = apart(compile_jobs.parity_cases, target, function, dtype)
    assert kernels
    assert all(used.fuses_multiply_add and not used.uses_tf32 for _, used in kernels)


@pytest.mark.parametrize("target", _any_triton_for(["sm_90"], _TUNED))
@pytest.mark.parametrize("head_size", [64, 128])
def test_default_tiles_do_not_spill_and_load_128_bits(apart, target, head_size):
    kernels = apart(compile_jobs.production, target, head_size=head_size)
    assert {name for name, _ in kernels} >= _ATTENTION | _STREAMING
    spills = {name: used.spilled_bytes for name, used in kernels if used.spilled_bytes}
    if (target, head_size) == ("sm_90", 64):  # measured faster: see the tile table
        assert spills.pop("attention_backward_keys", 0) <= 8  # under any Triton
    assert spills == {}
    streaming = _STREAMING | _FOR_NEOX | _FOR_MUON | _FOR_QWEN
    assert [name for name, used in kernels if name in streaming and used.load_bits < 128] == []


@pytest.mark.parametrize("target", _exhaustive_but(["sm_90", "gfx90a", "gfx942"], _MATRIX))
def test_a_head_size_of_86_uses_matrix_instructions_and_less_memory_if_split(apart, target):
    padded, split = (apart(compile_jobs.attention_of_86, target, how) for how in (0, 1))
    for name in _ATTENTION:
        assert padded[name].matrix_instruction == split[name].matrix_instruction == _MATRIX[target]
        assert split[name].shared_bytes <= padded[name].shared_bytes, name
        if _MATRIX[target] != "mma.sync":  # there it spills more, so the tuner leaves it out
            assert split[name].spilled_bytes <= padded[name].spilled_bytes, name


@pytest.mark.parametrize("target", ["gfx90a", "sm_80"])
def test_a_step_of_forge_compiles_with_flash_attention(apart, target):
    kernels = apart(compile_jobs.training, target, "forge-s", 16, 2048, "bfloat16", "block")
    used = dict(kernels)
    assert used.keys() >= {"rotary", "bias_backward", "lamb_moments", "lamb_update"}
    assert {used[name].matrix_instruction for name in _ATTENTION} == {_MATRIX[target]}


@pytest.mark.parametrize("target", _MATRIX)
def test_fp32_attention_fits_at_the_largest_head_size(apart, target):
    kernels = apart(
        compile_jobs.production, target, ["attention_backward"], head_size=128, dtype="float32"
    )
    assert {name for name, used in kernels if not used.uses_tf32} >= _ATTENTION
