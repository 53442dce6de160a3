"""Pipeline parallelism: each rank holds a stage, which is some of the model's blocks.

The first stage also has the embedding, and the last the head. Activations pass from each stage to
the next, and their gradients pass back. A stage is a Transformer whose missing ends are messages,
and its step is a Step that takes the micro-batches in another order.
"""

import dataclasses
from collections.abc import Iterable
from functools import partial
from typing import Any, Literal, cast

from numpy.typing import NDArray

from gpt2._backend.interface import Array
from gpt2._data.batch import Batch
from gpt2._model.head import Head
from gpt2._model.layer_setup import Cache, LayerSetup
from gpt2._model.layers import Embedding, Stream
from gpt2._model.model import Model
from gpt2._model.spec import Layout
from gpt2._model.transformer import NO_REDUCER, Reducer, Transformer
from gpt2._ranks.mesh import Mesh
from gpt2._train.optimizer import Optimizer
from gpt2._train.step import Loss, Step, StepShape
from gpt2.errors import UserError

# An array, and the stage that it is sent to or received from.
Message = tuple[Array, int]

# A pass, and the number of its micro-batch.
Move = tuple[Literal["forward", "backward"], int]


def in_flight(stage: int, stages: int, micro_batches: int) -> int:
    """How many micro-batches' activations a stage holds at once."""
    return min(stages - stage, micro_batches)


def one_forward_one_backward(stage: int, stages: int, micro_batches: int) -> list[Move]:
    """The order of a stage's work in a step, which is known as 1F1B.

    Forward passes fill the pipeline. From then on, each backward pass makes room for one more.
    """
    ahead = in_flight(stage, stages, micro_batches)
    moves: list[Move] = [("forward", index) for index in range(ahead)]
    for index in range(micro_batches):
        moves.append(("backward", index))
        if index + ahead < micro_batches:
            moves.append(("forward", index + ahead))
    return moves


class _FromEarlierStage:
    """Takes the embedding's place. The stream has already arrived in the first block's input."""

    def set_tokens(self, tokens_BT: NDArray[Any]) -> None:
        pass

    def forward(self, input_NC: Array) -> Stream:
        return Stream(input_NC)

    def backward(self, dout_NC: Array, accumulate: bool) -> None:
        pass


class _ToLaterStage:
    """Takes the head's place. It completes the stream in `output_NC`, which is then sent on."""

    def __init__(self, setup: LayerSetup, output_NC: Array) -> None:
        self._kernels, self._output_NC = setup.backend.kernels, output_NC

    def set_targets(self, targets_BT: NDArray[Any]) -> None:
        pass

    def set_weights(self, weights_BT: NDArray[Any] | None) -> None:
        pass

    def forward(self, stream: Stream) -> None:
        stream.add_into(self._output_NC, self._kernels)


class Stage(Transformer):
    """This rank's part of the model, with the activations of one micro-batch."""

    def __init__(self, mesh: Mesh, setup: LayerSetup) -> None:
        self.mesh, shape = mesh, (setup.N, setup.config.n_embd)
        self.output_NC = None if mesh.is_last else setup.buffers.scratch("output", *shape)
        super().__init__(setup)
        if not mesh.is_last:  # other micro-batches go forward before this one goes back
            self.block_with_activations = None
        if setup.trains:  # one micro-batch's gradient may be sent while another's is received
            self.dstream_NC = setup.buffers.activation("dstream", "checkpoint", *shape)

    def _make_embedding(self) -> Embedding:
        if not self.mesh.is_first:
            return cast(Embedding, _FromEarlierStage())
        embedding = super()._make_embedding()
        embedding.follows_tied_head = False  # the head has a copy of the matrix, on the last stage
        return embedding

    def _layers(self) -> Iterable[int]:
        return self.mesh.layers(self.setup.config.n_layer)

    def _make_head(self) -> Head:
        if self.mesh.is_last:
            return super()._make_head()
        return cast(Head, _ToLaterStage(self.setup, self.output_NC))

    def with_earlier(self, array: Array) -> list[Message]:
        """A message to or from the stage before this one, if there is such a stage."""
        return [] if self.mesh.is_first else [(array, self.mesh.pipeline.rank - 1)]

    def with_later(self, array: Array) -> list[Message]:
        """A message to or from the stage after this one, if there is such a stage."""
        return [] if self.mesh.is_last else [(array, self.mesh.pipeline.rank + 1)]

    def forward(self) -> None:
        """Run all the stages in turn, as validation and sampling do. Every stage calls it."""
        self.mesh.pipeline.exchange([], self.with_earlier(self.blocks[0].input_NC))
        super().forward()
        self.mesh.pipeline.exchange(self.with_later(self.output_NC), [])


