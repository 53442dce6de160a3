"""Pipeline parallelism: each rank holds a stage, which is some of the model's blocks.

The first stage also has the embedding, and the last the head. Activations pass from each stage to
the next, and their gradients pass back. This file drives the same layers as `transformer.py` and
`step.py` do, and nothing in it is used on one device.
"""

import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

from numpy.typing import NDArray

from gpt2._backend.interface import Array
from gpt2._data.batch import Batch
from gpt2._model.head import Head
from gpt2._model.layer_setup import Cache, LayerSetup
from gpt2._model.layers import Embedding, Stream
from gpt2._model.model import Model, Network
from gpt2._model.parameters import ParameterGroup, Parameters
from gpt2._model.transformer import Blocks, Reducer
from gpt2._parallel.reducing import GradientReducer
from gpt2._ranks.mesh import Mesh
from gpt2._train.optimizer import Optimizer
from gpt2._train.step import StepShape, count_scored_tokens, mean_loss
from gpt2.errors import UserError

# An array, and the stage that it is sent to or received from.
Message = tuple[Array, int]


class Move(NamedTuple):
    kind: Literal["forward", "backward"]
    micro_batch: int


def in_flight(stage: int, stages: int, micro_batches: int) -> int:
    """How many micro-batches' activations a stage holds at once."""
    return min(stages - stage, micro_batches)


def one_forward_one_backward(stage: int, stages: int, micro_batches: int) -> list[Move]:
    """The order of a stage's work in a step, which is known as 1F1B.

    Forward passes fill the pipeline. From then on, each backward pass makes room for one more.
    """
    ahead = in_flight(stage, stages, micro_batches)
    moves = [Move("forward", index) for index in range(ahead)]
    for index in range(micro_batches):
        moves.append(Move("backward", index))
        if index + ahead < micro_batches:
            moves.append(Move("forward", index + ahead))
    return moves


class Stage:
    """This rank's part of a Transformer, with the activations of one micro-batch."""

    def __init__(self, mesh: Mesh, setup: LayerSetup) -> None:
        self.mesh, self.kernels, self.masks = mesh, setup.backend.kernels, setup.masks
        self.embedding = Embedding(setup) if mesh.is_first else None
        self.blocks = Blocks(mesh.layers(setup.config.n_layer), setup)
        self.head = Head(setup) if mesh.is_last else None

        buffers, shape = setup.buffers, (setup.N, setup.config.n_embd)
        self.output_NC = None if mesh.is_last else buffers.scratch("output", *shape)
        # This is not shared, since one micro-batch's may be sent while another's is received.
        trains = buffers.recompute is not None
        self.dstream_NC = buffers.activation("dstream", "checkpoint", *shape) if trains else None

    def with_earlier(self, array: Array) -> list[Message]:
        """A message to or from the stage before this one, if there is such a stage."""
        return [] if self.mesh.is_first else [(array, self.mesh.pipeline.rank - 1)]

    def with_later(self, array: Array) -> list[Message]:
        """A message to or from the stage after this one, if there is such a stage."""
        return [] if self.mesh.is_last else [(array, self.mesh.pipeline.rank + 1)]

    def set_tokens(self, tokens_BT: NDArray[Any]) -> None:
        if self.embedding is not None:
            self.embedding.set_tokens(tokens_BT)

    def set_batch(self, batch: Batch) -> None:
        self.masks.set_batch(batch)
        self.set_tokens(batch.inputs_BT)
        if self.head is not None:
            self.head.set_targets(batch.targets_BT)

    def forward(self) -> None:
        """Run all the stages in turn, as validation and sampling do. Every stage calls it."""
        self.mesh.pipeline.exchange([], self.with_earlier(self.blocks.input_NC))
        self.forward_own_layers()
        self.mesh.pipeline.exchange(self.with_later(self.output_NC), [])

    def forward_own_layers(self) -> None:
        if self.embedding is not None:
            self.embedding.forward(self.blocks.input_NC)
        stream = self.blocks.forward(Stream(self.blocks.input_NC))
        if self.head is not None:
            self.head.forward(stream)
        else:
            stream.add_into(self.output_NC, self.kernels)

    def losses(self) -> Array | None:
        return None if self.head is None else self.head.losses()

    def loss_and_head_backward(self, dloss_1: Array, accumulate: bool) -> Array:
        """As `Transformer.loss_and_head_backward`, on the last stage."""
        assert self.head is not None
        added_bias = self.blocks.end.bias_left_to_norm
        return self.head.losses_and_backward(self.dstream_NC, dloss_1, added_bias, accumulate)

    def backward(self, accumulate: bool, reducer: Reducer | None) -> None:
        """Turn `dstream_NC` from the gradient of this stage's output into that of its input."""
        if self.head is None:  # no norm has added the last bias, so none computes its gradient
            self.blocks.end.backward_bias(self.dstream_NC, accumulate)
        elif reducer is not None:
            reducer.start("ln_f", "lm_head")
        self.blocks.backward(
            self.dstream_NC, accumulate, reducer, right_after_forward=self.mesh.is_last
        )
        if self.embedding is not None:
            self.embedding.backward(self.dstream_NC, accumulate, shared_with_head=False)


