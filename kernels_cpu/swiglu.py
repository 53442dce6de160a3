"""SwiGLU, the activation of Llama's MLP: out = silu(gate) * up."""

from kernels_cpu._support.activations import sigmoid
from kernels_cpu._support.rows import block_count, rows_of
from kernels_cpu._support.threads import Array, kernel, tasks
from kernels_cpu._support.vectors import LANES, load, store


@kernel
def _swiglu_forward(worker: int, out_NF: Array, x_N2F: Array) -> None:
    N, F = out_NF.shape
    for block in tasks(worker, block_count(N, F)):
        for n in rows_of(block, N, F):
            for f in range(0, F, LANES):
                gate, up = load(x_N2F[n, 0], f), load(x_N2F[n, 1], f)
                store(out_NF[n], f, gate * sigmoid(gate) * up)


@kernel
def _swiglu_backward(worker: int, dx_N2F: Array, dout_NF: Array, x_N2F: Array) -> None:
    N, F = dout_NF.shape
    for block in tasks(worker, block_count(N, F)):
        for n in rows_of(block, N, F):
            for f in range(0, F, LANES):
                gate, up, dout = load(x_N2F[n, 0], f), load(x_N2F[n, 1], f), load(dout_NF[n], f)
                share = sigmoid(gate)
                store(dx_N2F[n, 0], f, dout * up * share * (1.0 + gate * (1.0 - share)))
                store(dx_N2F[n, 1], f, dout * gate * share)


def swiglu_forward(out_NF: Array, x_N2F: Array) -> None:
    _swiglu_forward(out_NF, x_N2F)


def swiglu_backward(dx_N2F: Array, dout_NF: Array, x_N2F: Array) -> None:
    _swiglu_backward(dx_N2F, dout_NF, x_N2F)
