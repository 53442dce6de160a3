"""nanoGPT's CPU recipe in PyTorch, on characters.

    python -m perf.nanogpt_peer TEXT STEPS eager|compile float32|bfloat16

It prints each step's loss as the step ends, and does nothing else in between. Its last line is the
loss on the whole last tenth of the text.
"""

import dataclasses
import sys
from pathlib import Path

import numpy as np
import torch

from gpt2._model.spec import random_weights
from gpt2._train.schedules import learning_rate
from gpt2.config import TrainConfig
from perf.baseline import Baseline
from perf.step_worker import MODELS

_ROWS, _LENGTH = 12, 64


def main(path: str, steps: int, mode: str, dtype: str) -> None:
    characters, ids = np.unique(
        np.frombuffer(Path(path).read_bytes(), np.uint8), return_inverse=True
    )
    training, held_out = np.split(ids, [len(ids) * 9 // 10])
    config = dataclasses.replace(MODELS["nanogpt-cpu"], vocab_size=len(characters), gelu="erf")
    settings = TrainConfig(weight_decay=0.1, beta2=0.99)
    peer = Baseline(mode, config, random_weights(0), settings, 1e-3, "cpu", dtype)

    generator, offsets = np.random.default_rng(0), np.arange(_LENGTH + 1)
    for step in range(steps):
        lr = learning_rate("cosine", step, steps=steps, peak=1e-3, warmup=100, final_fraction=0.1)
        for group in peer.optimizer.param_groups:
            group["lr"] = lr
        starts = generator.integers(0, len(training) - _LENGTH, (_ROWS, 1))
        print(peer.step(training[starts + offsets])[0].item(), flush=True)

    starts = np.arange(0, len(held_out) - _LENGTH, _LENGTH)[:, None]
    batches = torch.from_numpy(held_out[starts + offsets]).split(64)
    with torch.no_grad():
        total = sum(peer.model(rows[:, :-1], rows[:, 1:]).item() * len(rows) for rows in batches)
    print(total / len(starts))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), *sys.argv[3:])
