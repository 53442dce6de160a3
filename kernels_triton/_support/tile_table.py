"""The default tiles for each family of GPUs. `tiles` explains the keys.

Upper-case entries are a kernel's constants, `num_warps` and `num_stages` are Triton's launch
options, and `programs_per_processor` sizes a persistent grid (0: one program a tile).

A way of computing that nobody has timed on a family of GPUs is off here. `gpt2 tune` tries it.
"""

import triton

from kernels_triton._support.device import Device

Tile = dict[str, int]
Table = dict[str, Tile]

LIBRARY: Tile = {"library": 1}  # BLAS and a separate kernel, in place of a fused product
UNUSED: Tile = {"unused": 1}  # for a kernel that is another's alternative


def attention(queries: int, keys: int, warps: int, stages: int, **more: int) -> Tile:
    tile = {"QUERIES": queries, "KEYS": keys, "GROUP": 24, "TMA": 0}
    return tile | {"num_warps": warps, "num_stages": stages} | more


def product(rows: int, columns: int, depth: int, warps: int, stages: int, **more: int) -> Tile:
    tile = {"ROWS": rows, "COLUMNS": columns, "DEPTH": depth, "TMA": 0}
    return tile | {"programs_per_processor": 0, "num_warps": warps, "num_stages": stages} | more


def patch(rows: int, columns: int, warps: int, **more: int) -> Tile:
    return {"ROWS": rows, "COLUMNS": columns, "num_warps": warps} | more


def norm(rows: int, warps: int) -> Tile:
    return {"ROWS": rows, "num_warps": warps}


def norm_backward(rows: int, warps: int, programs: int, stages: int = 1) -> Tile:
    return norm(rows, warps) | {"programs_per_processor": programs, "STAGES": stages}


def strip(block: int, warps: int, **more: int) -> Tile:
    return {"BLOCK": block, "num_warps": warps} | more


# For any GPU. GPT-2's memory-bound tiles were timed on an H200. The attention tiles are the largest
# that the compiler fits on sm_80 and sm_89 without spilling.
PORTABLE: Table = {
    "adamw_update": strip(1024, 4),
    "add_branch": patch(8, 256, 4),
    "attention_forward/16bit": attention(64, 64, 4, 2),
    "attention_forward/16bit/d64": attention(128, 64, 4, 3),
    "attention_forward/16bit/d256": attention(32, 32, 8, 1),
    "attention_forward/32bit/d256": attention(16, 16, 8, 1),
    "attention_forward/32bit": attention(32, 16, 4, 1),
    "attention_forward/32bit/d64": attention(32, 32, 4, 1),
    "attention_backward_queries/16bit": attention(64, 32, 4, 2),
    "attention_backward_queries/16bit/d256": attention(32, 16, 8, 1),
    "attention_backward_queries/32bit/d256": attention(16, 16, 8, 1),
    "attention_backward_queries/32bit": attention(16, 16, 4, 1),
    "attention_backward_queries/32bit/d64": attention(32, 32, 4, 1),
    "attention_backward_keys/16bit": attention(32, 64, 4, 2),
    "attention_backward_keys/16bit/d64/masked": attention(16, 64, 4, 2),
    "attention_backward_keys/16bit/d128/masked": attention(16, 64, 4, 2),
    "attention_backward_keys/16bit/d256": attention(16, 32, 8, 1),
    "attention_backward_keys/32bit/d256": attention(16, 16, 8, 1),
    "attention_backward_keys/32bit": attention(16, 16, 4, 1),
    "attention_backward_keys/32bit/d64": attention(32, 32, 4, 1),
    "attention_decode": {"KEYS": 128, "num_warps": 8},
    "attention_decode/d256": {"KEYS": 64, "num_warps": 8},
    "bias_backward": patch(16, 256, 4, programs_per_processor=8),
    "cross_entropy/narrow": strip(1024, 2, UNROLL=1),
    "cross_entropy/wide": strip(8192, 16, UNROLL=3),
    "draw_tokens/narrow": strip(1024, 2),
    "draw_tokens/wide": strip(8192, 16),
    "embedding_forward": patch(8, 256, 4),
    "embedding_backward": patch(8, 1024, 4),
    "head_rows": strip(1024, 4),
    "gelu_forward": patch(8, 512, 4),
    "gelu_backward": patch(8, 512, 4, programs_per_processor=4),
    "lamb_moments": strip(2048, 8),
    "lamb_update": strip(4096, 8),
    "many_tensors": strip(4096, 8),
    "matrix_squares": strip(4096, 8),
    "muon_direction": strip(4096, 8),
    "muon_update": strip(4096, 8),
    "normalize_matrices": strip(4096, 8),
    "layernorm_forward": norm(1, 16),
    "layernorm_forward/c256": norm(8, 4),
    "layernorm_forward/c512": norm(4, 4),
    "layernorm_forward/c1024": norm(2, 4),
    "layernorm_forward/c2048": norm(2, 4),
    "layernorm_forward/c4096": norm(1, 8),
    "layernorm_backward": norm_backward(1, 16, 1),
    "layernorm_backward/c256": norm_backward(4, 1, 8),
    "layernorm_backward/c512": norm_backward(2, 1, 8),
    "layernorm_backward/c1024": norm_backward(4, 4, 3),
    "layernorm_backward/c2048": norm_backward(2, 8, 2),
    "layernorm_backward/c4096": norm_backward(1, 8, 2),
    "linear_cross_entropy": LIBRARY,
    "linear_gelu_forward": LIBRARY,
    "linear_gelu_backward": LIBRARY,
    "qk_norm_forward": strip(4096, 8),
    "qk_norm_backward": strip(2048, 4, programs_per_processor=8),
    "resident_cross_entropy": UNUSED,
    "rotary": strip(1024, 4),
    "subtract_row": patch(8, 256, 4),
    "sum_rows/flat": patch(8, 512, 4),
    "sum_rows/tall": patch(256, 16, 8),
    "sum_squares": strip(4096, 4),
    "swiglu_forward": patch(8, 512, 4),
    "swiglu_backward": patch(4, 512, 4),
    "total": strip(8192, 8),
    "widen": patch(8, 512, 4),
}

