"""Attention's launchers under autograd, on separate queries, keys and values."""

from typing import Any

import torch
from torch import Tensor

from kernels_triton._torch.registration import inner
from kernels_triton._torch.serving import Server, wide_type


def _packed(q_BHTD: Tensor, k_BHTD: Tensor, v_BHTD: Tensor) -> Tensor:
    """Pack q, k and v as (B, T, G + 2, H, D). Views of one projection's output need no copy."""
    if q_BHTD.shape != k_BHTD.shape:  # G heads of queries share each of the H keys
        q_BHGTD = q_BHTD.unflatten(1, (k_BHTD.shape[1], -1))
        sets = q_BHGTD, k_BHTD[:, :, None], v_BHTD[:, :, None]
        return torch.cat([x.permute(0, 3, 2, 1, 4) for x in sets], 2)

    parts_BHTD = q_BHTD, k_BHTD, v_BHTD
    B, H, T, D = q_BHTD.shape
    C = H * D

    def in_place(index: int, part: Tensor) -> bool:
        strides = zip(part.shape, part.stride(), (3 * T * C, D, 3 * C, 1), strict=True)
        return (
            part.untyped_storage().data_ptr() == q_BHTD.untyped_storage().data_ptr()
            and part.storage_offset() == q_BHTD.storage_offset() + index * C
            and all(size == 1 or found == wanted for size, found, wanted in strides)
        )

    if all(in_place(*each) for each in enumerate(parts_BHTD)):
        return q_BHTD.as_strided((B, T, 3, H, D), (3 * T * C, 3 * C, C, D, 1))
    return torch.stack([part.transpose(1, 2) for part in parts_BHTD], 2)


@inner
def attention(
    q_BHTD: Tensor, k_BHTD: Tensor, v_BHTD: Tensor,
    positions_BT: Tensor | None = None, seeds_BH: Tensor | None = None, dropout: float = 0.0,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The output as (B, T, H, D), and each query's log-sum-exp, which backward needs."""
    (B, H, T, D), kernels = q_BHTD.shape, Server(q_BHTD)
    out_BTHD, lse_BHT = kernels.empty(B, T, H, D), kernels.empty(B, H, T, wide=True)
    if out_BTHD.numel():
        kernels.attention_forward(
            out_BTHD, lse_BHT, kernels.take(_packed(q_BHTD, k_BHTD, v_BHTD)),
            positions_BT=positions_BT, seeds_BH=seeds_BH, dropout=dropout,
        )  # fmt: skip
    return out_BTHD.to(q_BHTD.dtype), lse_BHT


@attention.register_fake
def _(q_BHTD: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    B, H, T, D = q_BHTD.shape
    return q_BHTD.new_empty(B, T, H, D), q_BHTD.new_empty(B, H, T, dtype=wide_type(q_BHTD.dtype))


def _packed_shape(q_BHTD: Tensor, k_BHTD: Tensor) -> tuple[int, ...]:
    B, H, T, D = k_BHTD.shape
    return B, T, 3 if q_BHTD.shape[1] == H else q_BHTD.shape[1] // H + 2, H, D


@inner
def attention_backward(
    dout_BTHD: Tensor, out_BTHD: Tensor, lse_BHT: Tensor,
    q_BHTD: Tensor, k_BHTD: Tensor, v_BHTD: Tensor,
    positions_BT: Tensor | None = None, seeds_BH: Tensor | None = None, dropout: float = 0.0,
) -> Tensor:  # fmt: skip
    """All three gradients, packed."""
    kernels = Server(q_BHTD)
    dqkv_BT3HD = kernels.empty(*_packed_shape(q_BHTD, k_BHTD))
    if dqkv_BT3HD.numel():
        kernels.attention_backward(
            dqkv_BT3HD, None, kernels.take(dout_BTHD), kernels.take(out_BTHD),
            kernels.take(lse_BHT, wide=True), kernels.take(_packed(q_BHTD, k_BHTD, v_BHTD)),
            accumulate=False, positions_BT=positions_BT, seeds_BH=seeds_BH, dropout=dropout,
        )  # fmt: skip
    return dqkv_BT3HD.to(q_BHTD.dtype)


@attention_backward.register_fake
def _(
    dout_BTHD: Tensor, out_BTHD: Tensor, lse_BHT: Tensor, q_BHTD: Tensor, k_BHTD: Tensor, *_: Any
) -> Tensor:
    return out_BTHD.new_empty(_packed_shape(q_BHTD, k_BHTD))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.dropout = inputs
    ctx.save_for_backward(*output, *tensors)
    ctx.mark_non_differentiable(output[1])


def _backward(ctx: Any, dout_BTHD: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    dqkv_BT3HD = attention_backward(dout_BTHD, *ctx.saved_tensors, ctx.dropout)
    dqkv_BH3TD = dqkv_BT3HD.permute(0, 3, 2, 1, 4)
    dq_BHTD = dqkv_BH3TD[:, :, :-2].flatten(1, 2)
    return dq_BHTD, dqkv_BH3TD[:, :, -2], dqkv_BH3TD[:, :, -1], None, None, None


attention.register_autograd(_backward, setup_context=_save)
