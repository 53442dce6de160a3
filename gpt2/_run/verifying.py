"""llm.c's two checks of a trainer, for `gpt2 verify`.

One is ten steps of GPT-2 124M on one batch, with known losses. The other compares the logits, the
loss and the gradients with those that PyTorch has left in a debug state.
"""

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
from gpt2._parallel.drivers import step_for
from gpt2._train.optimizer import Optimizer, UpdateReport, parameter_groups
from gpt2._train.step import StepShape
from gpt2.config import TrainConfig

TOLERANCE = 1e-3
_BATCH_SIZE, _SEQ_LEN, _LR = 4, 64, 1e-4

# The first 257 tokens of Tiny Shakespeare, as llm.c tokenises it.
_TOKENS = (
    50256, 5962, 22307, 25, 198, 8421, 356, 5120, 597, 2252, 11, 3285, 502, 2740, 13, 628, 50256,
    3237, 25, 198, 5248, 461, 11, 2740, 13, 628, 50256, 5962, 22307, 25, 198, 1639, 389, 477,
    12939, 2138, 284, 4656, 621, 284, 1145, 680, 30, 628, 50256, 3237, 25, 198, 4965, 5634, 13,
    12939, 13, 628, 50256, 5962, 22307, 25, 198, 5962, 11, 345, 760, 327, 1872, 385, 1526, 28599,
    318, 4039, 4472, 284, 262, 661, 13, 628, 50256, 3237, 25, 198, 1135, 760, 470, 11, 356, 760,
    470, 13, 628, 50256, 5962, 22307, 25, 198, 5756, 514, 1494, 683, 11, 290, 356, 1183, 423,
    11676, 379, 674, 898, 2756, 13, 198, 3792, 470, 257, 15593, 30, 628, 50256, 3237, 25, 198,
    2949, 517, 3375, 319, 470, 26, 1309, 340, 307, 1760, 25, 1497, 11, 1497, 0, 628, 50256, 12211,
    22307, 25, 198, 3198, 1573, 11, 922, 4290, 13, 628, 50256, 5962, 22307, 25, 198, 1135, 389,
    17830, 3595, 4290, 11, 262, 1458, 1173, 1547, 922, 13, 198, 2061, 4934, 969, 5036, 896, 319,
    561, 26958, 514, 25, 611, 484, 198, 19188, 7800, 514, 475, 262, 48713, 414, 11, 981, 340, 547,
    198, 1929, 4316, 462, 11, 356, 1244, 4724, 484, 22598, 514, 31533, 306, 26, 198, 4360, 484,
    892, 356, 389, 1165, 13674, 25, 262, 10904, 1108, 326, 198, 2001, 42267, 514, 11, 262, 2134,
    286, 674, 24672, 11, 318, 355, 281, 198, 24807, 284, 1948, 786, 511, 20038, 26, 674, 198, 82,
    13712, 590, 318, 257, 4461, 284, 606, 3914, 514, 15827, 428, 351, 198, 454, 279,
)  # fmt: skip


@dataclass(frozen=True)
class Series:
    name: str
    config: TrainConfig
    losses: tuple[float, ...]  # llm.c's, each taken before that step's update


SERIES = (
    Series(
        "llm.c's test_gpt2.c: beta2 0.999, no clipping",
        TrainConfig(beta2=0.999, grad_clip=0.0),
        (5.270007, 4.059707, 3.375123, 2.800783, 2.315382,
         1.849029, 1.394656, 0.999147, 0.624080, 0.376511),
    ),
    Series(
        "llm.c's test_gpt2.cu: beta2 0.95, clipping at 1",
        TrainConfig(beta2=0.95, grad_clip=1.0),
        (5.270009, 4.060681, 3.320085, 2.717550, 2.181066,
         1.653923, 1.168050, 0.736873, 0.401021, 0.187493),
    ),
)  # fmt: skip


def our_losses(series: Series, backend: Backend) -> Iterator[float]:
    """Fine-tune OpenAI's weights with the settings of `series`."""
    source = open_model("gpt2")
    model = Model(source.config, backend, parameter_groups(series.config))
    model.parameters.load(source.reader(seed=0))
    optimizer = Optimizer(model, series.config, _BATCH_SIZE * _SEQ_LEN)
    step = step_for(model, optimizer, StepShape(batch_size=_BATCH_SIZE, seq_len=_SEQ_LEN))
    rows = np.lib.stride_tricks.sliding_window_view(_TOKENS, _SEQ_LEN + 1)[::_SEQ_LEN]
    for _ in series.losses:
        step.run(Batch.of_rows(rows), _LR)
        yield UpdateReport.of(model.kernels.download(optimizer.status.array)).loss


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
    dloss_1 = backend.copy_of(np.array([1 / (B * T)], np.float32), backend.full_dtype)
    network = model.build(Transformer, B, T, "none")
    network.set_batch(Batch(state.inputs_BT, state.targets_BT))
    network.forward()
    losses_N = network.loss_and_head_backward(dloss_1, accumulate=False)
    network.backward(accumulate=False)
    yield _difference("loss", [(kernels.download(losses_N).mean(), np.array(state.loss))])
    ours = model.parameters.gradients()
    for tensor, specs in llmc_files.tensors(source.config):
        yield _difference(f"d{tensor}", ((ours[s.name], state.gradients(s)) for s in specs))
