"""The model in plain PyTorch, with autograd. It shares no code with the product.

It follows a ModelConfig, and refuses one with an option that it has not been taught.
"""

import dataclasses
import math

import torch
from torch.nn import functional

_FOLLOWED = {
    "n_layer", "n_head", "n_embd", "vocab_size", "context", "norm_eps", "rotary_fraction",
    "rotary_base", "tied_head", "parallel_residual", "gelu", "init", "output_init", "init_std",
    "n_kv_head", "head_size", "mlp_width", "norm", "mlp", "qk_norm", "biases", "rotary_scaling",
    "rotary_original_context", "rotary_low_turns", "rotary_high_turns", "embedding_std",
    "branch_norms", "scaled_embedding", "query_scalar", "sliding_window", "window_pattern",
    "sliding_rotary_base", "rotary_pattern", "rotary_scaling_kind", "rotary_magnitude",
    "embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling",
}  # fmt: skip


def leaves(weights, dtype=torch.float64, device="cpu"):
    return {
        name: torch.tensor(values, dtype=dtype, device=device, requires_grad=True)
        for name, values in weights.items()
    }


def _slides(config, layer):
    return config.sliding_window and (config.window_pattern * (layer + 1))[layer] == "S"


def _rotated(x, config, layer):
    """Element i of each head and element i + R are one complex number, for i below R."""
    pairs = int(x.shape[-1] * config.rotary_fraction) // 2
    if not pairs or (config.rotary_pattern * (layer + 1))[layer] == "N":
        return x
    if _slides(config, layer) and config.sliding_rotary_base:
        config = dataclasses.replace(
            config, rotary_base=config.sliding_rotary_base, rotary_scaling=1
        )
    assert config.rotary_scaling_kind != "yarn"  # transformers is the oracle for that
    steps = torch.arange(max(pairs, x.shape[-2]), dtype=x.dtype, device=x.device)
    frequencies = config.rotary_base ** (-steps[:pairs] / pairs)
    turns = config.rotary_original_context * frequencies / math.tau
    low, high = config.rotary_low_turns, config.rotary_high_turns
    kept = ((turns - low) / (high - low)).clamp(0, 1) * (config.rotary_scaling_kind == "llama3")
    frequencies = torch.lerp(frequencies / config.rotary_scaling, frequencies, kept)
    angles = torch.outer(steps[: x.shape[-2]], frequencies)
    numbers = torch.complex(x[..., :pairs], x[..., pairs : 2 * pairs]) * torch.exp(1j * angles)
    return torch.cat([numbers.real, numbers.imag, x[..., 2 * pairs :]], -1)


def logits(w, tokens, config):
    assert {field.name for field in dataclasses.fields(config)} <= _FOLLOWED
    batch, time = tokens.shape
    future = torch.ones(time, time, dtype=torch.bool, device=tokens.device).triu(1)

    def norm(x, name, kind=config.norm):
        weight, bias = w[f"{name}.weight"], w.get(f"{name}.bias")
        if kind == "rmsnorm":
            return functional.rms_norm(x, x.shape[-1:], weight, config.norm_eps)
        return functional.layer_norm(x, x.shape[-1:], weight, bias, config.norm_eps)

    def linear(x, name):
        return functional.linear(x, w[f"{name}.weight"], w.get(f"{name}.bias"))

    def attention(x, block):
        packed = linear(norm(x, f"{block}.ln_1"), f"{block}.attn.c_attn")
        kv_heads = config.n_kv_head or config.n_head
        sets = config.n_head // kv_heads + 2
        packed = packed.view(batch, time, sets, kv_heads, -1).permute(0, 3, 2, 1, 4)
        q, k, v = packed.split([sets - 2, 1, 1], 2)
        if config.qk_norm:
            q = norm(q, f"{block}.attn.q_norm", "rmsnorm")
            k = norm(k, f"{block}.attn.k_norm", "rmsnorm")
        layer, hidden = int(block[2:]), future
        scores = _rotated(q, config, layer) @ _rotated(k, config, layer).mT
        scores = scores * (
            config.attention_multiplier or (config.query_scalar or q.shape[-1]) ** -0.5
        )
        if _slides(config, layer):
            hidden = future | torch.ones_like(future).tril(-config.sliding_window)
        attended = scores.masked_fill(hidden, -math.inf).softmax(-1) @ v
        return linear(attended.permute(0, 3, 1, 2, 4).flatten(2), f"{block}.attn.c_proj")

    def mlp(x, block):
        hidden = linear(norm(x, f"{block}.ln_2"), f"{block}.mlp.c_fc")
        form = {"tanh": "tanh", "erf": "none"}[config.gelu]
        if config.mlp != "gelu":
            gate, up = hidden.chunk(2, -1)
            is_silu = config.mlp == "swiglu"
            gate = functional.silu(gate) if is_silu else functional.gelu(gate, approximate=form)
            return linear(gate * up, f"{block}.mlp.c_proj")
        return linear(functional.gelu(hidden, approximate=form), f"{block}.mlp.c_proj")

    x = w["wte.weight"][tokens]
    if not config.rotary_fraction:
        x = x + w["wpe.weight"][:time]
    if config.scaled_embedding:
        x = x * math.sqrt(config.n_embd)
    x, r = x * config.embedding_multiplier, config.residual_multiplier
    for block in (f"h.{layer}" for layer in range(config.n_layer)):
        if config.parallel_residual:
            x = x + r * (attention(x, block) + mlp(x, block))
        elif config.branch_norms:
            x = x + norm(attention(x, block), f"{block}.ln_1_post")
            x = x + norm(mlp(x, block), f"{block}.ln_2_post")
        else:
            x = x + r * attention(x, block)
            x = x + r * mlp(x, block)
    head = w["wte.weight" if config.tied_head else "lm_head.weight"]
    return norm(x, "ln_f") @ head.T / config.logits_scaling


def loss(w, rows, config, scored=None):
    """The mean loss on rows of T + 1 tokens, over the targets that `scored` picks or over all."""
    rows = torch.as_tensor(rows, dtype=torch.int64, device=w["wte.weight"].device)
    predicted, targets = logits(w, rows[:, :-1], config), rows[:, 1:]
    if scored is not None:
        targets = targets.masked_fill(~torch.as_tensor(scored), -100)
    return functional.cross_entropy(predicted.flatten(0, 1), targets.flatten())
