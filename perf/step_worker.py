"""One contender's training steps, in a process of its own so that its peak memory is its own.

    python -m perf.step_worker CONTENDER MODEL BATCH TIME

It warms up and prints a line of JSON. Then each line of input, a number of steps, gets a line with
their timing. With no input it only fills the compilers' caches.
"""

import dataclasses
import itertools
import json
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from gpt2._backend.choice import select_backend
from gpt2._backend.integers import fast_products, with_products
from gpt2._data.batch import Batch
from gpt2._model.architecture import ARCHITECTURES
from gpt2._model.model import Model
from gpt2._model.presets import PRESETS
from gpt2._model.spec import random_weights
from gpt2._parallel.drivers import step_for
from gpt2._train.optimizer import Optimizer, UpdateReport, parameter_groups
from gpt2._train.step import StepShape
from gpt2.config import TrainConfig
from perf.peak_memory import peak_host_bytes

_OPTIMIZER, _LR, _WARM_UP = TrainConfig(weight_decay=0.1), 1e-4, 3

MODELS = {name: preset.config for name, preset in PRESETS.items()}
MODELS |= {f"{n}-qwen3": dataclasses.replace(MODELS[n], **ARCHITECTURES["qwen3"]) for n in PRESETS}
MODELS["nanogpt-cpu"] = dataclasses.replace(
    MODELS["tiny"], n_layer=4, n_head=4, n_embd=128, context=64, biases="none"
)
MODELS["nanogpt-small"] = dataclasses.replace(MODELS["tiny"], n_layer=6, n_head=6, n_embd=384)

# Queues a step. What it returns waits for that step, and gives its loss and gradient norm.
TakeStep = Callable[[Any], Callable[[], list[float]]]


def build(contender: str, model: str, batch: int, seq_len: int) -> tuple[TakeStep, bool]:
    """The contender's step, and whether it runs on a GPU."""
    backend = select_backend("numpy" if contender == "twins" else "auto", trains=True)
    config, read = MODELS[model], random_weights(0)
    on_gpu = backend.name == "triton"
    if contender == "ours":
        backend = with_products(backend, [*fast_products(backend, config.n_embd), "float"][0])
    if contender not in ("ours", "floats", "twins"):
        from perf.baseline import Baseline

        device = "cuda" if on_gpu else "cpu"
        if model == "nanogpt-cpu":  # nanoGPT's own GELU, which is also PyTorch's quicker one
            config = dataclasses.replace(config, gelu="erf")
        peer = Baseline(contender, config, read, _OPTIMIZER, _LR, device, backend.dtype)
        return lambda rows: peer.step(rows).tolist, on_gpu

    ours = Model(config, backend, parameter_groups(_OPTIMIZER))
    ours.parameters.load(read)
    optimizer = Optimizer(ours, _OPTIMIZER, batch * seq_len)
    our_step = step_for(ours, optimizer, StepShape(batch_size=batch, seq_len=seq_len))

    def step(rows: Any) -> Callable[[], list[float]]:
        our_step.run(Batch.of_rows(rows), _LR)
        snapshot = ours.kernels.snapshot(optimizer.status.array)
        return lambda: [(report := UpdateReport.of(snapshot.values())).loss, report.grad_norm]

    return step, on_gpu


def _peak_bytes(on_gpu: bool) -> int:
    if on_gpu:
        import torch

        return torch.cuda.max_memory_allocated()
    return peak_host_bytes()


def main(contender: str, model: str, batch: int, seq_len: int) -> None:
    replies, sys.stdout = sys.stdout, sys.stderr  # whatever a library prints stays out of them
    step, on_gpu = build(contender, model, batch, seq_len)
    ids = MODELS[model].vocab_size ** np.random.default_rng(0).random((8, batch, seq_len + 1))
    batches = itertools.cycle((ids - 1).astype(np.int32))  # Zipf's law, as in text
    first_steps = [step(next(batches))() for _ in range(_WARM_UP)]
    print(json.dumps({"first_steps": first_steps}), file=replies, flush=True)
    for line in sys.stdin:
        start = time.perf_counter()
        [step(next(batches)) for _ in range(int(line))][-1]()
        seconds = (time.perf_counter() - start) / int(line)
        reply = {"seconds": seconds, "peak_bytes": _peak_bytes(on_gpu)}
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4]))
