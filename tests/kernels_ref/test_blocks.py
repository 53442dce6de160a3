"""Blocking and threading change neither results nor the order of memory."""

import tracemalloc
from unittest import mock

import numpy as np
import pytest

import kernels_ref
from kernels_ref._support import blocks


def test_results_do_not_depend_on_the_number_of_threads(monkeypatch):
    x, grad = np.random.default_rng(0).standard_normal((2, 3000, 200), np.float32)
    monkeypatch.setattr(blocks, "THREADED_ELEMENTS", 0)
    results = []
    for threads in (1, 5):
        monkeypatch.setattr(blocks, "_threads", lambda threads=threads: threads)
        results.append((grad.copy(), np.empty(200, np.float32)))
        kernels_ref.gelu_backward(*results[-1], x, x[0], accumulate=False)
    np.testing.assert_equal(*results)


def test_holding_blas_to_one_thread_does_not_shrink_the_pool():
    blocks.blas_threads.cache_clear()
    expected = blocks._threads()
    blocks.blas_threads.cache_clear()
    blocks.over_heads(lambda *_: None, [(slice(0, 2), slice(0, 1024))], H=2, band=128)
    assert blocks._threads() == expected


@pytest.mark.parametrize("failing_row", [0, 7])
def test_an_error_in_any_block_reaches_the_caller(failing_row):
    with pytest.raises(ZeroDivisionError):
        blocks.over_rows(lambda rows: 1 / (rows.start - failing_row), np.empty((8, 1 << 20), bool))


def test_attentions_memory_is_linear_in_the_length():
    def peak(T):
        qkv = np.random.default_rng(0).standard_normal((1, T, 3, 1, 16), np.float32)
        out, lse, dqkv = qkv[:, :, 0].copy(), np.empty((1, 1, T), np.float32), np.empty_like(qkv)
        tracemalloc.start()
        kernels_ref.attention_forward(out, lse, qkv)
        kernels_ref.attention_backward(dqkv, None, out, out, lse, qkv, accumulate=False)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(4096) < 4.5 * peak(1024)  # a T by T matrix would make it 16 times


@pytest.mark.parametrize(
    ("quota", "threads"),
    [
        ({"cpu.max": "150000 100000"}, 2),
        ({"cpu.max": "max 100000"}, 8),
        ({"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000"}, 3),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
    ],
)
def test_there_are_no_more_threads_than_cores_or_than_a_quota(
    quota, threads, monkeypatch, tmp_path
):
    (tmp_path / "cpu").mkdir()
    for name, text in quota.items():
        (tmp_path / name).write_text(text + "\n")
    blas = mock.Mock(info=lambda: [{"num_threads": 32}])
    monkeypatch.setattr(blocks, "_CGROUPS", tmp_path)
    monkeypatch.setattr(blocks, "_blas", lambda: blas)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(8), raising=False)
    assert blocks.blas_threads.__wrapped__() == threads
    blas.limit.assert_called_once_with(limits=threads)
