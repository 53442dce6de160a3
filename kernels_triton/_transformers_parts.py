"""The parts that `hf.patch` puts into a model of transformers.

Attention goes through transformers' registries. Every other module becomes an instance of a
subclass with a new `forward`, so that its parameters, hooks and name stay, and so do those of other
models. At each call, whatever our kernels cannot take goes to the original code.
"""

import contextlib
import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel, activations
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import causal_mask_function, sdpa_mask
from transformers.modeling_outputs import CausalLMOutputWithCrossAttentions, CausalLMOutputWithPast

from kernels_triton import ops
from kernels_triton._support import MAX_HEAD_SIZE, MAX_WIDTH

_NAME = "kernels_triton"
_FAMILIES = dict(gpt2="GPT2", gpt_neox="GPTNeoX", llama="Llama", qwen2="Qwen2", qwen3="Qwen3")
_GELUS = ("gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh")  # all but the first are by tanh

# Is given the original forward, the module, and the call's arguments.
_Forward = Callable[..., Any]


class UnsuitedError(Exception):
    """Why a part of this model stays as it is."""


def find_model(model: nn.Module) -> Any:
    found = next((each for each in model.modules() if isinstance(each, PreTrainedModel)), None)
    if found is None or found.config.model_type not in _FAMILIES:
        kind = type(model).__name__ if found is None else found.config.model_type
        raise TypeError(f"patch takes transformers' {', '.join(_FAMILIES.values())}, not {kind}")
    return found


def _is_served(*tensors: Tensor) -> bool:
    types = (torch.float32, torch.bfloat16, torch.float16)
    return all(
        (x.is_cpu or x.is_cuda) and x.dtype in types and not hasattr(x, "placements")
        for x in tensors
    )


@functools.cache
def _subclass(original: Any, ours: _Forward) -> Any:
    """A subclass with our forward, and the name and signature that transformers reads."""

    @functools.wraps(original.forward)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return ours(original.forward, self, *args, **kwargs)

    def reduce(self: nn.Module, protocol: int) -> Any:
        return _new_instance, (original, ours), self.__getstate__()

    members = {"forward": forward, "__reduce_ex__": reduce, "_patched_with": ours}
    return type(original.__name__, (original,), members | {"__module__": original.__module__})


def _new_instance(original: Any, ours: _Forward) -> Any:
    """For pickle and deepcopy, which could not find the subclass by its name."""
    return object.__new__(_subclass(original, ours))


def _replace(modules: list[nn.Module], ours: _Forward, if_none: str) -> int:
    if any("forward" in vars(module) for module in modules):
        raise UnsuitedError("another library has replaced its forward, so patch the model earlier")
    if not modules:
        raise UnsuitedError(if_none)
    for module in modules:
        if getattr(type(module), "_patched_with", None) is not ours:
            module.__class__ = _subclass(type(module), ours)  # type: ignore[arg-type]
    return len(modules)


def _named(model: Any, *endings: str) -> list[nn.Module]:
    """The modules of transformers' own classes, such as LlamaMLP for "MLP"."""
    names = [_FAMILIES[model.config.model_type] + ending for ending in endings]

    def is_theirs(kind: Any) -> bool:
        owner = next(base for base in kind.__mro__ if "forward" in vars(base))
        return owner.__name__ in names and owner.__module__.startswith("transformers.")

    return [module for module in model.modules() if is_theirs(type(module))]


def _mask(**options: Any) -> Tensor | None:
    """PyTorch's mask; or for packed rows with no padding, each token's document as (B, T)."""
    batch_size, kv_length = options["batch_size"], options["kv_length"]
    q_length = options.get("q_length") or len(options["cache_position"])  # before transformers 5.4
    sees = options.get("mask_function", causal_mask_function)
    is_packed = (
        sees is not causal_mask_function
        and 1 < q_length == kv_length
        and all(options.get(name) is None for name in ("attention_mask", "local_size"))
        and not (options.get("use_vmap") or options.get("allow_is_bidirectional_skip"))
        and getattr(options.get("config"), "is_causal", True)
    )
    if not is_packed:
        return sdpa_mask(**options)
    device = options["device"] if "q_length" in options else options["cache_position"].device
    rows, times = (torch.arange(n, device=device) for n in (batch_size, q_length))
    goes_on = sees(rows[:, None], rows[:1], times[None], (times - 1).clamp(min=0)[None])
    return torch.cumsum(~goes_on.expand(batch_size, -1), 1)


def _attention(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, attention_mask: Tensor | None,
    dropout: float = 0.0, scaling: float | None = None, **options: Any,
) -> tuple[Tensor, None]:  # fmt: skip
    mask, documents = attention_mask, None
    if mask is not None and mask.ndim == 2:
        mask, documents = None, mask
    is_causal = module.is_causal if options.get("is_causal") is None else options["is_causal"]
    is_whole = 1 < q.shape[2] == k.shape[2]  # and not decoded against a cache
    if mask is None and is_causal and is_whole and dropout < 1 and _is_served(q, k, v):
        out = ops.flash_attention(
            q, k, v, dropout_p=dropout, scale=scaling, enable_gqa=True, documents=documents
        )
        return out.transpose(1, 2), None
    if documents is not None:
        mask = (documents[:, None, :, None] == documents[:, None, None, :]).tril()
    return sdpa_attention_forward(module, q, k, v, mask, dropout, scaling, **options)