_FORWARD_PRODUCT = product(128, 128, 64, 8, 3, TMA=1, programs_per_processor=2, maxnreg=128)
_BACKWARD_PRODUCT = product(128, 128, 64, 4, 3, TMA=1)
# Where the fused products beat BLAS. From a width of 1,600 on, they did not.
_FUSED_SHAPES = ("768x3072/small", "768x3072/large", "1024x4096/large", "1280x5120/large")

_HAS_TIMED_TRITON = triton.__version__.startswith("3.6.")
# Under Triton 3.6 this cap spills 8 bytes, and makes room for a third program: 5% off the whole
# backward. Under 3.9 it spills 88 bytes, and with grouped heads 152, which nobody has timed.
_KEYS_CAP = {"maxnreg": 168} if _HAS_TIMED_TRITON else {}
# With heads of 128 that are not grouped, 64 queries spill 40 bytes under Triton 3.9. 32 spill none.
_KEYS_QUERIES = 64 if _HAS_TIMED_TRITON else 32
# With heads of 256, the backward tiles spill under Triton 3.9 unless they take half as many keys.
_WIDE_KEYS = 32 if _HAS_TIMED_TRITON else 16

# Timed on an H200, with Triton 3.6. Small attention tiles win because three or four programs then
# share a processor, and one's softmax overlaps another's products.
HOPPER: Table = {
    "attention_forward/16bit/d64": attention(64, 64, 4, 3),
    "attention_forward/16bit/d128": attention(64, 64, 4, 3, TMA=1),
    "attention_forward/16bit/padded": attention(128, 64, 8, 3),
    "attention_backward_queries/16bit/d64": attention(64, 32, 4, 3, TMA=1),
    "attention_backward_queries/16bit/d128": attention(128, 64, 8, 3, TMA=1),
    "attention_backward_queries/16bit/padded": attention(128, 32, 8, 3),
    "attention_backward_keys/16bit/d64": attention(64, 64, 4, 3, TMA=1, **_KEYS_CAP),
    "attention_backward_keys/16bit/d64/grouped": attention(64, 64, 4, 3, TMA=1),  # not timed
    "attention_backward_keys/16bit/d64/masked": attention(64, 64, 4, 3, TMA=1),  # not timed
    "attention_backward_keys/16bit/d128": attention(_KEYS_QUERIES, 64, 4, 2, TMA=1),
    "attention_backward_keys/16bit/d128/grouped": attention(64, 64, 4, 2, TMA=1),  # not timed
    "attention_backward_keys/16bit/d128/masked": attention(32, 64, 4, 2, TMA=1),  # not timed
    "attention_backward_keys/16bit/padded": attention(32, 128, 8, 3),
    "attention_forward/16bit/d256": attention(64, 32, 4, 2),  # these three are not timed
    "attention_backward_queries/16bit/d256": attention(64, _WIDE_KEYS, 4, 2),
    "attention_backward_keys/16bit/d256": attention(16, 2 * _WIDE_KEYS, 8, 2),
    "layernorm_forward/c4096": norm(1, 4),
    "layernorm_backward/c1024": norm_backward(2, 4, 3, stages=3),
    "layernorm_backward/c1024/small": norm_backward(4, 4, 2),
    "layernorm_backward/c2048": norm_backward(1, 4, 3, stages=3),
    "layernorm_backward/c4096": norm_backward(2, 8, 1, stages=3),
    **{f"linear_gelu_forward/16bit/{shape}": _FORWARD_PRODUCT for shape in _FUSED_SHAPES},
    **{f"linear_gelu_backward/16bit/{shape}": _BACKWARD_PRODUCT for shape in _FUSED_SHAPES},
}

