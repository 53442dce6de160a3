"""The NumPy twin of each kernel in `kernels_triton`: same file, same name, same arguments.

The twins check the Triton kernels, and train where there is no GPU. They compute in their inputs'
type, fp32 or fp64. Outputs come first and belong to the caller. Shape suffixes: B batch, T time,
N = B*T rows, C channels, H heads, D head size, F MLP width, V vocabulary, S context length.
"""

from kernels_ref._widen import widen
from kernels_ref.adamw import adamw_update, adjust_loss_scale, plan_update
from kernels_ref.attention import attention_backward, attention_forward
from kernels_ref.attention_decode import attention_decode
from kernels_ref.branch import add_branch, bias_backward, dropout_backward
from kernels_ref.centring import subtract_row
from kernels_ref.classifier import (
    cross_entropy,
    cross_entropy_backward,
    logit_statistics,
    split_cross_entropy,
)
from kernels_ref.draw import draw_tokens, likeliest_tokens
from kernels_ref.embedding import embedding_backward, embedding_forward
from kernels_ref.gelu import gelu_backward, gelu_forward
from kernels_ref.lamb import lamb_moments, lamb_update
from kernels_ref.layernorm import layernorm_backward, layernorm_forward
from kernels_ref.linear import (
    linear_add,
    linear_backward_input,
    linear_backward_weight,
    linear_forward,
)
from kernels_ref.linear_classifier import linear_cross_entropy
from kernels_ref.linear_gelu import linear_gelu_backward, linear_gelu_forward
from kernels_ref.memory import (
    between_graphs,
    capture,
    clear,
    download,
    free_bytes,
    snapshot,
    upload,
    zeros,
)
from kernels_ref.muon import muon_direction, muon_update, newton_schulz_step, normalize_matrices
from kernels_ref.outliers import skip_outliers
from kernels_ref.qk_norm import qk_norm_backward, qk_norm_forward
from kernels_ref.reduce import sum_squares, total
from kernels_ref.rotary import rotary, rotate_heads
from kernels_ref.swiglu import (
    silu_times_backward,
    silu_times_forward,
    swiglu_backward,
    swiglu_forward,
)

__all__ = [
    "adamw_update",
    "add_branch",
    "adjust_loss_scale",
    "attention_backward",
    "attention_decode",
    "attention_forward",
    "between_graphs",
    "bias_backward",
    "capture",
    "clear",
    "cross_entropy",
    "cross_entropy_backward",
    "download",
    "draw_tokens",
    "dropout_backward",
    "embedding_backward",
    "embedding_forward",
    "free_bytes",
    "gelu_backward",
    "gelu_forward",
    "lamb_moments",
    "lamb_update",
    "layernorm_backward",
    "layernorm_forward",
    "likeliest_tokens",
    "linear_add",
    "linear_backward_input",
    "linear_backward_weight",
    "linear_cross_entropy",
    "linear_forward",
    "linear_gelu_backward",
    "linear_gelu_forward",
    "logit_statistics",
    "muon_direction",
    "muon_update",
    "newton_schulz_step",
    "normalize_matrices",
    "plan_update",
    "qk_norm_backward",
    "qk_norm_forward",
    "rotary",
    "rotate_heads",
    "silu_times_backward",
    "silu_times_forward",
    "skip_outliers",
    "snapshot",
    "split_cross_entropy",
    "subtract_row",
    "sum_squares",
    "swiglu_backward",
    "swiglu_forward",
    "total",
    "upload",
    "widen",
    "zeros",
]
