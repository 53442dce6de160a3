"""Each kernel's arguments at a model's shapes, for the report, the tuner and the benchmarks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import kernels_triton

# Makes a kernel's call, given its name and its arguments.
Call = Callable[[str, dict[str, Any]], None]


def _launch(function: str, arguments: dict[str, Any]) -> None:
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
class Workload:
    function: str  # its name in both kernel packages
    arguments: dict[str, Any]

    def run(self) -> None:
        _launch(self.function, self.arguments)


class _Builder:
    def __init__(self, shape: Shape, device: torch.device, call: Call) -> None:
        self.shape, self.device, self.call = shape, device, call
        self.B, self.T, self.H, self.D = shape.batch, shape.time, shape.heads, shape.head_size
        self.N, self.C = self.B * self.T, shape.stream_width
        self.F, self.V = shape.mlp_width or 4 * self.C, -(-shape.vocab_size // 128) * 128
        self.dtype = getattr(torch, shape.dtype)

    def _named(self, names: str, dtype: torch.dtype, scale: float) -> dict[str, Any]:
        """Random tensors, shaped by the suffixes of their names."""
        tensors = {}
        for name in names.split():
            axes = name.rpartition("_")[2]
            size = [int(axis) if axis.isdigit() else getattr(self, axis) for axis in axes]
            if "3HD" in axes:  # packed QKV, whose H counts the heads of keys
                G = self.shape.queries_per_key
                size[-3:-1] = G + 2, self.H // G
            tensors[name] = torch.empty(size, dtype=dtype, device=self.device)
            if self.device.type != "meta":
                tensors[name].normal_(0, scale)
        return tensors

    def narrow(self, names: str, scale: float = 1.0) -> dict[str, Any]:
        return self._named(names, self.dtype, scale)

    def wide(self, names: str) -> dict[str, Any]:
        return self._named(names, torch.float32, 1.0)

    def tokens(self, *size: int) -> Tensor:
        """Ids with Zipf's law, as in text: the commonest tokens make the longest runs."""
        ids = self.shape.vocab_size ** torch.rand(size) - 1
        return ids.to(self.device, torch.int32)

    def floats(self, *values: float) -> Tensor:
        return torch.tensor(values, device=self.device)


def _attention_forward(b: _Builder) -> Workload:
    arguments = b.narrow("out_BTHD qkv_BT3HD") | b.wide("lse_BHT")
    return Workload("attention_forward", arguments)


def _attention_backward(b: _Builder) -> Workload:
    forward = _attention_forward(b)
    b.call(forward.function, forward.arguments)
    arguments = forward.arguments | b.narrow("dqkv_BT3HD dout_BTHD") | b.wide("dbias_3HD")
    return Workload("attention_backward", arguments | {"accumulate": False})


def _attention_decode(b: _Builder) -> Workload:
    cache = b.narrow("cache_BH2TD")["cache_BH2TD"][:, :: b.shape.queries_per_key].contiguous()
    arguments = b.narrow("out_BHD qkv_B3HD") | {"cache_BH2SD": cache}
    arguments["position_1"] = b.floats(b.T - 1).int()
    return Workload("attention_decode", arguments)


def _layernorm_forward(b: _Builder) -> Workload:
    arguments = b.narrow("out_NC residual_NC weight_C bias_C stream_NC branch_NC branch_bias_C")
    arguments |= b.wide("mean_N rstd_N") | {"eps": 1e-5}
    return Workload("layernorm_forward", arguments)


def _layernorm_backward(b: _Builder) -> Workload:
    forward = _layernorm_forward(b)
    b.call(forward.function, forward.arguments)
    saved = "stream_NC", "mean_N", "rstd_N", "weight_C", "bias_C"
    arguments = {name: forward.arguments[name] for name in saved}
    arguments |= b.narrow("dstream_NC dout_NC out_NC") | b.wide("dweight_C dbias_C")
    arguments |= {"add_to_stream": True, "accumulate": False}
    return Workload("layernorm_backward", arguments)