AttentionInterface.register(_NAME, _attention)
AttentionMaskInterface.register(_NAME, _mask)


def replace_attention(model: Any) -> int:
    config = model.config
    if config._attn_implementation not in ("sdpa", _NAME):
        raise UnsuitedError(f"it was loaded with {config._attn_implementation}, and not with sdpa")
    head_size = (
        getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    )
    if head_size > MAX_HEAD_SIZE:
        raise UnsuitedError(f"its heads of {head_size} are larger than {MAX_HEAD_SIZE}")
    if getattr(config, "add_cross_attention", False):
        raise UnsuitedError("it has cross-attention")
    own = copy.deepcopy(config)  # other models may have been made from the same one
    own._attn_implementation = _NAME
    for module in model.modules():
        if vars(module).get("config") is config:
            module.config = own
    return int(config.num_hidden_layers)


def _norm(original: _Forward, norm: Any, x: Tensor) -> Tensor:
    if norm.weight is None or not _is_served(x, norm.weight) or norm.weight.numel() > MAX_WIDTH:
        return original(norm, x)  # type: ignore[no-any-return]
    if isinstance(norm, nn.LayerNorm):
        return ops.layer_norm(x, norm.weight, norm.bias, norm.eps)
    out = ops.rms_norm(x, norm.weight, norm.variance_epsilon)
    return out.to(torch.promote_types(x.dtype, norm.weight.dtype))


def replace_norms(model: Any) -> int:
    plain = (nn.LayerNorm, _subclass(nn.LayerNorm, _norm))
    norms = [module for module in model.modules() if type(module) in plain]
    return _replace(norms + _named(model, "RMSNorm"), _norm, "they are of another kind")


def _gelu(original: _Forward, module: Any, x: Tensor) -> Any:
    is_exact = isinstance(module, activations.GELUActivation)
    return ops.gelu(x, "none" if is_exact else "tanh") if _is_served(x) else original(module, x)


def _swiglu(original: _Forward, mlp: Any, x: Tensor) -> Any:
    if not _is_served(x):
        return original(mlp, x)
    gate, up = mlp.gate_proj(x), mlp.up_proj(x)
    return mlp.down_proj(ops.swiglu(gate, up) if _is_served(gate, up) else mlp.act_fn(gate) * up)


def replace_activation(model: Any) -> int:
    mlps: list[Any] = _named(model, "MLP")
    if model.config.model_type in ("gpt2", "gpt_neox"):
        gelus = tuple(type(activations.ACT2FN[name]) for name in _GELUS)
        return _replace([x.act for x in mlps if isinstance(x.act, gelus)], _gelu, "it is not GELU")
    silus = nn.SiLU, type(activations.ACT2FN["silu"])
    return _replace([x for x in mlps if isinstance(x.act_fn, silus)], _swiglu, "it is not SwiGLU")


def _has_plain_head(model: Any) -> bool:
    """Whether the head and loss are still transformers' own. PEFT or a user may change them."""
    head = model.get_output_embeddings()
    if type(head) is not nn.Linear or head.bias is not None or not _is_served(head.weight):
        return False
    is_hooked = head._forward_hooks or head._forward_pre_hooks or "forward" in vars(head)
    return not is_hooked and not hasattr(model, "_loss_function")


def _causal_model(original: _Forward, model: Any, *args: Any, **options: Any) -> Any:
    """In training with labels, go from the last hidden states to the loss with no logits."""
    inputs = dict(options)
    labels, kept = inputs.pop("labels", None), inputs.pop("logits_to_keep", 0)
    wants_tuple = inputs.pop("return_dict", None) is False or not model.config.return_dict
    is_usual = len(args) <= 1 and isinstance(kept, int) and not kept and not wants_tuple
    if labels is None or not model.training or not is_usual or not _has_plain_head(model):
        return original(model, *args, **options)

    outputs = model.base_model(*args, **inputs)
    x, weight = outputs.last_hidden_state, model.get_output_embeddings().weight
    ignored, targets = inputs.get("ignore_index", -100), inputs.get("shift_labels")
    if targets is None:
        targets = nn.functional.pad(labels[..., 1:], (0, 1), value=ignored)
    # Trainer passes the count of all the micro-batches that it accumulates.
    count = inputs.get("num_items_in_batch")

    in_fp32: Any = contextlib.nullcontext()
    if x.dtype != torch.float32 and not torch.is_autocast_enabled(x.device.type):
        in_fp32 = torch.autocast(x.device.type, x.dtype)  # under which the loss is not rounded
    with in_fp32:
        targets = targets.to(x.device).reshape(x.shape[:-1])
        loss = ops.linear_cross_entropy(
            x, weight, targets, ignored, "mean" if count is None else "sum"
        )
    if count is not None:
        loss = loss / (count.to(loss.device) if isinstance(count, Tensor) else count)
    others = {name: value for name, value in outputs.items() if name != "last_hidden_state"}
    if model.config.model_type == "gpt2":
        return CausalLMOutputWithCrossAttentions(loss=loss, **others)
    return CausalLMOutputWithPast(loss=loss, **others)


def replace_head(model: Any) -> int:
    models = _named(model, "ForCausalLM", "LMHeadModel")
    if models and not _has_plain_head(model):
        raise UnsuitedError("the head is no plain linear layer, or the loss is not the usual one")
    return _replace(models, _causal_model, "the model has no language head")
