"""A whole training step, beside PyTorch's."""

import contextlib
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from gpt2._model.sizes import flops_per_token
from perf.baseline import HAS_LIGER
from perf.measure import OURS, Result, on_gpu, settle
from perf.step_worker import MODELS


class OutOfMemoryError(Exception):
    pass


class Worker:
    """A `step_worker` that has warmed up."""

    def __init__(self, stack, folder, contender, *shape):
        self.log = folder / f"{contender}.log"
        self.process = stack.enter_context(
            subprocess.Popen(
                [sys.executable, "-m", "perf.step_worker", contender, *map(str, shape)],
                stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True,
                stderr=stack.enter_context(self.log.open("w")), cwd=Path(__file__).parent.parent,
            )
        )  # fmt: skip
        self.first_steps = np.array(self._reply()["first_steps"])
        self.steps = 1
        # Rounds take about 0.4 s, which is long enough for a GPU to meet its power limit.
        self.steps = max(round(0.4 / self()), 2 if on_gpu() else 1)

    def _reply(self):
        if line := self.process.stdout.readline():
            return json.loads(line)
        log = self.log.read_text()
        raise (OutOfMemoryError if "out of memory" in log else RuntimeError)(log[-3000:])

    def __call__(self):
        settle()
        print(self.steps, file=self.process.stdin, flush=True)
        reply = self._reply()
        self.peak_bytes = reply["peak_bytes"]
        return reply["seconds"]


def pytest_generate_tests(metafunc):
    shapes = [("nanogpt-cpu", 12, 64), ("d12", 4, 64), ("d12", 1, 1024)]
    if on_gpu():
        shapes = [("d12", 64, 1024), ("d12", 4, 1024), ("d12-qwen3", 64, 1024)]
    if metafunc.config.getoption("rehearse"):
        shapes = [("tiny", 4, 32), ("tiny-qwen3", 4, 32)]
    metafunc.parametrize("shape", shapes, ids=[f"{m}-B{b}-T{t}" for m, b, t in shapes])


def test_step(shape, race, rehearsal, tmp_path):
    model, batch, seq_len = shape
    peers = ["eager"] if rehearsal else ["eager", "compile"]
    if on_gpu():
        peers += ["reduce-overhead", *["liger"] * (HAS_LIGER and model == "d12")]
    flops = flops_per_token(MODELS[model], seq_len) * batch * seq_len
    result = Result(f"step {model} B={batch} T={seq_len}", flops, tokens=batch * seq_len)
    rounds, workers = 5 if on_gpu() or rehearsal else 15 if seq_len * batch < 1024 else 7, {}

    with contextlib.ExitStack() as stack:
        for contender in [*peers, OURS]:
            try:
                worker = workers[contender] = Worker(stack, tmp_path, contender, *shape)
            except OutOfMemoryError:
                if contender == OURS:
                    pytest.skip("this batch does not fit on this GPU")
                print(f"{contender} ran out of memory")
                stack.close()
                continue
            # The peers' padding rows enter their softmax, which adds log(padded / real) to a loss.
            reference, config = next(iter(workers.values())), MODELS[model]
            padding = np.log(config.padded_vocab_size / config.vocab_size) if on_gpu() else 0
            ours, theirs = worker.first_steps, reference.first_steps
            np.testing.assert_allclose(ours[:, 0], theirs[:, 0], rtol=0, atol=padding + 0.005)
            np.testing.assert_allclose(ours[:, 1], theirs[:, 1], rtol=0.03 + padding)
            if on_gpu() and contender != OURS:  # they would not fit on the card together
                for _ in range(rounds):
                    result.time(contender, worker)
                stack.close()
        race(result, {OURS: workers[OURS]} if on_gpu() else workers, rounds)
    result.peak_bytes = {contender: worker.peak_bytes for contender, worker in workers.items()}
