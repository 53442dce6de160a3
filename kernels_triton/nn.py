"""The operators as modules. The norms have the arguments and the `state_dict` of PyTorch's."""

import torch
from torch import Tensor

from kernels_triton import ops

__all__ = ["LayerNorm", "RMSNorm", "Rotary", "SwiGLU"]


class LayerNorm(torch.nn.LayerNorm):
    """`torch.nn.LayerNorm`, on `ops.layer_norm`."""

    def forward(self, input: Tensor) -> Tensor:
        weight = input.new_ones(self.normalized_shape) if self.weight is None else self.weight
        return ops.layer_norm(input, weight, self.bias, self.eps)


class RMSNorm(torch.nn.RMSNorm):
    """`torch.nn.RMSNorm`, on `ops.rms_norm`."""

    def forward(self, x: Tensor) -> Tensor:
        weight = x.new_ones(self.normalized_shape) if self.weight is None else self.weight
        return ops.rms_norm(x, weight, self.eps)


class SwiGLU(torch.nn.Module):
    """The activation of Llama's MLP, on the outputs of its two first linear layers."""

    def forward(self, gate: Tensor, up: Tensor) -> Tensor:
        return ops.swiglu(gate, up)


class Rotary(torch.nn.Module):
    """Rotary positions on the first `size` elements of each head. It has no state."""

    def __init__(self, size: int, base: float = 10000.0) -> None:
        super().__init__()
        if size < 2 or size % 2:
            raise ValueError(f"size must be even and at least 2, not {size}")
        self.size, self.base = size, base

    def forward(self, x: Tensor, positions: Tensor | None = None) -> Tensor:
        """`x` is (batch, heads, time, head size), and any `positions` (time) or (batch, time)."""
        if positions is None:
            positions = torch.arange(x.shape[-2], device=x.device)
        steps = torch.arange(0, self.size, 2, dtype=torch.float32, device=x.device)
        angles = positions[..., None] * self.base ** -(steps / self.size)
        return ops.rotary(x, angles.cos(), angles.sin())
