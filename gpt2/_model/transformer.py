"""The whole model: an embedding, a stack of blocks, and a head. The layers are in `layers.py`.

The last functions count a model's parameters and FLOPs.
"""

import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from numpy.typing import NDArray

from gpt2._backend.interface import Array
from gpt2._data.batch import Batch
from gpt2._model.architecture import ModelConfig
from gpt2._model.head import Head, SkippingHead
from gpt2._model.layer_setup import LayerSetup
from gpt2._model.layers import MLP, MLPS, Attention, BranchEnd, Embedding, Norm, Stream, grad_of
from gpt2._model.lora import Lora
from gpt2._model.shared_prompts import PromptCopies, SharedPromptAttention
from gpt2._model.spec import Layout, Spec
from gpt2._model.token_rows import EmbeddingWithRows

MakeAttention = Callable[[str, LayerSetup, Norm], Attention]


class Block:
    """GPT-2's block: x = x + attention(x), and then x = x + mlp(x)."""

    @staticmethod
    def declare(name: str, config: ModelConfig) -> list[Spec]:
        return [
            *Attention.declare(f"{name}.attn", config),
            *MLPS[config.mlp].declare(f"{name}.mlp", config),
            *Norm.declare(f"{name}.ln_1", config),
            *Norm.declare(f"{name}.ln_2", config),
        ]

    def __init__(self, name: str, setup: LayerSetup, attention: MakeAttention) -> None:
        self.name = name
        N, C = setup.N, setup.config.n_embd
        # Every other activation of the block can be computed again from its input.
        self.input_NC = setup.buffers.activation("block input", "checkpoint", N, C)
        ln_1 = Norm(f"{name}.ln_1", setup, self.input_NC)
        ln_2 = Norm(f"{name}.ln_2", setup, self._mlp_input(setup))
        self.attention = attention(f"{name}.attn", setup, ln_1)
        self.mlp = MLPS[setup.config.mlp](f"{name}.mlp", setup, ln_2)

    def _mlp_input(self, setup: LayerSetup) -> Array:
        return setup.buffers.activation("mlp input", "costly", *self.input_NC.shape)

    def forward(self, stream: Stream) -> Stream:
        stream = self.attention.forward(stream)
        return self.mlp.forward(stream)

    def backward(self, dstream_NC: Array, accumulate: bool) -> None:
        """Turn the gradient of the stream after this block into that before it, in place.

        The gradient of a sum is that of each of its terms, so `dstream_NC` is also each branch's.
        """
        self.mlp.backward(dstream_NC, dstream_NC, accumulate)
        self.attention.backward(dstream_NC, dstream_NC, accumulate)

    def recompute(self) -> None:
        """Fill the activations again, for `--recompute block`."""
        stream = self.attention.forward(Stream(self.input_NC))
        self.mlp.forward(stream, need_output=False)


class ParallelBlock(Block):
    """GPT-NeoX's block, in which both branches read one input: x = x + attention(x) + mlp(x)."""

    def __init__(self, name: str, setup: LayerSetup, attention: MakeAttention) -> None:
        super().__init__(name, setup, attention)
        self.kernels = setup.backend.kernels
        self.with_attention_NC = setup.buffers.scratch("parallel", *self.input_NC.shape)
        self.doutput_NC = setup.buffers.backward_scratch("parallel", *self.input_NC.shape)

    def _mlp_input(self, setup: LayerSetup) -> Array:
        return self.input_NC

    def forward(self, stream: Stream) -> Stream:
        # A norm can add only one branch, so attention's is added at once.
        self.attention.forward(stream).add_into(self.with_attention_NC, self.kernels)
        with_mlp = self.mlp.forward(Stream(self.input_NC))
        return self.mlp.end.forward(self.with_attention_NC, with_mlp.branch_NC)

    def backward(self, dstream_NC: Array, accumulate: bool) -> None:
        self.doutput_NC[...] = dstream_NC  # both branches start from it, while dstream_NC changes
        self.mlp.backward(dstream_NC, self.doutput_NC, accumulate)
        self.attention.backward(dstream_NC, self.doutput_NC, accumulate)

    def recompute(self) -> None:
        self.attention.forward(Stream(self.input_NC), need_output=False)
        self.mlp.forward(Stream(self.input_NC), need_output=False)


