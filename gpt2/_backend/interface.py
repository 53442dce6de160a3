"""The interface between the model and its kernels.

`kernels_ref`, `kernels_cpu` and `kernels_triton` implement it, and `kernels_ref` documents each
function. Outputs come first and belong to the caller. Parameter gradients are overwritten, or added
to if `accumulate`.

Shape suffixes: B batch, T time, N = B*T rows, C channels, H heads, D head size, F MLP width,
V vocabulary, S context length, R rotary pairs, P parts. A gradient adds a `d`.
In grouped-query attention the 3 of `qkv_BT3HD` is larger, as `kernels_ref/attention.py` explains.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, Self, TypeAlias

from numpy.typing import NDArray

# A NumPy array or a torch tensor. Outside the kernels it is sliced, reshaped and copied, and
# now and then takes elementwise arithmetic, which both libraries write alike.
Array: TypeAlias = Any

# Calls `work(item)` for each item on a CPU's cores, and returns the results in their order.
SideBySide: TypeAlias = Callable[[Callable[[Any], Any], Sequence[Any]], list[Any]]


class Snapshot(Protocol):
    """An array's values at one point of the device's queue, on their way to the host."""

    def ready(self) -> bool: ...
    def values(self) -> NDArray[Any]: ...
    def seconds_since(self, earlier: Self) -> float: ...


class Kernels(Protocol):
    def zeros(self, shape: tuple[int, ...], dtype: str) -> Array: ...

    def clear(self, out: Array) -> None: ...

    def upload(self, out: Array, values: NDArray[Any]) -> None: ...

    def download(self, array: Array) -> NDArray[Any]: ...

    def snapshot(self, array: Array) -> Snapshot: ...

    def capture(self, work: Callable[[], None]) -> Callable[[], None]: ...

    def between_graphs(self, call: Callable[[], None]) -> None: ...

    def free_bytes(self) -> int | None: ...

    def embedding_forward(
        self, out_NC: Array, tokens_BT: Array, wte_VC: Array, wpe_SC: Array | None,
        *, mean_row_C: Array | None = None,
        positions_BT: Array | None = None, dropout: float = 0.0, seeds_B: Array | None = None,
    ) -> None: ...  # fmt: skip

    def embedding_backward(self, dwte_VC: Array, dout_NC: Array, tokens_BT: Array) -> None: ...

    def layernorm_forward(
        self, out_NC: Array, mean_N: Array | None, rstd_N: Array, residual_NC: Array,
        weight_C: Array, bias_C: Array | None, *, eps: float, stream_NC: Array | None = None,
        branch_NC: Array | None = None, branch_bias_C: Array | None = None,
        dropout: float = 0.0, seeds_B: Array | None = None,
    ) -> None: ...  # fmt: skip

    def layernorm_backward(
        self, dstream_NC: Array, dweight_C: Array | None, dbias_C: Array | None,
        dout_NC: Array, stream_NC: Array, mean_N: Array | None,
        rstd_N: Array, weight_C: Array, *, add_to_stream: bool, accumulate: bool,
        out_NC: Array | None = None, bias_C: Array | None = None,
    ) -> None: ...  # fmt: skip

    def add_branch(
        self, stream_NC: Array, residual_NC: Array, branch_NC: Array, bias_C: Array | None, *,
        dropout: float = 0.0, seeds_B: Array | None = None,
    ) -> None: ...  # fmt: skip

    def dropout_backward(
        self, dbranch_NC: Array, dbias_C: Array | None, dstream_NC: Array, seeds_B: Array, *,
        dropout: float, accumulate: bool,
    ) -> None: ...  # fmt: skip

    def bias_backward(self, dbias_C: Array, dout_NC: Array, *, accumulate: bool) -> None: ...

    def subtract_row(self, out_NC: Array, x_NC: Array, row_C: Array) -> None: ...

    def widen(
        self, out_NC: Array, words_FW: Array, scales_FP: Array | None,
        offsets_FP: Array | None = None, *, bits: int, rows_N: Array | None = None,
        mean_row_C: Array | None = None,
    ) -> None: ...  # fmt: skip

    def linear_forward(
        self, out_NF: Array, x_NC: Array, weight_FC: Array, bias_F: Array | None = None, *,
        scale: float = 1.0,
    ) -> None: ...  # fmt: skip

    def linear_add(self, out_NF: Array, x_NC: Array, weight_FC: Array) -> None: ...

    def linear_backward_input(self, dx_NC: Array, dout_NF: Array, weight_FC: Array) -> None: ...

    def linear_backward_weight(
        self, dweight_FC: Array, dout_NF: Array, x_NC: Array, *, accumulate: bool,
    ) -> None: ...  # fmt: skip

    def linear_gelu_forward(
        self, out_NF: Array, pre_NF: Array, x_NC: Array, weight_FC: Array, bias_F: Array | None,
        *, erf: bool = False,
    ) -> None: ...  # fmt: skip

    def linear_gelu_backward(
        self, dpre_NF: Array, dbias_F: Array | None, dnext_NC: Array, next_weight_CF: Array,
        pre_NF: Array, bias_F: Array | None, *, accumulate: bool, erf: bool = False,
    ) -> None: ...  # fmt: skip

    def gelu_forward(
        self, out_NF: Array, x_NF: Array, bias_F: Array | None, *, erf: bool = False
    ) -> None: ...

    def gelu_backward(
        self, grad_NF: Array, dbias_F: Array | None, x_NF: Array, bias_F: Array | None, *,
        accumulate: bool, erf: bool = False,
    ) -> None: ...  # fmt: skip

    def swiglu_forward(self, out_NF: Array, x_N2F: Array, *, gelu: str | None = None) -> None: ...

    def swiglu_backward(
        self, dx_N2F: Array, dout_NF: Array, x_N2F: Array, *, gelu: str | None = None
    ) -> None: ...

    def qk_norm_forward(
        self, out_BT3HD: Array, qkv_BT3HD: Array, q_weight_D: Array, k_weight_D: Array, *,
        eps: float, turns_2SR: Array | None = None,
        positions_BT: Array | None = None,
    ) -> None: ...  # fmt: skip

    def qk_norm_backward(
        self, dqkv_BT3HD: Array, dq_weight_D: Array | None, dk_weight_D: Array | None,
        qkv_BT3HD: Array, q_weight_D: Array, k_weight_D: Array, *, eps: float, accumulate: bool,
        turns_2SR: Array | None = None, positions_BT: Array | None = None,
    ) -> None: ...  # fmt: skip

    def rotary(
        self, qkv_BT3HD: Array, turns_2SR: Array, *,
        backward: bool = False, positions_BT: Array | None = None,
    ) -> None: ...  # fmt: skip

    def attention_forward(
        self, out_BTHD: Array, lse_BHT: Array, qkv_BT3HD: Array, *,
        positions_BT: Array | None = None, dropout: float = 0.0, seeds_BH: Array | None = None,
        window: int | None = None,
    ) -> None: ...  # fmt: skip

    def attention_backward(
        self, dqkv_BT3HD: Array, dbias_3HD: Array | None, dout_BTHD: Array, out_BTHD: Array,
        lse_BHT: Array, qkv_BT3HD: Array, *, accumulate: bool,
        positions_BT: Array | None = None, dropout: float = 0.0, seeds_BH: Array | None = None,
        window: int | None = None,
    ) -> None: ...  # fmt: skip

    def attention_decode(
        self, out_BHD: Array, cache_BH2SD: Array, qkv_B3HD: Array, position_1: Array, *,
        window: int | None = None,
    ) -> None: ...  # fmt: skip

    def cross_entropy(
        self, losses_N: Array, logits_NV: Array, targets_N: Array, *, vocab_size: int,
        loss_scale_1: Array | None = None, scale: float = 1.0, weights_N: Array | None = None,
    ) -> None: ...  # fmt: skip

    def logit_statistics(
        self, statistics_N3: Array, logits_NV: Array, targets_N: Array, *, vocab_size: int,
    ) -> None: ...  # fmt: skip

    def split_cross_entropy(
        self, losses_N: Array, logits_NV: Array, targets_N: Array, statistics_PN3: Array, *,
        vocab_size: int, loss_scale_1: Array | None = None, scale: float = 1.0,
        weights_N: Array | None = None,
    ) -> None: ...  # fmt: skip

    def linear_cross_entropy(
        self, losses_N: Array, dx_NC: Array, dweight_VC: Array, work_NV: Array, x_NC: Array,
        weight_VC: Array, targets_N: Array, loss_scale_1: Array, *, vocab_size: int,
        accumulate: bool, weights_N: Array | None = None,
    ) -> None: ...  # fmt: skip

    def likeliest_tokens(self, tokens_N: Array, logits_NV: Array, *, vocab_size: int) -> None: ...

    def draw_tokens(
        self, tokens_N: Array, logits_NV: Array, uniforms_N: Array, settings_3: Array, *,
        vocab_size: int,
    ) -> None: ...  # fmt: skip

    def sum_squares(self, partials_P: Array, x_N: Array) -> None: ...

    def total(
        self, out_1: Array, x_N: Array, scale: float = 1.0, accumulate: bool = False, *,
        count_1: Array | None = None,
    ) -> None: ...  # fmt: skip

    def plan_update(
        self, plan_3: Array, grad_norm_1: Array, step_1: Array, squares_1: Array, loss_1: Array,
        loss_scale_1: Array, *, max_norm: float, beta1: float, beta2: float,
    ) -> None: ...  # fmt: skip

    def adjust_loss_scale(
        self, loss_scale_1: Array, clean_steps_1: Array, plan_3: Array, *, interval: int,
    ) -> None: ...  # fmt: skip

    def skip_outliers(
        self, plan_3: Array, scores_2: Array, window_2W: Array, seen_1: Array, values_2: Array, *,
        loss_limit: float, norm_limit: float,
    ) -> None: ...  # fmt: skip

    def adamw_update(
        self, master_N: Array, rounded_N: Array | None, m_N: Array, v_N: Array, grads_N: Array,
        lr_1: Array, plan_3: Array, *, decayed: int, beta1: float, beta2: float, eps: float,
        weight_decay: float,
    ) -> None: ...  # fmt: skip

    def lamb_moments(
        self, squares_2P: Array, m_N: Array, v_N: Array, grads_N: Array, master_N: Array,
        plan_3: Array, *, beta1: float, beta2: float, eps: float, weight_decay: float,
    ) -> None: ...  # fmt: skip

    def lamb_update(
        self, master_N: Array, rounded_N: Array | None, m_N: Array, v_N: Array, squares_2P: Array,
        lr_1: Array, plan_3: Array, *, eps: float, weight_decay: float,
    ) -> None: ...  # fmt: skip

    def muon_direction(
        self, direction_N: Array, m_N: Array, grads_N: Array, plan_3: Array, *, beta: float,
    ) -> None: ...  # fmt: skip

    def normalize_matrices(self, out_KRC: Array, x_KRC: Array, *, eps: float) -> None: ...

    def newton_schulz_step(
        self, out_KRC: Array, x_KRC: Array, work_2KSS: Array, *, a: float, b: float, c: float,
    ) -> None: ...  # fmt: skip

    def muon_update(
        self, master_N: Array, rounded_N: Array | None, direction_N: Array, lr_1: Array,
        plan_3: Array, *, scale: float, weight_decay: float,
    ) -> None: ...  # fmt: skip