class PipelinedModel(Model):
    """The weights of this rank's stage. A tied head is a copy of the first stage's embedding."""

    def _allocate_parameters(self, groups: Sequence[ParameterGroup]) -> Parameters:
        config, mesh = self.config, self.mesh
        held = {f"h.{layer}" for layer in mesh.layers(config.n_layer)}
        if mesh.is_first:
            held |= {"wte", "wpe"}
        if mesh.is_last:
            held |= {"ln_f", "wte" if config.tied_head else "lm_head"}
        layout = {name: x for name, x in self.layout.items() if name in held}
        return Parameters(layout, groups, self.backend, mesh, [] if mesh.is_first else ["wte"])

    def for_inference(self, B: int, T: int, cache: Cache | None = None) -> Network:
        return self.build(partial(Stage, self.mesh), B, T, None, cache)


class PipelineStep:
    """Takes training steps as `Step` does, with several micro-batches on their way at once."""

    def __init__(self, model: Model, optimizer: Optimizer, shape: StepShape) -> None:
        self.model, self.optimizer, self.shape = model, optimizer, shape
        B, T, pipeline = shape.batch_size, shape.seq_len, model.mesh.pipeline
        self.reducer = GradientReducer(model, B, T, in_16_bits=shape.reduces_in_16_bits)
        count = in_flight(pipeline.rank, pipeline.size, shape.micro_batches)

        def make_slots(setup: LayerSetup) -> list[Stage]:
            """Each micro-batch in flight has a slot, and masks. They share the scratch."""
            return [Stage(model.mesh, dataclasses.replace(setup)) for _ in range(count)]

        self.slots = model.build(make_slots, B, T, shape.recompute)
        self.network = first = self.slots[0]

        # As in `Step`, these replay graphs. The last stage has only one slot.
        self._forward = model.captured(Stage.forward_own_layers)
        loss = partial(mean_loss, model, first, optimizer.status)
        self._loss = model.captured(loss, lambda: first.head.rows_computed if first.head else 0)
        self._backward = model.captured(Stage.backward)
        self._update = model.captured(optimizer.update)

    def run(self, batch: Batch, lr: float) -> None:
        """Update the weights once, by the gradient of the batch's mean loss."""
        if batch.count(self.shape.batch_size) > self.shape.micro_batches:
            raise UserError("a pipeline takes at most --total-batch-size tokens in a step")
        self._forward_and_backward(batch)
        self.reducer.finish()
        if self.model.config.tied_head:
            self._sum_tied_gradients()
        self.optimizer.set_lr(lr)
        self._update()

    def _forward_and_backward(self, batch: Batch) -> None:
        """Between two moves, the result of the first leaves as the input of the second arrives."""
        pipeline, status = self.model.mesh.pipeline, self.optimizer.status
        size, count = self.shape.batch_size, batch.count(self.shape.batch_size)
        outgoing: list[Message] = []
        moves = one_forward_one_backward(pipeline.rank, pipeline.size, count)
        for kind, index in moves:
            stage = self.slots[index % len(self.slots)]
            if kind == "forward":
                pipeline.exchange(outgoing, stage.with_earlier(stage.blocks.input_NC))
                stage.set_batch(batch.micro_batch(index, size))
                self._forward(stage)
                outgoing = stage.with_later(stage.output_NC)
            else:
                accumulate = index > 0
                is_last = index == count - 1
                pipeline.exchange(outgoing, stage.with_later(stage.dstream_NC))
                if stage.head is not None:
                    if index == 0:
                        count_scored_tokens(self.model, status, batch)
                    self._loss(accumulate)
                self._backward(stage, accumulate, self.reducer if is_last else None)
                if stage.head is None:  # the update sums the loss over all ranks
                    self.model.kernels.clear(status.loss_1)
                outgoing = stage.with_earlier(stage.dstream_NC)
        pipeline.exchange(outgoing, [])

    def _sum_tied_gradients(self) -> None:
        """This comes after the other sums, so that both copies get the very same bits."""
        for bucket in self.model.parameters.trained:
            if bucket.module == "wte":
                self.model.mesh.ends.sum(bucket.grads[bucket.owned])
