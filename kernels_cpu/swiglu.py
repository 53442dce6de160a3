"""SwiGLU, the activation of Llama's MLP: out = silu(gate) * up. Gemma's has GELU for SiLU."""

from kernels_cpu._support.activations import gelu_and_slope, sigmoid
from kernels_cpu._support.rows import block_count, rows_of
from kernels_cpu._support.threads import Array, kernel, tasks
from kernels_cpu._support.vectors import LANES, load, store


@kernel
def _swiglu_forward(worker: int, out_NF: Array, x_N2F: Array, is_gelu: bool, erf: bool) -> None:
    N, F = out_NF.shape
    for block in tasks(worker, block_count(N, F)):
        for n in rows_of(block, N, F):
            for f in range(0, F, LANES):
                gate, up = load(x_N2F[n, 0], f), load(x_N2F[n, 1], f)
                opened = gelu_and_slope(gate, erf)[0] if is_gelu else gate * sigmoid(gate)
                store(out_NF[n], f, opened * up)


@kernel
def _swiglu_backward(
    worker: int, dx_N2F: Array, dout_NF: Array, x_N2F: Array, is_gelu: bool, erf: bool
) -> None:
    N, F = dout_NF.shape
    for block in tasks(worker, block_count(N, F)):
        for n in rows_of(block, N, F):
            for f in range(0, F, LANES):
                gate, up, dout = load(x_N2F[n, 0], f), load(x_N2F[n, 1], f), load(dout_NF[n], f)
                if is_gelu:
                    opened, slope = gelu_and_slope(gate, erf)
                    dgate, dup = dout * up * slope, dout * opened
                else:
                    share = sigmoid(gate)
                    dgate = dout * up * share * (1.0 + gate * (1.0 - share))
                    dup = dout * gate * share
                store(dx_N2F[n, 0], f, dgate)
                store(dx_N2F[n, 1], f, dup)


def swiglu_forward(out_NF: Array, x_N2F: Array, *, gelu: str | None = None) -> None:
    _swiglu_forward(out_NF, x_N2F, gelu is not None, gelu == "erf")


def swiglu_backward(
    dx_N2F: Array, dout_NF: Array, x_N2F: Array, *, gelu: str | None = None
) -> None:
    _swiglu_backward(dx_N2F, dout_NF, x_N2F, gelu is not None, gelu == "erf")
