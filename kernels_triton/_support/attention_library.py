"""Attention through PyTorch, for cards such as the T4 on which Triton has no matrix instructions.

It calls the two operators that `scaled_dot_product_attention` and its autograd call on such a card,
because only they let forward hand its log-sum-exp to backward. PyTorch does not promise that this
backward is deterministic. A CPU has two others, through which the tests run this file.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

_aten = torch.ops.aten
_LSE_MULTIPLE = 32  # a GPU's log-sum-exp has its T padded to a multiple of this


def _by_head(x_BTHD: Tensor) -> Tensor:
    """Transpose to (B, H, T, D), with D padded to the multiple of 8 that the operators need."""
    if padding := -x_BTHD.shape[-1] % 8:
        x_BTHD = functional.pad(x_BTHD, (0, padding))
    return x_BTHD.transpose(1, 2)


def forward(out_BTHD: Tensor, lse_BHT: Tensor, qkv_BT3HD: Tensor) -> None:
    T, D = qkv_BT3HD.shape[1], qkv_BT3HD.shape[-1]
    *queries, k, v = map(_by_head, qkv_BT3HD.unbind(2))
    for g, q in enumerate(queries):
        heads = slice(g, None, len(queries))
        if q.is_cpu:
            out, lse = _aten._scaled_dot_product_flash_attention_for_cpu(
                q, k, v, is_causal=True, scale=D**-0.5
            )
        else:
            out, lse, _, _ = _aten._scaled_dot_product_efficient_attention(
                q, k, v, None, compute_log_sumexp=True, is_causal=True, scale=D**-0.5
            )
        out_BTHD[:, :, heads] = out.transpose(1, 2)[..., :D]
        lse_BHT[:, heads] = lse[..., :T] / math.log(2)


def backward(
    dqkv_BT3HD: Tensor, dbias_3HD: Tensor | None, dout_BTHD: Tensor,
    out_BTHD: Tensor, lse_BHT: Tensor, qkv_BT3HD: Tensor, accumulate: bool,
) -> None:  # fmt: skip
    T, D = qkv_BT3HD.shape[1], qkv_BT3HD.shape[-1]
    *queries, k, v = map(_by_head, qkv_BT3HD.unbind(2))
    for g, q in enumerate(queries):
        heads = slice(g, None, len(queries))
        dout, out = (_by_head(x[:, :, heads].contiguous()) for x in (dout_BTHD, out_BTHD))
        lse = lse_BHT[:, heads] * math.log(2)
        if q.is_cpu:
            gradients = _aten._scaled_dot_product_flash_attention_for_cpu_backward(
                dout, q, k, v, out, lse, dropout_p=0.0, is_causal=True, scale=D**-0.5
            )
        else:
            lse = functional.pad(lse, (0, -T % _LSE_MULTIPLE), value=math.inf)
            unread = torch.empty((), dtype=torch.int64, device=q.device)  # dropout's random state
            gradients = _aten._scaled_dot_product_efficient_attention_backward(
                dout, q, k, v, None, out, lse, unread, unread, dropout_p=0.0,
                grad_input_mask=[True, True, True, False], is_causal=True, scale=D**-0.5,
            )  # fmt: skip
        dq, dk, dv = (x.transpose(1, 2)[..., :D] for x in gradients[:3])
        dqkv_BT3HD[:, :, g] = dq
        for shared, gradient in zip(dqkv_BT3HD.unbind(2)[-2:], (dk, dv), strict=True):
            (shared.add_ if g else shared.copy_)(gradient)
    if dbias_3HD is not None:
        sums_3HD = dqkv_BT3HD.sum((0, 1), dtype=torch.float32)
        (dbias_3HD.add_ if accumulate else dbias_3HD.copy_)(sums_3HD)
