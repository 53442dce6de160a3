"""llm.c's own test of a trainer: comparing logits, loss and gradients with PyTorch's."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpt2._backend.choice import Backend
from gpt2._data.batch import Batch
from gpt2._formats import llmc_files
from gpt2._formats.sources import open_model
from gpt2._model.model import Model
from gpt2._model.parameters import ParameterGroup
from gpt2._model.predictions import logits_of
from gpt2._model.transformer import Transformer

TOLERANCE = 1e-3


@dataclass(frozen=True)
class Difference:
    """The relative error of one tensor."""

    name: str
    rms: float  # over the reference's RMS
    worst: float  # of one element, over the reference's largest

    def within(self, tolerance: float) -> bool:
        return self.rms <= tolerance and self.worst <= tolerance


def _difference(name: str, pairs: Iterable[tuple[NDArray[Any], NDArray[Any]]]) -> Difference:
    squares, largest = np.zeros(2), np.zeros(2)  # of the error, and of the reference
    with np.errstate(all="ignore"):
        for ours, theirs in pairs:
            for index, values in enumerate((ours - theirs, theirs)):
                squares[index] += np.square(values, dtype=np.float64).sum()
                largest[index] = np.maximum(largest[index], np.abs(values).max())
        rms, worst = (error and error / size for error, size in (np.sqrt(squares), largest))
    return Difference(name, float(rms), float(worst))


def compare_with_state(name: str, state_file: str, backend: Backend) -> Iterator[Difference]:
    """Yield the error of the logits, the loss, and each of llm.c's sixteen gradients."""
    source = open_model(name)
    llmc_files.require_expressible(source.config, "float32")
    state = llmc_files.open_debug_state(Path(state_file).expanduser(), source.config)
    backend.check_sizes(source.config.head_dim, source.config.n_embd)
    kernels, model = backend.kernels, Model(source.config, backend, [ParameterGroup("adamw")])
    model.parameters.load(source.reader(seed=0))
    logits_BTV = logits_of(model, state.inputs_BT)
    yield _difference("logits", zip(logits_BTV, state.logits_BTV, strict=True))

    B, T = state.inputs_BT.shape
    dloss_1 = kernels.zeros((1,), backend.full_dtype)
    kernels.upload(dloss_1, np.array([1 / (B * T)], np.float32))
    network = model.build(Transformer, B, T, "none")
    network.set_batch(Batch(state.inputs_BT, state.targets_BT))
    network.forward()
    losses_N = network.loss_and_head_backward(dloss_1, accumulate=False)
    network.backward(accumulate=False)
    yield _difference("loss", [(kernels.download(losses_N).mean(), np.array(state.loss))])
    ours = model.parameters.gradients()
    for tensor, specs in llmc_files.tensors(source.config):
        yield _difference(f"d{tensor}", ((ours[s.name], state.gradients(s)) for s in specs))
