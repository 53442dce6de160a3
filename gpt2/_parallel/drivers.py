"""The one place that chooses between the plain step and the pipeline's."""

from collections.abc import Sequence

from gpt2._backend.choice import Backend
from gpt2._model.architecture import ModelConfig
from gpt2._model.layer_setup import Additions
from gpt2._model.model import Model
from gpt2._model.parameters import ParameterGroup
from gpt2._parallel.pipeline import PipelinedModel, PipelineStep
from gpt2._parallel.reducing import GradientReducer
from gpt2._ranks.mesh import Mesh
from gpt2._train.optimizer import Optimizer
from gpt2._train.step import Step, StepShape


def model_for(
    config: ModelConfig, backend: Backend, groups: Sequence[ParameterGroup], mesh: Mesh,
    additions: Additions | None = None,
) -> Model:  # fmt: skip
    """This rank's part of a model, with weights that are still zero."""
    if mesh.pipeline.size > 1:
        return PipelinedModel(config, backend, groups, mesh, additions)
    return Model(config, backend, groups, mesh, additions)


def step_for(model: Model, optimizer: Optimizer, shape: StepShape) -> Step | PipelineStep:
    if model.mesh.pipeline.size > 1:
        return PipelineStep(model, optimizer, shape)
    B, T = shape.batch_size, shape.seq_len
    reducer = GradientReducer(model, B, T, in_16_bits=shape.reduces_in_16_bits)
    return Step(model, optimizer, shape, reducer)