def _gelu_forward(b: _Builder) -> Workload:
    arguments = b.narrow("out_NF x_NF bias_F")
    return Workload("gelu_forward", arguments)


def _gelu_backward(b: _Builder) -> Workload:
    arguments = b.narrow("grad_NF x_NF bias_F") | b.wide("dbias_F") | {"accumulate": False}
    return Workload("gelu_backward", arguments)


def _linear_gelu_forward(b: _Builder) -> Workload:
    arguments = b.narrow("out_NF pre_NF x_NC bias_F") | b.narrow("weight_FC", b.C**-0.5)
    return Workload("linear_gelu_forward", arguments)


def _linear_gelu_backward(b: _Builder) -> Workload:
    arguments = b.narrow("dpre_NF dnext_NC pre_NF bias_F") | b.narrow("next_weight_CF", b.C**-0.5)
    arguments |= b.wide("dbias_F") | {"accumulate": False}
    return Workload("linear_gelu_backward", arguments)


def _cross_entropy(b: _Builder) -> Workload:
    b.N = min(b.N, 8192)  # the model hands over its rows in chunks
    arguments = b.narrow("logits_NV") | b.wide("losses_N") | {"targets_N": b.tokens(b.N)}
    arguments |= {"vocab_size": b.shape.vocab_size, "loss_scale_1": b.floats(1.0), "scale": 1.0}
    return Workload("cross_entropy", arguments)


def _linear_cross_entropy(b: _Builder) -> Workload:
    b.N = min(b.N, 8192)
    arguments = b.narrow("dx_NC work_NV x_NC") | b.narrow("weight_VC", b.C**-0.5)
    arguments |= b.wide("losses_N dweight_VC") | {"targets_N": b.tokens(b.N)}
    arguments |= {"loss_scale_1": b.floats(1.0), "vocab_size": b.shape.vocab_size}
    return Workload("linear_cross_entropy", arguments | {"accumulate": False})


def _subtract_row(b: _Builder) -> Workload:
    b.N = b.V
    return Workload("subtract_row", b.narrow("out_NC") | b.wide("x_NC row_C"))


def _draw_tokens(b: _Builder) -> Workload:
    b.N = b.B
    arguments = b.wide("logits_NV") | {"tokens_N": b.tokens(b.N), "vocab_size": b.shape.vocab_size}
    arguments |= {"uniforms_N": b.floats(*[0.5] * b.N), "settings_3": b.floats(0.8, 50, 0.9)}
    return Workload("draw_tokens", arguments)


def _embedding_forward(b: _Builder) -> Workload:
    arguments = b.narrow("out_NC wte_VC") | {"tokens_BT": b.tokens(b.B, b.T)}
    arguments["wpe_SC"] = b.narrow("wpe_TC")["wpe_TC"]
    return Workload("embedding_forward", arguments)


def _embedding_backward(b: _Builder) -> Workload:
    arguments = b.narrow("dout_NC") | b.wide("dwte_VC") | {"tokens_BT": b.tokens(b.B, b.T)}
    return Workload("embedding_backward", arguments)


def _sum_squares(b: _Builder) -> Workload:
    b.N = b.V * b.C  # the largest bucket: the token embedding
    arguments = b.wide("x_N") | {"partials_P": torch.zeros(1024, device=b.device)}
    return Workload("sum_squares", arguments)


def _adamw_update(b: _Builder) -> Workload:
    b.N = b.V * b.C
    arguments = b.wide("master_N m_N v_N grads_N") | b.narrow("rounded_N")
    arguments["v_N"].abs_()
    arguments |= {"lr_1": b.floats(1e-3), "plan_3": b.floats(1.0, 0.1, 0.05), "decayed": b.N}
    arguments |= {"beta1": 0.9, "beta2": 0.95, "eps": 1e-8, "weight_decay": 0.1}
    return Workload("adamw_update", arguments)


