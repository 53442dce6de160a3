"""A LoRA adapter beside a frozen linear layer. `lora.py` says which layers have one."""

from gpt2._backend.interface import Array
from gpt2._model.layer_setup import LayerSetup
from gpt2._model.lora import Part


class Adapter:
    """out += low @ B.T, where low = scale * x @ A.T has R columns, and R is LoRA's rank."""

    def __init__(self, part: Part, scale: float, setup: LayerSetup) -> None:
        self.kernels, self.ranks = setup.backend.kernels, setup.ranks
        self.outputs, self.scale = part.rows, scale
        self.a = setup.parameters[f"{part.name}.lora_A"]
        self.b = setup.parameters[f"{part.name}.lora_B"]
        role, R = part.name.split(".", 2)[2], len(self.a.value)
        self.low_NR = setup.buffers.activation(f"{role} low", "costly", setup.N, R)
        self.dlow_NR = setup.buffers.backward_scratch(f"{role} dlow", setup.N, R)

    def project_down(self, x: Array) -> None:
        self.kernels.linear_forward(self.low_NR, x, self.a.value)
        self.low_NR *= self.scale

    def forward(self, out: Array, x: Array) -> None:
        self.project_down(x)
        self.kernels.linear_add(out[:, self.outputs], self.low_NR, self.b.value)

    def backward_input(self, dx: Array, dout: Array) -> None:
        """Add to `dx`."""
        self.kernels.linear_backward_input(self.dlow_NR, dout[:, self.outputs], self.b.value)
        self.dlow_NR *= self.scale
        self.kernels.linear_add(dx, self.dlow_NR, self.a.value.T)

    def backward_weight(self, dout: Array, x: Array, accumulate: bool) -> None:
        """This comes after `backward_input`."""
        # One of A and B is whole on each tensor-parallel rank, and needs all the ranks' results.
        self.ranks.sum(self.dlow_NR if self.a.spec.axis is None else self.low_NR)
        backward_weight = self.kernels.linear_backward_weight
        backward_weight(self.b.grad, dout[:, self.outputs], self.low_NR, accumulate=accumulate)
        backward_weight(self.a.grad, self.dlow_NR, x, accumulate=accumulate)


def adapters_of(layer: str, setup: LayerSetup) -> list[Adapter]:
    lora = setup.additions.lora
    if lora is None:
        return []
    parts = lora.adapted_parts(setup.parameters[f"{layer}.weight"].spec, setup.config)
    return [Adapter(part, lora.scale, setup) for part in parts]
