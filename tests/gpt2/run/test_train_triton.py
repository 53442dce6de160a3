"""`python -m gpt2.train --kernels triton`, on the GPU or in the interpreter."""

import json
import shutil
import sys

import numpy as np
import pytest

from gpt2 import train
from tests import machine
from tests.gpt2.builders import read_metrics, weights_of, write_shard

pytestmark = [machine.needs_triton, pytest.mark.filterwarnings("ignore::RuntimeWarning")]


def _train(folder, flags):
    assert train.main([*flags.split(), "--out", str(folder)]) == 0
    return np.array(list(read_metrics(folder, "loss").values()))


def test_triton_gives_numpys_losses(tmp_path, monkeypatch, capsys):
    flags = "--n-layer 1 --n-head 2 --n-embd 16 --context 16 --seq-len 12 --batch-size 2 --steps 5"
    flags += " --val-tokens 24 --sample-every 5 --sample-tokens 3 --dtype float32 --kernels"
    expected = _train(tmp_path / "numpy", f"{flags} numpy")
    sample = capsys.readouterr().out.split("---")[2]
    for name in sys.modules["kernels_ref"].__all__:
        monkeypatch.delattr(f"kernels_ref.{name}")  # so that none can stand in for a kernel
    np.testing.assert_allclose(
        _train(tmp_path / "triton", f"{flags} triton"), expected, rtol=0, atol=1e-4
    )
    printed = capsys.readouterr()
    assert "kernels    triton on" in printed.err and printed.out.split("---")[2] == sample


_LEAST = "--n-layer 1 --n-head 1 --n-embd 16 --context 8 --seq-len 8 --batch-size 1 --val-every 0"
_LEAST += " --sample-every 0 --lr-schedule constant --skip-grad-z 9 --vocab-size 257"


@pytest.mark.parametrize("dtype", machine.DTYPES if machine.ON_GPU else ["float16"])
def test_resuming_repeats_the_bits(tmp_path, dtype):
    flags = f"{_LEAST} --kernels triton --dtype {dtype}"
    expected = _train(tmp_path / "whole", f"{flags} --steps 4")
    _train(tmp_path / "parts", f"{flags} --steps 2")
    np.testing.assert_array_equal(_train(tmp_path / "parts", "--resume --steps 4"), expected)
    whole, parts = (tmp_path / name / "checkpoints/step_00000004" for name in ("whole", "parts"))
    np.testing.assert_equal(weights_of(parts), weights_of(whole))
    states = [json.loads((folder / "checkpoint.json").read_text()) for folder in (whole, parts)]
    assert states[0]["optimizer"] == states[1]["optimizer"]


def test_a_run_moves_between_the_backends(tmp_path):
    expected = _train(tmp_path / "numpy", f"{_LEAST} --kernels numpy --steps 6")
    _train(tmp_path / "both", f"{_LEAST} --kernels numpy --steps 2")
    _train(tmp_path / "both", "--resume --kernels triton --dtype float32 --steps 4")
    losses = _train(tmp_path / "both", "--resume --kernels numpy --steps 6")
    np.testing.assert_allclose(losses, expected, rtol=0, atol=1e-4)


@machine.needs_gpu
def test_every_type_learns_alike(tmp_path):
    final = {}
    for dtype in machine.DTYPES:
        losses = _train(tmp_path / dtype, f"--steps 200 --dtype {dtype} --require-gpu")
        final[dtype] = losses[-20:].mean()
    assert final["float32"] < 2.7  # from 5.5
    assert max(final.values()) - min(final.values()) < 0.15, final


@machine.needs_gpu
def test_d12_learns_and_resumes_bit_for_bit_within_6_gb(tmp_path):
    import torch

    shard = write_shard(tmp_path / "ids.bin", np.tile(np.arange(997) * 50, 200))
    flags = f"--model d12 --data {shard} --steps 20 --total-batch-size 16384 --memory-limit 5.5"
    flags += " --sample-every 0 --val-tokens 1024 --warmup-steps 5 --checkpoint-every 10"
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_reserved()
    losses = _train(tmp_path / "first", flags)
    assert torch.cuda.max_memory_reserved() - before < 5.5e9
    assert losses[-1] < losses[0] - 3
    shutil.rmtree(tmp_path / "first/checkpoints/step_00000020")
    np.testing.assert_array_equal(_train(tmp_path / "first", "--resume"), losses)
    assert torch.cuda.max_memory_reserved() - before < 5.5e9