def _turns(b: _Builder) -> Tensor:
    angles = 7 * torch.rand(b.T, b.D // 2)
    return torch.stack([angles.cos(), angles.sin()]).to(b.device)


def _rotary(b: _Builder) -> Workload:
    return Workload("rotary", b.narrow("qkv_BT3HD") | {"turns_2SR": _turns(b)})


def _swiglu_forward(b: _Builder) -> Workload:
    return Workload("swiglu_forward", b.narrow("out_NF x_N2F"))


def _swiglu_backward(b: _Builder) -> Workload:
    return Workload("swiglu_backward", b.narrow("dx_N2F dout_NF x_N2F"))


def _qk_norm_forward(b: _Builder) -> Workload:
    arguments = b.narrow("out_BT3HD qkv_BT3HD q_weight_D k_weight_D")
    return Workload("qk_norm_forward", arguments | {"eps": 1e-6, "turns_2SR": _turns(b)})


def _qk_norm_backward(b: _Builder) -> Workload:
    arguments = b.narrow("dqkv_BT3HD qkv_BT3HD q_weight_D k_weight_D")
    arguments |= b.wide("dq_weight_D dk_weight_D") | {"eps": 1e-6, "accumulate": False}
    return Workload("qk_norm_backward", arguments | {"turns_2SR": _turns(b)})


def _lamb_moments(b: _Builder) -> Workload:
    adam = _adamw_update(b).arguments
    arguments = {name: adam[name] for name in adam.keys() - {"rounded_N", "lr_1", "decayed"}}
    arguments["squares_2P"] = torch.zeros(2, 512, device=b.device)
    return Workload("lamb_moments", arguments)


def _lamb_update(b: _Builder) -> Workload:
    adam = _adamw_update(b).arguments
    arguments = {
        name: adam[name] for name in adam.keys() - {"grads_N", "decayed", "beta1", "beta2"}
    }
    arguments["squares_2P"] = torch.ones(2, 512, device=b.device)
    return Workload("lamb_update", arguments)


def _muon_direction(b: _Builder) -> Workload:
    b.N = b.F * b.C
    arguments = b.narrow("direction_N") | b.wide("m_N grads_N")
    arguments |= {"plan_3": b.floats(1.0, 0.1, 0.05), "beta": 0.95}
    return Workload("muon_direction", arguments)


def _normalize_matrices(b: _Builder) -> Workload:
    b.B = 6  # matrices in a batch
    out, x = b.narrow("out_BFC x_BFC").values()
    return Workload("normalize_matrices", {"out_KRC": out, "x_KRC": x, "eps": 1e-7})


def _muon_update(b: _Builder) -> Workload:
    b.N = b.F * b.C
    arguments = b.wide("master_N") | b.narrow("rounded_N direction_N")
    arguments |= {"lr_1": b.floats(1e-3), "plan_3": b.floats(1.0, 0.1, 0.05)}
    return Workload("muon_update", arguments | {"scale": 1.0, "weight_decay": 0.1})


_RECIPES: dict[str, Callable[[_Builder], Workload]] = {
    recipe.__name__[1:]: recipe
    for recipe in (
        _attention_forward, _attention_backward, _attention_decode,
        _layernorm_forward, _layernorm_backward, _gelu_forward, _gelu_backward,
        _linear_gelu_forward, _linear_gelu_backward, _cross_entropy,
        _embedding_forward, _embedding_backward, _sum_squares, _adamw_update,
        _rotary, _lamb_moments, _lamb_update, _muon_direction, _normalize_matrices, _muon_update,
        _swiglu_forward, _swiglu_backward, _qk_norm_forward, _qk_norm_backward,
        _linear_cross_entropy, _subtract_row, _draw_tokens,
    )
}  # fmt: skip
NAMES = tuple(_RECIPES)


def build(
    function: str, shape: Shape, where: torch.device | None = None, call: Call = _launch
) -> Workload:
    """Fresh random arguments for one of `NAMES`, by default on Triton's current device.

    Those of a backward kernel hold what its forward has left, for which that is run by `call`.
    """
    if where is None:
        from kernels_triton._support import device  # only this needs Triton

        where = device.current().torch_device
    return _RECIPES[function](_Builder(shape, where, call))
