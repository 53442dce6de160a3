"""Causal flash attention on packed QKV: out = softmax(mask(q @ k.T / sqrt(D))) @ v.

The T by T scores never reach memory. Backward recomputes them from QKV and `lse`, once in a kernel
that owns a tile of queries and once in one that owns a tile of keys. That costs two more products
than a single kernel, but needs no atomics. Both also sum the QKV bias gradient. Arithmetic limits
all three kernels, which are in `_support/attention_kernels.py`.

In grouped-query attention the 3 of `qkv_BT3HD` is larger, as the twin explains. No key is copied:
the queries that share one read the same memory, and one program sums its gradient over them.

With `positions_BT`, a query sees only its own document of a packed row, and with a `window` only
that many keys. With `seeds_BH`, the softmax's result has dropout.
"""

import math
from typing import Any

import torch
import triton
from torch import Tensor

from kernels_triton._support import attention_kernels, attention_library, device, tiles
from kernels_triton._support.attention_kernels import head_block, tail_block
from kernels_triton._support.dropout import checked_rate
from kernels_triton._support.launch import Sizes, scratch
from kernels_triton._support.sum_rows import sum_rows
from kernels_triton._support.window import describable, windows


def _masks(
    sizes: Sizes,
    positions_BT: Tensor | None,
    dropout: float,
    seeds_BH: Tensor | None,
    window: int | None,
) -> dict[str, Any]:
    """The kernels' arguments for what they hide besides the future."""
    sizes.check(torch.int32, positions_BT=positions_BT, seeds_BH=seeds_BH)
    return {
        "positions": positions_BT,
        "window": window if window and window < sizes["T"] else None,
        "seeds": seeds_BH,
        "DROPOUT": checked_rate(seeds_BH, dropout),
    }


def _is_only_causal(masks: dict[str, Any]) -> bool:
    return all(masks[name] is None for name in ("positions", "window", "seeds"))


def _is_left_to_pytorch(masks: dict[str, Any]) -> bool:
    """On a T4 PyTorch's kernel is far quicker, but it knows none of our masks."""
    return not device.current().has_matrix_instructions and _is_only_causal(masks)


class _Launch:
    """The tile, grid and constants of one of the three kernels."""

    def __init__(
        self, name: str, owned: str, sizes: Sizes, masks: dict[str, Any], *tensors: Tensor
    ) -> None:
        B, T, H, G, D = (sizes[axis] for axis in "BTHGD")
        dtype, block = tensors[0].dtype, head_block(D)
        width = "d64" if D <= 64 else "d128" if D == 128 else "d256" if D > 128 else "padded"
        # With no matrix instructions, 16 bits are multiplied as fp32 is, and need its small tiles.
        bits = 8 * dtype.itemsize if device.current().has_matrix_instructions else 32
        facts = [f"{bits}bit", width]
        if not _is_only_causal(masks):
            facts.append("masked")
        if G > 1:
            facts.append("grouped")
        tile = tiles.choose(name, *facts, tiles.load(B * T), f"block{block}")
        tile["TMA"] = tile["TMA"] and block == D and describable(*tensors)
        whole = block == D and T % tile["QUERIES"] == T % tile["KEYS"] == 0
        tail = tail_block(D) if tile.pop("split_heads", 0) else 0
        self.parts = B * triton.cdiv(T, tile[owned])
        self.grid = (self.parts * (H * G if owned == "QUERIES" else H),)
        self.constants: dict[str, Any] = {
            "T": T, "H": H, "G": G, "D": D, "BLOCK_D": block // 2 if tail else block, "TAIL": tail,
            "SCALE": math.log2(math.e) / math.sqrt(D),
            "PRECISION": device.dot_precision(dtype),
            "WHOLE": whole,
            **masks, **tile,
        }  # fmt: skip

    def by(self, rows: str, tensor: Tensor) -> Any:
        """`tensor`, to be read or written one head and "QUERIES" or "KEYS" rows at a time."""
        fixed = self.constants
        return windows(tensor.flatten(2), fixed[rows], fixed["BLOCK_D"], fixed["TMA"])


