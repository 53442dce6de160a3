"""The whole model: an embedding, a stack of blocks, and a head. The layers are in `layers.py`."""

from collections.abc import Iterable
from typing import Any, Protocol

from numpy.typing import NDArray

from gpt2._backend.interface import Array
from gpt2._data.batch import Batch
from gpt2._model.architecture import ModelConfig
from gpt2._model.head import Head
from gpt2._model.layer_setup import LayerSetup
from gpt2._model.layers import MLPS, Attention, Embedding, Norm, Stream
from gpt2._model.lora import Lora
from gpt2._model.parameters import Parameter
from gpt2._model.spec import Layout, Spec


class TokenGradients(Protocol):
    def put(self, dout_NC: Array, tokens_BT: Array) -> None: ...


class Reducer(Protocol):
    """Sends gradients to other ranks while backward goes on. See `_parallel/reducing.py`."""

    def start(self, *modules: str) -> None:
        """Backward calls it as soon as these modules' gradients are complete."""

    def finish(self) -> None:
        """Wait until every gradient has been summed over all ranks."""

    def seconds_waited(self) -> list[float]:
        """How long `finish` kept the device waiting in each of the latest steps."""

    @property
    def tokens(self) -> TokenGradients | None:
        """If there is one, it adds the tokens' part to the embedding's gradient, after the sum."""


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

    def __init__(self, name: str, setup: LayerSetup) -> None:
        self.name = name
        N, C = setup.N, setup.config.n_embd
        # All else in the block can be computed again from its input.
        self.input_NC = setup.buffers.activation("block input", "checkpoint", N, C)
        ln_1 = Norm(f"{name}.ln_1", setup, self.input_NC)
        ln_2 = Norm(f"{name}.ln_2", setup, self._mlp_input(setup))
        self.attention = Attention(f"{name}.attn", setup, ln_1)
        self.mlp = MLPS[setup.config.mlp](f"{name}.mlp", setup, ln_2)

    def _mlp_input(self, setup: LayerSetup) -> Array:
        return setup.buffers.activation("mlp input", "costly", *self.input_NC.shape)

    def forward(self, stream: Stream) -> Stream:
        stream = self.attention.forward(stream)
        return self.mlp.forward(stream)

    def backward(self, dstream_NC: Array, added_bias: Parameter | None, accumulate: bool) -> None:
        """Turn the gradient of the stream after this block into that before it, in place.

        The gradient of a sum is that of each of its terms, so `dstream_NC` is also each branch's.
        The MLP's norm added attention's last bias, so that is where the bias gets its gradient.
        """
        self.mlp.backward(dstream_NC, dstream_NC, self.attention.end.bias_left_to_norm, accumulate)
        self.attention.backward(dstream_NC, dstream_NC, added_bias, accumulate)

    def recompute(self) -> None:
        """Fill the activations again, for `--recompute block`."""
        stream = self.attention.forward(Stream(self.input_NC))
        self.mlp.forward(stream, need_output=False)


class ParallelBlock(Block):
    """GPT-NeoX's other block, in which both read the same input: x = x + attention(x) + mlp(x)."""

    def __init__(self, name: str, setup: LayerSetup) -> None:
        super().__init__(name, setup)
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

    def backward(self, dstream_NC: Array, added_bias: Parameter | None, accumulate: bool) -> None:
        self.doutput_NC[...] = dstream_NC  # both branches start from it, while dstream_NC changes
        self.mlp.backward(dstream_NC, self.doutput_NC, None, accumulate)
        self.attention.end.backward_bias(self.doutput_NC, accumulate)
        self.attention.backward(dstream_NC, self.doutput_NC, added_bias, accumulate)

    def recompute(self) -> None:
        self.attention.forward(Stream(self.input_NC), need_output=False)
        self.mlp.forward(Stream(self.input_NC), need_output=False)


