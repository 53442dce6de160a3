"""Fused Triton kernels for training GPT-2, from one source for NVIDIA and AMD GPUs.

`ops`, `nn` and `optim` offer them to any PyTorch model, and `hf` to those of transformers. These
also work without Triton.

The functions here are the bare launchers. Each has a NumPy twin of the same name in `kernels_ref`.
Outputs come first, belong to the caller and are contiguous. No launcher reads a value back to the
host, so any sequence of them can be captured as a graph. Shape suffixes: B batch, T time,
N = B*T rows, C channels, H heads, D head size, F MLP width, V vocabulary, S context length.
"""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

_HAS_TRITON = find_spec("triton") is not None

if _HAS_TRITON:
    from kernels_triton._widen import widen
    from kernels_triton.adamw import adamw_update, adjust_loss_scale, plan_update
    from kernels_triton.attention import attention_backward, attention_forward
    from kernels_triton.attention_decode import attention_decode
    from kernels_triton.branch import add_branch, bias_backward, dropout_backward
    from kernels_triton.centring import subtract_row
    from kernels_triton.classifier import (
        cross_entropy,
        cross_entropy_backward,
        logit_statistics,
        split_cross_entropy,
    )
    from kernels_triton.draw import draw_tokens, likeliest_tokens
    from kernels_triton.embedding import embedding_backward, embedding_forward
    from kernels_triton.gelu import gelu_backward, gelu_forward
    from kernels_triton.lamb import lamb_moments, lamb_update
    from kernels_triton.layernorm import layernorm_backward, layernorm_forward
    from kernels_triton.linear import (
        linear_add,
        linear_backward_input,
        linear_backward_weight,
        linear_forward,
    )
    from kernels_triton.linear_classifier import linear_cross_entropy
    from kernels_triton.linear_gelu import linear_gelu_backward, linear_gelu_forward
    from kernels_triton.memory import (
        between_graphs,
        capture,
        clear,
        download,
        free_bytes,
        snapshot,
        upload,
        zeros,
    )
    from kernels_triton.muon import (
        muon_direction,
        muon_update,
        newton_schulz_step,
        normalize_matrices,
    )
    from kernels_triton.outliers import skip_outliers
    from kernels_triton.qk_norm import qk_norm_backward, qk_norm_forward
    from kernels_triton.reduce import sum_squares, total
    from kernels_triton.rotary import rotary, rotate_heads
    from kernels_triton.swiglu import (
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


if not TYPE_CHECKING:  # or a type checker would take any name

    def __getattr__(name: str) -> object:
        if name in ("hf", "nn", "ops", "optim"):
            return import_module(f"{__name__}.{name}")
        if name in __all__:
            raise ImportError(
                f"{name} needs Triton, which comes with torch's CUDA and ROCm builds for Linux. "
                "On Windows, use WSL2 or run `pip install triton-windows`"
            )
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
