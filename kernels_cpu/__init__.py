"""The trainer's kernels for CPUs: Python that Numba compiles for the machine that it runs on.

They compute in fp32 or bf16, with fp32 sums. Each has the name and the arguments of its twin in
`kernels_ref`, which documents it. What takes little time is left to the twin itself. Unlike the
other two packages, this one serves only the trainer, and promises no name.
"""

# ruff: noqa: F401
from kernels_cpu._widen import widen
from kernels_cpu.adamw import adamw_update
from kernels_cpu.attention import attention_backward, attention_forward
from kernels_cpu.attention_decode import attention_decode
from kernels_cpu.branch import add_branch, bias_backward, dropout_backward
from kernels_cpu.centring import subtract_row
from kernels_cpu.classifier import cross_entropy, logit_statistics, split_cross_entropy
from kernels_cpu.embedding import embedding_backward, embedding_forward
from kernels_cpu.gelu import gelu_backward, gelu_forward
from kernels_cpu.layernorm import layernorm_backward, layernorm_forward
from kernels_cpu.linear import (
    linear_add,
    linear_backward_input,
    linear_backward_weight,
    linear_forward,
)
from kernels_cpu.linear_classifier import linear_cross_entropy
from kernels_cpu.linear_gelu import linear_gelu_backward, linear_gelu_forward
from kernels_cpu.muon import muon_direction, muon_update, newton_schulz_step, normalize_matrices
from kernels_cpu.qk_norm import qk_norm_backward, qk_norm_forward
from kernels_cpu.reduce import sum_squares
from kernels_cpu.rotary import rotary
from kernels_cpu.swiglu import swiglu_backward, swiglu_forward
from kernels_ref import (
    adjust_loss_scale,
    between_graphs,
    capture,
    clear,
    download,
    draw_tokens,
    free_bytes,
    lamb_moments,
    lamb_update,
    likeliest_tokens,
    plan_update,
    skip_outliers,
    snapshot,
    total,
    upload,
    zeros,
)