# The B200 and the RTX 50. Their compiler spills under the portable tile.
BLACKWELL: Table = {
    "attention_backward_keys/16bit/d128/masked": attention(32, 64, 8, 2),
    "qk_norm_backward": strip(4096, 8, programs_per_processor=4),
}

# The T4. In fp32, four tiles of 16 heads of 256 would fill all of its 64 KiB of shared memory.
TURING: Table = {
    "attention_backward_queries/32bit/d256": attention(8, 16, 8, 1),
    "attention_backward_keys/32bit/d256": attention(16, 8, 8, 1),
}

# AMD's data-centre GPUs. By the compiler's report, these leave room for two waves on each SIMD.
CDNA: Table = {
    "attention_forward/16bit": attention(128, 32, 8, 1, matrix_instr_nonkdim=16),
    "attention_forward/16bit/d64": attention(128, 64, 4, 1, matrix_instr_nonkdim=16),
    "attention_backward_queries/16bit": attention(128, 32, 8, 1, matrix_instr_nonkdim=16),
    "attention_backward_queries/16bit/d64": attention(128, 32, 4, 2, matrix_instr_nonkdim=16),
    "attention_backward_keys/16bit": attention(32, 128, 8, 1, matrix_instr_nonkdim=16),
    "attention_backward_keys/16bit/d64": attention(32, 64, 4, 2, matrix_instr_nonkdim=16),
    "attention_backward_keys/16bit/d128/masked": attention(16, 128, 8, 1, matrix_instr_nonkdim=16),
    "attention_forward/16bit/d256": attention(64, 32, 4, 1, matrix_instr_nonkdim=16),
    "attention_backward_queries/16bit/d256": attention(64, 32, 4, 1, matrix_instr_nonkdim=16),
    "attention_backward_keys/16bit/d256": attention(16, 64, 4, 1, matrix_instr_nonkdim=16),
}

# Radeon cards, whose waves of 32 run out of registers early.
RDNA: Table = {
    "attention_forward/16bit": attention(64, 16, 4, 1),
    "attention_backward_queries/16bit": attention(64, 16, 4, 1),
    "attention_backward_keys/16bit": attention(16, 64, 4, 1),
    "attention_forward/16bit/d256": attention(16, 16, 4, 1),
    "attention_backward_queries/16bit/d256": attention(16, 16, 8, 1),
    "attention_backward_keys/16bit/d256": attention(16, 16, 8, 1),
}

_FAMILIES = {"sm_90": HOPPER, "sm_1": BLACKWELL, "sm_7": TURING, "gfx9": CDNA, "gfx": RDNA}


def tables_for(where: Device) -> tuple[Table, ...]:
    """The tables to search, the most specific first."""
    for family, table in _FAMILIES.items():
        if where.arch.startswith(family):
            return table, PORTABLE
    return (PORTABLE,)
