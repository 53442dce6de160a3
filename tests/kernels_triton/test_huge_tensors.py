"""Offsets past 2^31: a small case is placed at the very end of tensors that large.

A GPU runs all programs. The interpreter runs the last few, on memory that is never touched before.
"""

import contextlib
import dataclasses

import numpy as np
import pytest
import torch

import kernels_triton
from kernels_triton._support import device, sum_rows, tile_table, tiles
from tests import machine
from tests.compare import assert_close
from tests.kernels_triton import cases, parity
from tests.kernels_triton.expected import twin_results

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

# A case, and the elements in a row of its narrowest large tensor.
_HUGE = [
    (cases.attention_forward, dict(B=1, T=128, H=2, D=64), 128 * 2 * 64),
    (cases.attention_backward, dict(B=1, T=128, H=2, D=64, bias=False), 128 * 2 * 64),
    (cases.attention_decode, dict(B=1, S=256, H=2, D=64, position=200), 2 * 2 * 256 * 64),
    (cases.layernorm_forward, dict(N=8, C=4096), 4096),
    (cases.layernorm_backward, dict(N=8, C=2048), 2048),
    (cases.gelu_forward, dict(N=8, F=2048), 2048),
    (cases.gelu_backward, dict(N=8, F=2048), 2048),
    (cases.linear_gelu_forward, dict(N=8, C=32, F=1024), 1024),
    (cases.linear_gelu_backward, dict(N=8, C=32, F=1024), 1024),
    (cases.cross_entropy, dict(N=5, V=50257, padding=47), 50304),
    (cases.cross_entropy_backward, dict(N=5, V=50257), 50257),
    (cases.embedding_forward, dict(B=1, T=16, C=1024, V=9), 16 * 1024),
    (cases.adamw_update, dict(N=300, decayed=0), 1),
    (cases.lamb_update, dict(N=300), 1),
    (cases.muon_direction, dict(N=300), 1),
    (cases.muon_update, dict(N=300), 1),
    (cases.normalize_matrices, dict(K=1, R=64, C=64), 64 * 64),
    (cases.add_branch, dict(N=8, C=1024), 1024),
    (cases.swiglu_forward, dict(N=8, F=1024), 1024),
    (cases.swiglu_backward, dict(N=8, F=1024), 1024),
    (cases.qk_norm_forward, dict(B=1, T=4, H=2, D=64, G=2), 4 * 4 * 2 * 64),
    (cases.qk_norm_backward, dict(B=1, T=4, H=2, D=64, G=2), 4 * 4 * 2 * 64),
    (cases.attention_backward, dict(B=1, T=128, H=1, D=64, G=2, bias=False), 128 * 2 * 64),
    (cases.subtract_row, dict(N=8, C=1024), 1024),
    (cases.likeliest_tokens, dict(N=5, V=50257, padding=47), 50304),
    (cases.rotary, dict(B=1, T=4, H=2, D=64), 4 * 3 * 2 * 64),
    (cases.logit_statistics, dict(N=5, V=50257, padding=47), 50304),
]
_FUSED = dict.fromkeys(
    ("linear_gelu_forward", "linear_gelu_backward"), tile_table.product(64, 128, 32, 4, 2)
)


def _room_for(shape, dtype):
    try:
        if machine.ON_GPU:
            return torch.zeros(shape, dtype=dtype, device="cuda")
        return torch.empty(shape, dtype=dtype)
    except RuntimeError:
        pytest.skip("needs more memory")


@pytest.fixture
def last_programs(monkeypatch):
    monkeypatch.setattr("kernels_triton._support.launch._scratch", {})
    with contextlib.ExitStack() as stack:
        if machine.ON_GPU:
            stack.callback(torch.cuda.empty_cache)
        else:
            from tests.kernels_triton.strict_interpreter import only_last_programs

            # With this many processors, persistent kernels take one tile a program.
            vast = dataclasses.replace(device.current(), processors=2**24)
            monkeypatch.setattr(device, "current", lambda: vast)
            monkeypatch.setattr(sum_rows, "_sum_rows", _NoLaunch())
            stack.enter_context(only_last_programs(32))
        yield


class _NoLaunch:
    def __getitem__(self, grid):
        return lambda *args, **kwargs: None


@pytest.mark.slow
@pytest.mark.parametrize(("builder", "shape", "row"), _HUGE, ids=[c[0].__name__ for c in _HUGE])
def test_the_last_rows_are_right(builder, shape, row, last_programs):
    arguments = parity.arguments_for(builder, "float16", shape)
    expected = twin_results(builder, arguments)
    extra = -(-(2**31) // row // 384) * 384  # whole tiles, and whole groups of heads
    tensors, tails = {}, {}
    for name, array in parity.arrays(arguments).items():
        axis = name.rpartition("_")[2][0]
        rows = {"B": extra, "K": extra, "N": extra * shape.get("T", 1)}.get(axis, 0)
        size = (len(array) + rows, *array.shape[1:])
        tensors[name] = _room_for(size, parity.torch_dtype(array, "float16"))
        tensors[name][rows:] = torch.from_numpy(array)
        if rows:
            tails[name] = tensors[name][rows:]
    assert max(tensor.numel() for tensor in tensors.values()) > 2**31
    with tiles.forced(_FUSED):
        getattr(kernels_triton, builder.__name__)(**arguments | tensors)
    for name, tail in tails.items():
        assert_close(kernels_triton.download(tail), expected[name], "float16", name)


def test_sum_squares_reads_the_last_elements(last_programs):
    x = _room_for((2**31 + 3,), torch.float32)
    x[-3:] = 2.0
    block = tiles.choose("sum_squares")["BLOCK"]
    partials = kernels_triton.zeros((2**31 // block + 1,), "float32")
    kernels_triton.sum_squares(partials, x)
    assert partials[-1].item() == 12.0


def test_embedding_reaches_the_last_row_of_a_huge_table():
    C, V = 1024, 2**21 + 3
    table = _room_for((V, C), torch.float32)
    table[-1] = 1.0
    tokens = kernels_triton.zeros((1, 2), "int32").fill_(V - 1)
    out, positions = (kernels_triton.zeros((2, C), "float32") for _ in range(2))
    kernels_triton.embedding_forward(out, tokens, table, positions)
    kernels_triton.embedding_backward(table, out, tokens)
    np.testing.assert_array_equal(kernels_triton.download(table[-1]), np.full(C, 3.0))