class PipelinedModel(Model):
    """The weights of this rank's stage. A tied head is a copy of the first stage's embedding."""

    def _held_modules(self) -> tuple[Layout, list[str]]:
        config, mesh = self.config, self.mesh
        held = {f"h.{layer}" for layer in mesh.layers(config.n_layer)}
        if mesh.is_first:
            held |= {"wte", "wpe"}
        if mesh.is_last:
            held |= {"ln_f", "wte" if config.tied_head else "lm_head"}
        layout = {name: specs for name, specs in self.layout.items() if name in held}
        return layout, [] if mesh.is_first else ["wte"]

    def for_inference(self, B: int, T: int, cache: Cache | None = None) -> Transformer:
        return self.build(partial(Stage, self.mesh), B, T, None, cache)


class PipelineStep(Step):
    """A step with several micro-batches on their way at once."""

    def __init__(
        self, model: Model, optimizer: Optimizer, reducer: Reducer, shape: StepShape
    ) -> None:
        pipeline = model.mesh.pipeline
        count = in_flight(pipeline.rank, pipeline.size, shape.micro_batches)

        def make_slots(setup: LayerSetup) -> list[Stage]:
            """Give each micro-batch in flight its own activations and masks, and shared scratch."""
            return [Stage(model.mesh, dataclasses.replace(setup)) for _ in range(count)]

        # The last stage has only one slot, so the loss is always that of the first.
        self.slots = model.build(make_slots, shape.batch_size, shape.seq_len, shape.recompute)
        super().__init__(model, self.slots[0], optimizer, reducer, shape)
        self._forward = model.captured(Transformer.forward)  # of a slot, with no messages
        self._backward = model.captured(Transformer.backward)

    def _compute_gradients(self, batch: Batch, loss: Loss | None) -> None:
        """Run this stage's 1F1B schedule. Each result is sent as the next input is received."""
        mesh, size = self.model.mesh, self.shape.batch_size
        if (count := batch.count(size)) > self.shape.micro_batches:
            raise UserError("a pipeline takes at most --total-batch-size tokens in a step")
        outgoing: list[Message] = []
        for kind, index in one_forward_one_backward(mesh.pipeline.rank, mesh.pipeline.size, count):
            stage, accumulate = self.slots[index % len(self.slots)], index > 0
            if kind == "forward":
                mesh.pipeline.exchange(outgoing, stage.with_earlier(stage.blocks[0].input_NC))
                stage.set_batch(batch.micro_batch(index, size))
                self._forward(stage)
                outgoing = stage.with_later(stage.output_NC)
            else:
                mesh.pipeline.exchange(outgoing, stage.with_later(stage.dstream_NC))
                if mesh.is_last:
                    self._loss_and_head_backward(batch, index, loss)
                self._backward(
                    stage, accumulate, self.reducer if index == count - 1 else NO_REDUCER
                )
                outgoing = stage.with_earlier(stage.dstream_NC)
        mesh.pipeline.exchange(outgoing, [])
        if not mesh.is_last:  # the update sums the loss over all ranks
            self.model.kernels.clear(self.optimizer.status.loss_1)
        self.reducer.finish()

        # A tied matrix's two gradients are summed last, so that both copies get the same bits.
        for bucket in self.model.parameters.trained:
            if bucket.module == "wte" and self.model.config.tied_head:
                mesh.ends.sum(bucket.grads[bucket.owned])