def attention_forward(
    out_BTHD: Tensor, lse_BHT: Tensor, qkv_BT3HD: Tensor,
    *, positions_BT: Tensor | None = None, dropout: float = 0.0, seeds_BH: Tensor | None = None,
    window: int | None = None,
) -> None:  # fmt: skip
    """Overwrite `out_BTHD`, and the fp32 `lse_BHT` with each row's base-2 log-sum-exp."""
    sizes = Sizes().with_packed(qkv_BT3HD)
    sizes.check(qkv_BT3HD.dtype, out_BTHD=out_BTHD, qkv_BT3HD=qkv_BT3HD)
    sizes.check(torch.float32, lse_BHT=lse_BHT)
    masks = _masks(sizes, positions_BT, dropout, seeds_BH, window)
    if _is_left_to_pytorch(masks):
        attention_library.forward(out_BTHD, lse_BHT, qkv_BT3HD)
        return
    run = _Launch("attention_forward", "QUERIES", sizes, masks, out_BTHD, qkv_BT3HD)
    attention_kernels.attention_forward[run.grid](
        run.by("QUERIES", out_BTHD), lse_BHT,
        run.by("QUERIES", qkv_BT3HD), run.by("KEYS", qkv_BT3HD), **run.constants,
    )  # fmt: skip


def attention_backward(
    dqkv_BT3HD: Tensor, dbias_3HD: Tensor | None, dout_BTHD: Tensor,
    out_BTHD: Tensor, lse_BHT: Tensor, qkv_BT3HD: Tensor, *, accumulate: bool,
    positions_BT: Tensor | None = None, dropout: float = 0.0, seeds_BH: Tensor | None = None,
    window: int | None = None,
) -> None:  # fmt: skip
    """Overwrite `dqkv_BT3HD`. Overwrite, or add to, the fp32 `dbias_3HD` with its sum over B, T."""
    tensors = dict(
        dqkv_BT3HD=dqkv_BT3HD, dout_BTHD=dout_BTHD, out_BTHD=out_BTHD, qkv_BT3HD=qkv_BT3HD
    )
    sizes = Sizes().with_packed(qkv_BT3HD).check(qkv_BT3HD.dtype, **tensors)
    sizes.check(torch.float32, lse_BHT=lse_BHT, dbias_3HD=dbias_3HD)
    masks = _masks(sizes, positions_BT, dropout, seeds_BH, window)
    if _is_left_to_pytorch(masks):
        saved = out_BTHD, lse_BHT, qkv_BT3HD
        attention_library.backward(dqkv_BT3HD, dbias_3HD, dout_BTHD, *saved, accumulate)
        return
    delta_BHT = scratch("attention delta", *lse_BHT.shape)
    G, set_width = sizes["G"], sizes["H"] * sizes["D"]

    run = _Launch("attention_backward_queries", "QUERIES", sizes, masks, *tensors.values())
    dq_sums = None if dbias_3HD is None else scratch("dq sums", 1, run.parts, G * set_width)
    attention_kernels.attention_backward_queries[run.grid](
        run.by("QUERIES", dqkv_BT3HD), delta_BHT, dq_sums,
        run.by("QUERIES", dout_BTHD), run.by("QUERIES", out_BTHD), lse_BHT,
        run.by("QUERIES", qkv_BT3HD), run.by("KEYS", qkv_BT3HD), **run.constants,
    )  # fmt: skip

    run = _Launch("attention_backward_keys", "KEYS", sizes, masks, *tensors.values())
    dkv_sums = None if dbias_3HD is None else scratch("partials", 1, run.parts, 2 * set_width)
    attention_kernels.attention_backward_keys[run.grid](
        run.by("KEYS", dqkv_BT3HD), dkv_sums, run.by("QUERIES", dout_BTHD), delta_BHT, lse_BHT,
        run.by("QUERIES", qkv_BT3HD), run.by("KEYS", qkv_BT3HD), **run.constants,
    )  # fmt: skip

    if dbias_3HD is not None and dq_sums is not None and dkv_sums is not None:
        sum_rows([dbias_3HD[:G]], dq_sums, accumulate)
        sum_rows([dbias_3HD[G:]], dkv_sums, accumulate)