class NormedBranchEnd(BranchEnd):
    """stream = residual + dropout(norm(branch + bias)). It takes the place of a layer's `end`."""

    def __init__(self, name: str, layer: Attention | MLP, setup: LayerSetup) -> None:
        self.kernels, self.plain_end, buffers = setup.backend.kernels, layer.end, setup.buffers
        self.bias, self.plain_end.bias = self.plain_end.bias, None
        N, C, role = setup.N, setup.config.n_embd, name.rpartition(".")[2]
        # The norm's backward needs its input, so the layer now writes its branch to an activation.
        layer.branch_NC = buffers.activation(f"{role} input", "costly", N, C)
        self.norm = Norm(name, setup, layer.branch_NC)
        self.norm.out_NC = buffers.scratch("branch", N, C)
        self.dbranch_NC = buffers.backward_scratch("dbranch before its norm", N, C)

    def forward(self, residual_NC: Array, branch_NC: Array) -> Stream:
        if self.bias is not None:
            branch_NC += self.bias.value
        return self.plain_end.forward(residual_NC, self.norm.forward(Stream(branch_NC)))

    def backward(self, dstream_NC: Array, accumulate: bool) -> Array:
        dnormed_NC = self.plain_end.backward(dstream_NC, accumulate)
        self.norm.backward(
            self.dbranch_NC, dnormed_NC, accumulate, need_output=False, add_to_stream=False
        )
        if (dbias_C := grad_of(self.bias)) is not None:
            self.kernels.bias_backward(dbias_C, self.dbranch_NC, accumulate=accumulate)
        return self.dbranch_NC


class SandwichBlock(Block):
    """Gemma's block, with a norm on both sides of each branch: x = x + norm(attention(x))."""

    @staticmethod
    def declare(name: str, config: ModelConfig) -> list[Spec]:
        return [
            *Block.declare(name, config),
            *Norm.declare(f"{name}.ln_1_post", config),
            *Norm.declare(f"{name}.ln_2_post", config),
        ]

    def __init__(self, name: str, setup: LayerSetup, attention: MakeAttention) -> None:
        super().__init__(name, setup, attention)
        self.attention.end = NormedBranchEnd(f"{name}.ln_1_post", self.attention, setup)
        self.mlp.end = NormedBranchEnd(f"{name}.ln_2_post", self.mlp, setup)

    def recompute(self) -> None:
        self.forward(Stream(self.input_NC))


def _kind_of_block(config: ModelConfig) -> type[Block]:
    if config.branch_norms:
        return SandwichBlock
    return ParallelBlock if config.parallel_residual else Block


class Reducer:
    """All-reduces the gradients over the data-parallel ranks while the backward pass goes on.

    On one device there is nothing to sum, so this base class does nothing. The one for several
    ranks is in `_parallel/reducing.py`.
    """

    def after_head(self) -> None:
        """Called when the head's gradients are complete."""

    def after_block(self, name: str) -> None:
        """Called when this block's gradients are complete."""

    def embedding_backward(self, embedding: Embedding, dout_NC: Array, accumulate: bool) -> None:
        """Go back through the embedding. Several ranks may defer its tokens' gradient."""
        embedding.backward(dout_NC, accumulate)

    def finish(self) -> None:
        """Wait until every gradient has been summed."""

    def seconds_waited(self) -> list[float]:
        """How long `finish` kept the device waiting in each of the latest steps."""
        return []


NO_REDUCER = Reducer()


