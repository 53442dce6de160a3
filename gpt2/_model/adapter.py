"""The LoRA adapters beside a frozen linear layer. `lora.py` says which layers have them."""

from typing import Protocol

from gpt2._backend.interface import Array
from gpt2._model.layer_setup import LayerSetup
from gpt2._model.lora import Part


class LinearAddition(Protocol):
    """Something that is trained, and added to a frozen linear layer's output."""

    def project_down(self, x: Array) -> None: ...
    def forward(self, out: Array, x: Array) -> None: ...
    def backward_input(self, dx: Array, dout: Array) -> None: ...
    def backward_weight(self, dout: Array, x: Array, accumulate: bool) -> None: ...


class Adapters:
    """out += low @ B.T, where low = scale * x @ A.T has as many columns as LoRA's rank.

    Queries, keys and values may each have an adapter on the same input. Their A matrices lie one
    after the other in memory, so one product with the joined matrix gives all their `low`s.
    """

    def __init__(self, parts: list[Part], scale: float, setup: LayerSetup) -> None:
        self.kernels, self.ranks, self.scale = setup.backend.kernels, setup.ranks, scale
        self.a = setup.parameters.joined([f"{part.name}.lora_A" for part in parts])
        role, R = parts[0].name.split(".", 2)[2], len(self.a.value)
        self.low_NR = setup.buffers.activation(f"{role} low", "costly", setup.N, R)
        self.dlow_NR = setup.buffers.backward_scratch(f"{role} dlow", setup.N, R)

        # Each adapter's B, its columns of `low`, and its columns of the layer's output.
        rank = R // len(parts)
        self.parts = [
            (setup.parameters[f"{part.name}.lora_B"], slice(i * rank, (i + 1) * rank), part.rows)
            for i, part in enumerate(parts)
        ]

    def project_down(self, x: Array) -> None:
        self.kernels.linear_forward(self.low_NR, x, self.a.value, scale=self.scale)

    def forward(self, out: Array, x: Array) -> None:
        self.project_down(x)
        for b, lows, outputs in self.parts:
            self.kernels.linear_add(out[:, outputs], self.low_NR[:, lows], b.value)

    def backward_input(self, dx: Array, dout: Array) -> None:
        """dx += dlow @ A, where dlow = scale * dout @ B."""
        for b, lows, outputs in self.parts:
            self.kernels.linear_forward(
                self.dlow_NR[:, lows], dout[:, outputs], b.value.T, scale=self.scale
            )
        self.kernels.linear_add(dx, self.dlow_NR, self.a.value.T)

    def backward_weight(self, dout: Array, x: Array, accumulate: bool) -> None:
        """dB = dout.T @ low, and dA = dlow.T @ x. Call it after `backward_input`."""
        # One of A and B is whole on each tensor-parallel rank, and needs all the ranks' results.
        self.ranks.sum(self.dlow_NR if self.a.spec.axis is None else self.low_NR)
        backward_weight = self.kernels.linear_backward_weight
        for b, lows, outputs in self.parts:
            backward_weight(b.grad, dout[:, outputs], self.low_NR[:, lows], accumulate=accumulate)
        backward_weight(self.a.grad, self.dlow_NR, x, accumulate=accumulate)


def adapters_of(layer: str, setup: LayerSetup) -> LinearAddition | None:
    lora = setup.additions.lora
    if lora is None:
        return None
    parts = lora.adapted_parts(setup.parameters[f"{layer}.weight"].spec, setup.config)
    return Adapters(parts, lora.scale, setup) if parts else None
