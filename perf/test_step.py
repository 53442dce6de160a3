"""A whole training step, beside PyTorch's."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from gpt2._model.transformer import flops_per_token
from perf.baseline import HAS_LIGER
from perf.measure import KEEP_FREED_MEMORY, OURS, Result, on_gpu, settle
from perf.step_worker import MODELS
from tests import machine

_PYTORCH_ON_AVX2 = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "OPENBLAS_CORETYPE": "Haswell",
}


class OutOfMemoryError(Exception):
    pass


class Worker:
    """A `step_worker` that has warmed up."""

    def __init__(self, stack, folder, environment, contender, *shape):
        self.log = folder / f"{contender}.log"
        self.process = stack.enter_context(
            subprocess.Popen(
                [sys.executable, "-m", "perf.step_worker", contender, *map(str, shape)],
                stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment,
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
    shapes = [("nanogpt-cpu", 12, 64), ("nanogpt-small", 8, 256), ("d12", 4, 64), ("d12", 1, 1024)]
    if on_gpu():
        shapes = [("d12", 64, 1024), ("d12", 4, 1024), ("d12-qwen3", 64, 1024)]
    if metafunc.config.getoption("rehearse"):
        shapes = [("tiny", 4, 32), ("tiny-qwen3", 4, 32)]
    metafunc.parametrize("shape", shapes, ids=[f"{m}-B{b}-T{t}" for m, b, t in shapes])


def _assert_same_first_steps(worker, ours, config):
    # The peers' padding rows enter their softmax, which adds log(padded / real) to a loss.
    padding = np.log(config.padded_vocab_size / config.vocab_size) if on_gpu() else 0
    (losses, norms), (their_losses, their_norms) = ours.first_steps.T, worker.first_steps.T
    np.testing.assert_allclose(losses, their_losses, rtol=0, atol=padding + 0.005)
    np.testing.assert_allclose(norms, their_norms, rtol=0.03 + padding)


def _peers(model, config):
    if chosen := config.getoption("peers"):
        return chosen
    if not on_gpu():
        return ["eager"] if config.getoption("rehearse") else ["eager", "compile"]
    peers = ["strongest", "compile", "reduce-overhead", "eager"]
    return [*peers, "liger"] if HAS_LIGER and model == "d12" else peers


def test_step(shape, race, rehearsal, tmp_path, pytestconfig):
    model, batch, seq_len = shape
    flops = flops_per_token(MODELS[model], seq_len) * batch * seq_len
    result = Result(f"step {model} B={batch} T={seq_len}", flops, tokens=batch * seq_len)
    environment = os.environ | KEEP_FREED_MEMORY
    if pytestconfig.getoption("avx2"):
        environment |= machine.AS_AVX2 | _PYTORCH_ON_AVX2
        result = Result(f"{result.name}, AVX2", tokens=result.tokens)  # the ceiling is not AVX2's
    rounds = 15 if seq_len * batch < 1024 else 7
    if on_gpu() or rehearsal:
        rounds = 1 if rehearsal else 5

    def time_peer(name, take_turns):
        """Whether it has fitted in memory. Peers come one by one, since a card cannot hold all."""
        with contextlib.ExitStack() as own_stack:
            try:
                worker = Worker(own_stack, tmp_path, environment, name, *shape)
            except OutOfMemoryError:
                return False
            _assert_same_first_steps(worker, ours, MODELS[model])
            if take_turns:
                result.time_in_turns(name, worker, ours, rounds)
            else:
                result.rounds[name] = [worker() for _ in range(rounds)]
            result.peak_bytes[name] = worker.peak_bytes
        return True

    with contextlib.ExitStack() as stack:
        try:
            ours = Worker(stack, tmp_path, environment, OURS, *shape)
        except OutOfMemoryError:
            pytest.skip("this batch does not fit on this GPU")
        peers = _peers(model, pytestconfig)
        crowded_out = [name for name in peers if not time_peer(name, take_turns=True)]
        race(result, {OURS: ours}, 1)
        result.peak_bytes[OURS] = ours.peak_bytes
    for name in crowded_out:
        has_fitted = time_peer(name, take_turns=False)
        print(name, "was timed alone" if has_fitted else "ran out of memory")