class Transformer:
    """The model for batches of one shape. `Model.build` makes one.

    Only the uploads touch the host, so a GPU can replay each of the other methods as a graph.
    """

    @staticmethod
    def declare(config: ModelConfig, lora: Lora | None = None) -> Layout:
        """Every parameter, by module. The names are those of Hugging Face's GPT-2."""
        layout = {"wte": Embedding.declare_tokens("wte", config)}
        if not config.rotary_pairs:
            layout["wpe"] = Embedding.declare_positions("wpe", config)
        for layer in range(config.n_layer):
            layout[f"h.{layer}"] = _kind_of_block(config).declare(f"h.{layer}", config)
        layout["ln_f"] = Norm.declare("ln_f", config)
        if not config.tied_head:
            layout["lm_head"] = Embedding.declare_tokens("lm_head", config)
        if lora is not None:
            layout = {name: specs + lora.specs(specs, config) for name, specs in layout.items()}
        return layout

    def __init__(self, setup: LayerSetup) -> None:
        self.setup, config = setup, setup.config
        self.embedding = self._make_embedding()
        is_first_stage = isinstance(self.embedding, Embedding)
        self._embedding_factor = config.embedding_factor if is_first_stage else 1
        kind = _kind_of_block(config)
        attention: MakeAttention = Attention
        self._prompt_copies = None
        if setup.additions.row_growth > 1 and setup.trains:
            self._prompt_copies = PromptCopies(setup)
            attention = partial(SharedPromptAttention, copies=self._prompt_copies)
        self.blocks = [kind(f"h.{layer}", setup, attention) for layer in self._layers()]
        self.head = self._make_head()
        self.dstream_NC = setup.buffers.backward_scratch("dstream", setup.N, config.n_embd)
        # Under `--recompute` the blocks share buffers. These still hold the activations of the
        # last block, which therefore needs no recomputation.
        self.block_with_activations: Block | None = self.blocks[-1]

    # A stage of a pipeline has only some of the parts, and overrides these three methods.

    def _make_embedding(self) -> Embedding:
        tokens = self.setup.additions.trained_tokens
        return EmbeddingWithRows(self.setup, tokens) if tokens else Embedding(self.setup)

    def _layers(self) -> Iterable[int]:
        return range(self.setup.config.n_layer)

    def _make_head(self) -> Head:
        return SkippingHead(self.setup) if self.setup.trains else Head(self.setup)

    @property
    def head_launches(self) -> tuple[int, bool]:
        """What picks the loss's graph: how many tokens it takes, and whether they have weights."""
        return self.head.rows_computed, self.head.is_weighted

    def set_tokens(self, tokens_BT: NDArray[Any], positions_BT: NDArray[Any] | None = None) -> None:
        """Upload inputs with no targets, for a pass that computes no loss."""
        self.setup.masks.set_positions(positions_BT)
        self.embedding.set_tokens(tokens_BT)

    def set_batch(self, batch: Batch) -> None:
        self.setup.masks.set_batch(batch)
        if self._prompt_copies is not None:
            assert batch.positions_BT is not None
            self._prompt_copies.set_positions(batch.positions_BT)
        self.embedding.set_tokens(batch.inputs_BT)
        self.head.set_targets(batch.targets_BT)
        self.set_weights(batch.weights_BT)

    def set_weights(self, weights_BT: NDArray[Any] | None) -> None:
        self.head.set_weights(weights_BT)

    def forward(self) -> None:
        """Go from the tokens to the output of the final norm."""
        stream = self.embedding.forward(self.blocks[0].input_NC)
        self._scale_embedding(stream.residual_NC)
        for block in self.blocks:
            self.setup.parameters.wait_for(block.name)
            stream = block.forward(stream)
        self.head.forward(stream)

    def losses(self) -> Array:
        """Each token's loss, where no backward pass follows."""
        return self.head.losses()

    def loss_and_head_backward(self, dloss_1: Array, accumulate: bool) -> Array:
        """Return each token's loss, and begin the backward pass by going back through the head."""
        return self.head.losses_and_backward(self.dstream_NC, dloss_1, accumulate)

    def backward(self, accumulate: bool, reducer: Reducer = NO_REDUCER) -> None:
        """Go on from the head, back through the blocks and the embedding."""
        reducer.after_head()
        for block in reversed(self.blocks):
            if block.name not in self.setup.needs_backward:
                return
            if block is not self.block_with_activations:
                self._recompute(block)
            block.backward(self.dstream_NC, accumulate)
            reducer.after_block(block.name)
        if "embedding" in self.setup.needs_backward:
            self._scale_embedding(self.dstream_NC)
            reducer.embedding_backward(self.embedding, self.dstream_NC, accumulate)

    def _scale_embedding(self, x_NC: Array) -> None:
        """Gemma and Granite multiply the embedding's output by a constant, and so its gradient."""
        if self._embedding_factor != 1:
            x_NC *= self._embedding_factor

    def _recompute(self, block: Block) -> None:
        """Fill those of the block's activations again that `--recompute` has not kept."""
        if self.setup.buffers.recompute == "block":
            block.recompute()
        elif self.setup.buffers.recompute == "cheap":
            block.attention.recompute_cheap()
            block.mlp.recompute_cheap()


def specs(config: ModelConfig) -> list[Spec]:
    """The declaration of every parameter."""
    return [spec for module in Transformer.declare(config).values() for spec in module]


def parameter_count(config: ModelConfig) -> int:
    """How many numbers the model learns. Padding does not count."""
    return sum(math.prod(spec.shape) for spec in specs(config))


def flops_per_token(config: ModelConfig, seq_len: int) -> int:
    """A training step's FLOPs as llm.c counts them: 6 a parameter, and attention's products.

    A token embedding that is only looked up, and is not also the head, does not count.
    """
    counted = [spec for spec in specs(config) if config.tied_head or spec.name != "wte.weight"]
    padded = sum(math.prod(spec.padded_shape) for spec in counted)
    seen = sum(min(config.window_of(layer) or seq_len, seq_len) for layer in range(config.n_layer))
    return 6 * padded + 6 * config.n_head * config.head_dim * seen