class Blocks:
    """Several blocks, one after the other."""

    def __init__(self, layers: Iterable[int], setup: LayerSetup) -> None:
        kind = ParallelBlock if setup.config.parallel_residual else Block
        self.blocks = [kind(f"h.{layer}", setup) for layer in layers]
        self.recompute, self.parameters = setup.buffers.recompute, setup.parameters
        self.input_NC = self.blocks[0].input_NC
        self.end = self.blocks[-1].mlp.end  # its branch is still to be added to the output

    def forward(self, stream: Stream) -> Stream:
        for block in self.blocks:
            self.parameters.wait_for(block.name)
            stream = block.forward(stream)
        return stream

    def backward(
        self, dstream_NC: Array, accumulate: bool, reducer: Reducer | None,
        *, right_after_forward: bool = True, down_to: int = 0,
    ) -> None:  # fmt: skip
        """Turn the gradient of the output into that of the input, in place.

        Under `--recompute` the blocks share buffers, so each must fill them again in its turn.
        Only the last block need not, if no other forward pass has run since its own.
        """
        for index, block in reversed(list(enumerate(self.blocks))[down_to:]):
            was_overwritten = block is not self.blocks[-1] or not right_after_forward
            if was_overwritten and self.recompute == "cheap":
                block.attention.recompute_cheap()
                if block.mlp.down.needs_input:
                    block.mlp.recompute_cheap()
            elif was_overwritten and self.recompute == "block":
                block.recompute()

            added_bias = self.blocks[index - 1].mlp.end.bias_left_to_norm if index > 0 else None
            block.backward(dstream_NC, added_bias, accumulate)
            if reducer is not None:
                reducer.start(block.name)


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
            layout[f"h.{layer}"] = Block.declare(f"h.{layer}", config)
            if lora is not None:
                layout[f"h.{layer}"] += lora.specs(layout[f"h.{layer}"], config)
        layout["ln_f"] = Norm.declare("ln_f", config)
        if not config.tied_head:
            layout["lm_head"] = Embedding.declare_tokens("lm_head", config)
        return layout

    def __init__(self, setup: LayerSetup) -> None:
        self.config, self.masks = setup.config, setup.masks
        self.embedding = Embedding(setup)
        self.blocks = Blocks(range(self.config.n_layer), setup)
        self.head = Head(setup)
        self.dstream_NC = setup.buffers.backward_scratch("dstream", setup.N, self.config.n_embd)

        # Backward need not go below the first layer that is trained.
        trained = {bucket.module for bucket in setup.parameters.trained}
        self._trains_embedding = not trained.isdisjoint({"wte", "wpe"})
        is_trained = [self._trains_embedding or x.name in trained for x in self.blocks.blocks]
        self._first_trained = [*is_trained, True].index(True)

    @property
    def head_rows(self) -> int:
        """The launches of the loss depend on it."""
        return self.head.rows_computed

    def set_tokens(self, tokens_BT: NDArray[Any]) -> None:
        """Upload inputs with no targets, for a pass that computes no loss."""
        self.embedding.set_tokens(tokens_BT)

    def set_batch(self, batch: Batch) -> None:
        self.masks.set_batch(batch)
        self.embedding.set_tokens(batch.inputs_BT)
        self.head.set_targets(batch.targets_BT)

    def forward(self) -> None:
        """Go from the tokens to the output of the final norm."""
        stream = self.embedding.forward(self.blocks.input_NC)
        stream = self.blocks.forward(stream)
        self.head.forward(stream)

    def losses(self) -> Array:
        """Each token's loss, where no backward pass follows."""
        return self.head.losses()

    def loss_and_head_backward(self, dloss_1: Array, accumulate: bool) -> Array:
        """Return each token's loss, and begin the backward pass by going back through the head."""
        added_bias = self.blocks.end.bias_left_to_norm
        return self.head.losses_and_backward(self.dstream_NC, dloss_1, added_bias, accumulate)

    def backward(self, accumulate: bool, reducer: Reducer | None = None) -> None:
        """Go on from the head, back through the blocks and the embedding."""
        hand_over = None
        if reducer is not None and reducer.tokens is not None:
            hand_over = reducer.tokens.put
            reducer.start("ln_f", "wte")
        elif reducer is not None:
            reducer.start("ln_f", "lm_head")
        self.blocks.backward(self.dstream_NC, accumulate, reducer, down_to=self._first_trained)
        if self._trains_embedding:
            self.embedding.backward(
                self.dstream_NC, accumulate,
                shared_with_head=self.config.tied_head, hand_over=hand_over,
            )  # fmt: skip
