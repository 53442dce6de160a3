"""Attention through PyTorch, for cards such as the T4 on which Triton has no matrix instructions.

Backward repeats the forward pass under autograd, so nothing is kept between the two, and `lse` is
left unwritten. PyTorch does not promise that this backward is deterministic.
"""

import torch
from torch import Tensor
from torch.nn import functional


def _attend(qkv_BT3HD: Tensor) -> Tensor:
    head_size = qkv_BT3HD.shape[-1]
    if head_size % 8:  # or PyTorch would fall back on a kernel that stores all the scores
        qkv_BT3HD = functional.pad(qkv_BT3HD, (0, -head_size % 8))
    *queries, k, v = qkv_BT3HD.permute(2, 0, 3, 1, 4)
    outs_BTHD = [
        functional.scaled_dot_product_attention(q, k, v, is_causal=True, scale=head_size**-0.5)
        .narrow(-1, 0, head_size)
        .transpose(1, 2)
        for q in queries
    ]
    return outs_BTHD[0] if len(queries) == 1 else torch.stack(outs_BTHD, 3).flatten(2, 3)


def forward(out_BTHD: Tensor, qkv_BT3HD: Tensor) -> None:
    out_BTHD.copy_(_attend(qkv_BT3HD))


def backward(
    dqkv_BT3HD: Tensor, dbias_3HD: Tensor | None, dout_BTHD: Tensor, qkv_BT3HD: Tensor,
    accumulate: bool,
) -> None:  # fmt: skip
    pull_back = torch.func.vjp(_attend, qkv_BT3HD)[1]  # plain autograd is off inside an operator
    dqkv_BT3HD.copy_(pull_back(dout_BTHD)[0])
    if dbias_3HD is not None:
        sums_3HD = dqkv_BT3HD.sum((0, 1), dtype=torch.float32)
        (dbias_3HD.add_ if accumulate else dbias_3HD.copy_)(sums_3HD)
