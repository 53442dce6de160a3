"""The same model, arranged so that its norms move a third fewer bytes. A first reading can skip it.

A norm of `layers.py` makes nine passes over arrays the size of the stream, forward and backward.
Here it makes six, by three changes:

1. A projection adds its product to the stream itself, so no branch is stored and read again. The
   projections' biases pile up in one vector, the offset, which each norm adds as it reads.
2. The norm keeps its normalised rows for backward, and not its input.
3. Its weight and bias are folded into the linear layer that follows, so those same rows are that
   layer's input, and backward need not write them again.

Folding costs passes over the weights in each micro-batch, so it can pay only where that has many
rows. `python -m gpt2.tune` times both arrangements, and a run uses this one only where it has won.
"""

from gpt2._backend.interface import Array
from gpt2._model.architecture import ModelConfig
from gpt2._model.layer_setup import LayerSetup
from gpt2._model.layers import (
    MLPS,
    Attention,
    Linear,
    Norm,
    Stream,
    grad_of,
    value_of,
)
from gpt2._model.model import Model
from gpt2._model.parameters import Parameter
from gpt2._model.spec import Spec
from gpt2._model.transformer import Block, Transformer
from gpt2._ranks.mesh import Mesh
from gpt2._settings import Recompute


def can_fold(config: ModelConfig, mesh: Mesh, recompute: Recompute) -> bool:
    """One stream is overwritten all along, so no block can be repeated or have two readers."""
    return not (mesh.replica.size > 1 or recompute == "block" or config.parallel_residual)


def is_worth_folding(model: Model, rows: int, recompute: Recompute) -> bool:
    is_plain = model.parameters.trained == model.parameters.buckets and not model.additions.dropout
    if not is_plain or not can_fold(model.config, model.mesh, recompute):
        return False
    return model.backend.folds_norms(rows, model.config.n_embd, model.backend.dtype)


class BareNorm(Norm):
    """Normalises the stream plus its offset, and leaves its own weight and bias to `Folded`."""

    def __init__(self, name: str, setup: LayerSetup, stream_NC: Array) -> None:
        super().__init__(name, setup, stream_NC)
        self.out_NC = setup.buffers.activation("normalised", "costly", *stream_NC.shape)
        self.centre = setup.config.norm == "layernorm"

    def forward(self, stream: Stream) -> Array:
        self.kernels.normalize_forward(
            self.out_NC, self.rstd_N, stream.residual_NC, value_of(stream.bias),
            eps=self.eps, centre=self.centre,
        )  # fmt: skip
        return self.out_NC

    def backward(
        self, dstream_NC: Array, dout_NC: Array, added_bias: Parameter | None, accumulate: bool,
        *, add_to_stream: bool = True,
    ) -> None:  # fmt: skip
        self.kernels.normalize_backward(
            dstream_NC, grad_of(added_bias), dout_NC, self.out_NC, self.rstd_N,
            centre=self.centre, accumulate=accumulate,
        )  # fmt: skip


class Folded(Linear):
    """A linear layer whose `weight` and `bias` are the plain one's, with a norm's folded in."""

    def __init__(self, plain: Linear, norm: Norm, setup: LayerSetup) -> None:
        self.kernels, self.plain, self.norm = plain.kernels, plain, norm
        self.adapters = []
        buffers, spec = setup.buffers, plain.weight.spec
        self.weight = Parameter(
            spec,
            buffers.activation("folded weight", "costly", *spec.shape),
            buffers.scratch("dfolded weight", *spec.shape, float32=True),
        )
        self.bias = None
        if plain.bias is not None or norm.bias is not None:
            self.bias = Parameter(
                Spec(f"the bias of {spec.name}", spec.shape[:1]),
                buffers.activation("folded bias", "costly", spec.shape[0]),
                buffers.activation("dfolded bias", "costly", spec.shape[0], float32=True),
            )

    def fold(self) -> None:
        plain, norm = self.plain, self.norm
        self.kernels.fold_forward(
            self.weight.value, value_of(self.bias), plain.weight.value, value_of(plain.bias),
            norm.weight.value, value_of(norm.bias),
        )  # fmt: skip

    def backward_weight(self, dout: Array, x: Array, accumulate: bool) -> None:
        """This comes last in a backward, so the folded bias has its gradient too."""
        super().backward_weight(dout, x, accumulate=False)
        plain, norm = self.plain, self.norm
        self.kernels.fold_backward(
            plain.weight.grad, grad_of(plain.bias), norm.weight.grad, grad_of(norm.bias),
            self.weight.grad, grad_of(self.bias), plain.weight.value,
            norm.weight.value, value_of(norm.bias), accumulate=accumulate,
        )  # fmt: skip
        if self.bias is not None:  # the next micro-batch adds to it
            self.kernels.clear(self.bias.grad)


class FoldedBlock(Block):
    """A block whose forward adds to the stream in place. Its backward is the usual one."""

    def __init__(self, name: str, setup: LayerSetup) -> None:
        config, buffers, C = setup.config, setup.buffers, setup.config.n_embd
        self.name, self.kernels = name, setup.backend.kernels
        self.is_last = name == f"h.{config.n_layer - 1}"
        self.input_NC = buffers.scratch("stream", setup.N, C)
        ln_1, ln_2 = (BareNorm(f"{name}.ln_{n}", setup, self.input_NC) for n in (1, 2))
        self.attention = Attention(f"{name}.attn", setup, ln_1)
        self.mlp = MLPS[config.mlp](f"{name}.mlp", setup, ln_2)
        self.attention.qkv = self.qkv = Folded(self.attention.qkv, ln_1, setup)
        self.mlp.up = self.up = Folded(self.mlp.up, ln_2, setup)
        self.offsets_2C = buffers.activation("offsets", "costly", 2, C)

    def forward(self, stream: Stream) -> Stream:
        stream_NC, attention, mlp = self.input_NC, self.attention, self.mlp
        self.qkv.fold()
        attention.forward(stream, need_output=False)
        attended_NC = attention.attended_BTHD.reshape(len(stream_NC), -1)
        self.kernels.linear_add(stream_NC, attended_NC, attention.projection.weight.value)
        offset = self._sum(self.offsets_2C[0], stream.bias, attention.projection.bias)

        self.up.fold()
        mlp.forward(Stream(stream_NC, bias=offset), need_output=False)
        offset = self._sum(self.offsets_2C[1], offset, mlp.down.bias)
        if self.is_last:  # the final norm is the usual one, which takes a branch
            mlp.down.forward(mlp.branch_NC, mlp.hidden_NF, add_bias=False)
            return Stream(stream_NC, mlp.branch_NC, offset)
        self.kernels.linear_add(stream_NC, mlp.hidden_NF, mlp.down.weight.value)
        return Stream(stream_NC, bias=offset)

    def _sum(
        self, out_C: Array, offset: Parameter | None, bias: Parameter | None
    ) -> Parameter | None:
        """The offset with one more bias in it."""
        if offset is None or bias is None:
            return offset or bias
        self.kernels.add_branch(out_C[None], offset.value[None], bias.value[None], None)
        return Parameter(bias.spec, out_C, grad=None)


def folded_transformer(setup: LayerSetup) -> Transformer:
    return Transformer(setup, FoldedBlock)
