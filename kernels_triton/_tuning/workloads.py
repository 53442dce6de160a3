"""Each kernel's arguments at a model's shapes, for the report, the tuner and the benchmarks."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

import kernels_triton

# Calls a kernel, given its name and its arguments.
Call = Callable[[str, dict[str, Any]], None]


def launch(function: str, arguments: dict[str, Any]) -> None:
    getattr(kernels_triton, function)(**arguments)


@dataclass(frozen=True)
class Shape:
    """The defaults are GPT-2 124M at llm.c's batch size."""

    batch: int = 64
    time: int = 1024
    heads: int = 12
    head_size: int = 64
    vocab_size: int = 50257
    dtype: str = "bfloat16"
    queries_per_key: int = 1
    width: int = 0  # 0 means that of the heads together
    mlp_width: int = 0  # 0 means four widths
    has_swiglu: bool = False
    has_qk_norm: bool = False

    @property
    def stream_width(self) -> int:
        return self.width or self.heads * self.head_size


@dataclass(frozen=True)
class _Recipe:
    """A kernel's arguments, by name. The suffix of a random tensor's name gives its shape."""

    narrow: str = ""  # random tensors of the model's type
    wide: str = ""  # random tensors of fp32
    special: str = ""  # arguments that cannot be noise, from `_special_arguments`
    settings: dict[str, Any] = field(default_factory=dict)
    N: str = "B T"  # the sizes whose product is N
    saved: str = ""  # arguments of the forward kernel, as that leaves them


_OVERWRITE = {"accumulate": False}
_BETAS = {"beta1": 0.9, "beta2": 0.95}
_UPDATE = {"eps": 1e-8, "weight_decay": 0.1}
_LARGEST_BUCKET = "V C"  # that of the token embedding

_RECIPES = {
    "attention_forward": _Recipe(narrow="out_BTHD qkv_BT3HD", wide="lse_BHT"),
    "attention_backward": _Recipe(
        narrow="dqkv_BT3HD dout_BTHD",
        wide="dbias_3HD",
        settings=_OVERWRITE,
        saved="out_BTHD lse_BHT qkv_BT3HD",
    ),
    "attention_decode": _Recipe(narrow="out_BHD cache_BH2SD qkv_B3HD", special="position_1"),
    "layernorm_forward": _Recipe(
        narrow="out_NC residual_NC weight_C bias_C stream_NC branch_NC branch_bias_C",
        wide="mean_N rstd_N",
        settings={"eps": 1e-5},
    ),
    "layernorm_backward": _Recipe(
        narrow="dstream_NC dout_NC out_NC",
        wide="dweight_C dbias_C",
        settings=_OVERWRITE | {"add_to_stream": True},
        saved="stream_NC mean_N rstd_N weight_C bias_C",
    ),
    "gelu_forward": _Recipe(narrow="out_NF x_NF bias_F"),
    "gelu_backward": _Recipe(narrow="grad_NF x_NF bias_F", wide="dbias_F", settings=_OVERWRITE),
    "linear_gelu_forward": _Recipe(narrow="out_NF pre_NF x_NC weight_FC bias_F"),
    "linear_gelu_backward": _Recipe(
        narrow="dpre_NF dnext_NC next_weight_CF pre_NF bias_F", wide="dbias_F", settings=_OVERWRITE
    ),
    "cross_entropy": _Recipe(
        narrow="logits_NV",
        wide="losses_N",
        special="targets_N vocab_size loss_scale_1",
        settings={"scale": 1.0},
        N="chunk",
    ),
    "embedding_forward": _Recipe(narrow="out_NC wte_VC wpe_SC", special="tokens_BT"),
    "embedding_backward": _Recipe(narrow="dout_NC", wide="dwte_VC", special="tokens_BT"),
    "sum_squares": _Recipe(wide="x_N", special="partials_P", N=_LARGEST_BUCKET),
    "adamw_update": _Recipe(
        narrow="rounded_N",
        wide="master_N m_N v_N grads_N",
        special="lr_1 plan_3 decayed",
        settings=_BETAS | _UPDATE,
        N=_LARGEST_BUCKET,
    ),
    "rotary": _Recipe(narrow="qkv_BT3HD", special="turns_2SR"),
    "lamb_moments": _Recipe(
        wide="master_N m_N v_N grads_N",
        special="squares_2P plan_3",
        settings=_BETAS | _UPDATE,
        N=_LARGEST_BUCKET,
    ),
    "lamb_update": _Recipe(
        narrow="rounded_N",
        wide="master_N m_N v_N",
        special="squares_2P lr_1 plan_3",
        settings=_UPDATE,
        N=_LARGEST_BUCKET,
    ),
    "muon_direction": _Recipe(
        narrow="direction_N", wide="m_N grads_N", special="plan_3", settings={"beta": 0.95}, N="F C"
    ),
    "normalize_matrices": _Recipe(narrow="out_KRC x_KRC", settings={"eps": 1e-7}),
    "muon_update": _Recipe(
        narrow="rounded_N direction_N",
        wide="master_N",
        special="lr_1 plan_3",
        settings={"scale": 1.0, "weight_decay": 0.1},
        N="F C",
    ),
    "swiglu_forward": _Recipe(narrow="out_NF x_N2F"),
    "swiglu_backward": _Recipe(narrow="dx_N2F dout_NF x_N2F"),
    "qk_norm_forward": _Recipe(
        narrow="out_BT3HD qkv_BT3HD q_weight_D k_weight_D",
        special="turns_2SR",
        settings={"eps": 1e-6},
    ),
    "qk_norm_backward": _Recipe(
        narrow="dqkv_BT3HD qkv_BT3HD q_weight_D k_weight_D",
        wide="dq_weight_D dk_weight_D",
        special="turns_2SR",
        settings=_OVERWRITE | {"eps": 1e-6},
    ),
    "linear_cross_entropy": _Recipe(
        narrow="dx_NC work_NV x_NC weight_VC",
        wide="losses_N dweight_VC",
        special="targets_N vocab_size loss_scale_1",
        settings=_OVERWRITE,
        N="chunk",
    ),
    "subtract_row": _Recipe(narrow="out_NC", wide="x_NC row_C", N="V"),
    "draw_tokens": _Recipe(
        wide="logits_NV", special="tokens_N vocab_size uniforms_N settings_3", N="B"
    ),
}
NAMES = tuple(_RECIPES)


