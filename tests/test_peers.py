"""The strongest peer of the benchmarks trains the same model as the plain one."""

import pytest
import torch

from gpt2.config import TrainConfig
from perf import baseline
from tests.compare import assert_close
from tests.gpt2.builders import random_rows
from tests.internals import PRESETS, random_weights


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_strongest_peer_gives_the_plain_ones_loss_and_gradients(dtype, monkeypatch):
    monkeypatch.setattr(baseline, "_CHUNK_ROWS", 10)
    monkeypatch.setattr(torch, "compile", lambda model, options: model)
    config, settings = PRESETS["tiny"].config, TrainConfig(weight_decay=0.1)
    found, streams = {}, {}
    for mode, precision in (("eager", "float32"), ("strongest", dtype)):
        peer = baseline.Baseline(mode, config, random_weights(0), settings, 0.0, "cpu", precision)
        peer.model.h[-1].register_forward_hook(lambda _, __, out: streams.update(last=out.dtype))
        loss, _ = peer.step(random_rows(2, 13))
        found[mode] = loss, torch.cat([parameter.grad.flatten() for parameter in peer.parameters])
    assert streams["last"] == getattr(torch, dtype)
    for ours, expected in zip(found["strongest"], found["eager"], strict=True):
        assert_close(ours, expected, dtype, slack=4)  # as for our own whole model
