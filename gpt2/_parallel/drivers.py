"""Putting a model and its step together, for one device or for a layout of ranks."""

from collections.abc import Sequence
from typing import cast

from gpt2._backend.choice import Backend
from gpt2._model.architecture import ModelConfig
from gpt2._model.halves import Halves, is_worth_halving
from gpt2._model.layer_setup import Additions
from gpt2._model.model import Model
from gpt2._model.parameters import ParameterGroup
from gpt2._model.transformer import NO_REDUCER, Transformer
from gpt2._parallel.pipeline import PipelinedModel, PipelineStep
from gpt2._parallel.reducing import GradientReducer
from gpt2._ranks.mesh import Mesh
from gpt2._train.optimizer import Optimizer
from gpt2._train.step import Step, StepShape


def model_for(
    config: ModelConfig,
    backend: Backend,
    groups: Sequence[ParameterGroup],
    mesh: Mesh,
    additions: Additions | None = None,
) -> Model:
    """This rank's part of a model, with weights that are still zero."""
    kind = PipelinedModel if mesh.pipeline.size > 1 else Model
    return kind(config, backend, groups, mesh, additions)


def step_for(model: Model, optimizer: Optimizer, shape: StepShape) -> Step:
    B, T, reducer = shape.batch_size, shape.seq_len, NO_REDUCER
    if model.mesh.data.size > 1:
        reducer = GradientReducer(model, B, T, in_16_bits=shape.reduces_in_16_bits)
    if model.mesh.pipeline.size > 1:
        return PipelineStep(model, optimizer, reducer, shape)
    if is_worth_halving(model, B, T):  # only for a small model on a CPU
        network = cast(Transformer, Halves(model, B, T, shape.recompute))
    else:
        network = model.build(Transformer, B, T, shape.recompute)
    return Step(model, network, optimizer, reducer, shape)