def _sizes(shape: Shape, recipe: _Recipe) -> dict[str, int]:
    """The size that each letter of a suffix stands for."""
    mlp_width = shape.mlp_width or 4 * shape.stream_width
    sizes = {
        "B": shape.batch,
        "T": shape.time,
        "S": shape.time,
        "H": shape.heads,
        "G": shape.queries_per_key,
        "D": shape.head_size,
        "C": shape.stream_width,
        "F": mlp_width,
        "V": -(-shape.vocab_size // 128) * 128,
        "K": 6,  # matrices in one of Muon's batches
        "R": mlp_width,  # and the rows of each
        "2": 2,
        "3": shape.queries_per_key + 2,  # packed QKV has G sets of queries, the keys and the values
        "chunk": min(shape.batch * shape.time, 8192),  # the model gives its head rows in chunks
    }
    return sizes | {"N": math.prod(sizes[factor] for factor in recipe.N.split())}


def _random(name: str, sizes: dict[str, int], dtype: torch.dtype, where: torch.device) -> Tensor:
    axes = name.rpartition("_")[2]
    if not axes.isalpha():  # in packed QKV and in the cache, H counts the heads of keys
        sizes = sizes | {"H": sizes["H"] // sizes["G"]}
    tensor = torch.empty([sizes[axis] for axis in axes], dtype=dtype, device=where)
    if where.type == "meta":
        return tensor
    is_weight_matrix = name in ("weight_FC", "next_weight_CF", "weight_VC")
    tensor.normal_(0, sizes["C"] ** -0.5 if is_weight_matrix else 1.0)
    return tensor.abs_() if name == "v_N" else tensor  # Adam's v is a mean of squares


def _special_arguments(sizes: dict[str, int], vocab_size: int) -> dict[str, Any]:
    """The arguments whose values have a meaning, for all kernels. The tensors are on the host."""

    def tokens(*size: int) -> Tensor:
        """Ids with Zipf's law, as in text: the commonest tokens make the longest runs."""
        return torch.as_tensor(vocab_size ** torch.rand(size) - 1, dtype=torch.int32)

    angles_SR = 7 * torch.rand(sizes["S"], sizes["D"] // 2)
    return {
        "tokens_BT": tokens(sizes["B"], sizes["T"]),
        "targets_N": tokens(sizes["chunk"]),
        "vocab_size": vocab_size,
        "loss_scale_1": torch.ones(1),
        "turns_2SR": torch.stack([angles_SR.cos(), angles_SR.sin()]),
        # For the optimizers
        "partials_P": torch.zeros(1024),
        "squares_2P": torch.ones(2, 512),
        "lr_1": torch.tensor([1e-3]),
        "plan_3": torch.tensor([1.0, 0.1, 0.05]),
        "decayed": sizes["N"],
        # For decoding
        "position_1": torch.tensor([sizes["T"] - 1], dtype=torch.int32),
        "tokens_N": tokens(sizes["B"]),
        "uniforms_N": torch.full([sizes["B"]], 0.5),
        "settings_3": torch.tensor([0.8, 50, 0.9]),
    }


def build(
    function: str, shape: Shape, where: torch.device | None = None, call: Call = launch
) -> dict[str, Any]:
    """Fresh random arguments for one of `NAMES`, by default on Triton's current device.

    A backward kernel reads what its forward kernel has written, so `call` runs that one first.
    """
    if where is None:
        from kernels_triton._support import device  # only this needs Triton

        where = device.current().torch_device
    recipe = _RECIPES[function]
    sizes = _sizes(shape, recipe)
    arguments = dict(recipe.settings)
    for name in recipe.narrow.split():
        arguments[name] = _random(name, sizes, getattr(torch, shape.dtype), where)
    for name in recipe.wide.split():
        arguments[name] = _random(name, sizes, torch.float32, where)
    special = _special_arguments(sizes, shape.vocab_size)
    for name in recipe.special.split():
        value = special[name]
        arguments[name] = value.to(where) if torch.is_tensor(value) else value

    if recipe.saved:
        forward = function.replace("backward", "forward")
        of_forward = build(forward, shape, where)
        call(forward, of_forward)
        arguments |= {name: of_forward[name] for name in recipe.saved.split()}
    return arguments
