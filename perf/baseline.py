"""The model as a PyTorch user who wants speed writes it: the peer for whole steps.

It gets SDPA, a padded vocabulary with no mask, 16-bit autocast, fused AdamW and pinned uploads, and
the loss is compiled along with the model. Nothing is read back during a step. On a CPU, where
padding is only more work, the vocabulary has none.

The "strongest" mode has every further advantage that we have: a residual stream in 16 bits, and a
loss that never holds all the logits. It compiles with max-autotune, coordinate descent and graphs.
"""

import functools
from importlib.util import find_spec
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from gpt2._model.architecture import ModelConfig
from gpt2._model.spec import WeightReader
from gpt2._model.transformer import specs
from gpt2.config import TrainConfig

HAS_LIGER = find_spec("liger_kernel") is not None
_COMPILER_OPTIONS: dict[str, dict[str, Any]] = {
    "compile": {},
    "reduce-overhead": {"triton.cudagraphs": True},
    "strongest": {
        "triton.cudagraphs": True,
        "max_autotune": True,
        "coordinate_descent_tuning": True,
    },
}
_CHUNK_ROWS = 8192  # as in our own head


class ChunkedLoss(torch.autograd.Function):
    """The head and its mean loss. Forward finds each chunk's gradients, and drops its logits."""

    @staticmethod
    def forward(context: Any, normed: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
        narrow, ids = weight.to(normed.dtype), torch.arange(len(weight), device=weight.device)
        losses, dnormed, dweight = [], [], torch.zeros_like(weight)
        for x, wanted in zip(normed.split(_CHUNK_ROWS), targets.split(_CHUNK_ROWS), strict=True):
            log_probabilities = (x @ narrow.T).float().log_softmax(1)
            losses.append(functional.nll_loss(log_probabilities, wanted, reduction="sum"))
            dlogits = (log_probabilities.exp() - (ids == wanted[:, None]).float()).to(x.dtype)
            dnormed.append(dlogits @ narrow)
            dweight = dweight + dlogits.T @ x
        context.save_for_backward(torch.cat(dnormed), dweight)
        return torch.stack(losses).sum() / len(targets)

    @staticmethod
    def backward(context: Any, dloss: Tensor) -> tuple[Tensor, Tensor, None]:
        dnormed, dweight = context.saved_tensors
        share = dloss / len(dnormed)
        return (dnormed.float() * share).to(dnormed.dtype), dweight * share, None


class Block(nn.Module):
    def __init__(self, config: ModelConfig, norm: Any) -> None:
        super().__init__()
        C, F, D = config.n_embd, config.mlp_dim, config.head_dim
        self.config, bias = config, config.biases == "all"
        self.ln_1, self.ln_2 = norm(C), norm(C)
        self.attn = nn.ModuleDict({"c_attn": nn.Linear(C, 3 * C, bias)})
        self.attn["c_proj"] = nn.Linear(C, C, bias)
        if config.qk_norm:
            self.attn.update({"q_norm": norm(D), "k_norm": norm(D)})
        self.mlp = nn.ModuleDict({"c_fc": nn.Linear(C, F * (1 + (config.mlp == "swiglu")), bias)})
        self.mlp["c_proj"] = nn.Linear(F, C, bias)

    def forward(self, x: Tensor, cos_sin: Tensor | None) -> Tensor:
        config, packed = self.config, self.attn["c_attn"](self.ln_1(x))
        q, k, v = (t.unflatten(2, (config.n_head, -1)).transpose(1, 2) for t in packed.chunk(3, 2))
        if config.qk_norm:
            q, k = self.attn["q_norm"](q), self.attn["k_norm"](k)
        if cos_sin is not None:
            q, k = _rotated(q, *cos_sin).type_as(v), _rotated(k, *cos_sin).type_as(v)
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.attn["c_proj"](attended.transpose(1, 2).flatten(2))

        hidden = self.mlp["c_fc"](self.ln_2(x))
        if config.mlp == "swiglu":
            gate, up = hidden.chunk(2, -1)
            return x + self.mlp["c_proj"](functional.silu(gate) * up)
        form = "tanh" if config.gelu == "tanh" else "none"
        return x + self.mlp["c_proj"](functional.gelu(hidden, approximate=form))


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


class GPT2(nn.Module):
    """GPT-2 with or without biases, or Qwen3's block with a head of keys for each of queries."""

    def __init__(self, config: ModelConfig, mode: str, vocab_size: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.is_strongest, self.dtype = mode == "strongest", dtype
        norm: Any = functools.partial(nn.LayerNorm, bias=config.biases == "all")
        if config.norm == "rmsnorm":
            norm = functools.partial(nn.RMSNorm, eps=config.norm_eps)
        self.fused_loss = None
        if mode == "liger":
            from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss, LigerLayerNorm

            self.fused_loss = LigerFusedLinearCrossEntropyLoss()

            def norm(width: int) -> nn.Module:
                return LigerLayerNorm(width, eps=config.norm_eps, bias=True)

        self.wte = nn.Embedding(vocab_size, config.n_embd)
        self.wpe = None if config.rotary_pairs else nn.Embedding(config.context, config.n_embd)
        self.h = nn.ModuleList(Block(config, norm) for _ in range(config.n_layer))
        self.ln_f = norm(config.n_embd)
        frequencies = config.rotary_base ** -(
            torch.arange(config.rotary_pairs) / config.rotary_pairs
        )
        angles = torch.outer(torch.arange(config.context), frequencies)
        self.cos_sin = torch.stack([angles.cos(), angles.sin()])

    def forward(self, inputs: Tensor, targets: Tensor) -> Tensor:
        x, T = self.wte(inputs), inputs.shape[1]
        if self.wpe is not None:
            x = x + self.wpe.weight[:T]
        if self.is_strongest:
            x = x.to(self.dtype)
        for block in self.h:
            x = block(x, self.cos_sin[:, :T] if self.wpe is None else None)
        normed = self.ln_f(x).flatten(0, 1)
        if self.is_strongest:
            return ChunkedLoss.apply(normed.to(self.dtype), self.wte.weight, targets.flatten())
        if self.fused_loss is not None:
            return self.fused_loss(self.wte.weight, normed, targets.flatten())
        return functional.cross_entropy(
            functional.linear(normed, self.wte.weight), targets.flatten()
        )


class Baseline:
    """`mode` is "eager", "liger", "compile", "reduce-overhead" or "strongest"."""

    def __init__(
        self, mode: str, config: ModelConfig, read: WeightReader, optimizer: TrainConfig,
        lr: float, device: str, dtype: str,
    ) -> None:  # fmt: skip
        vocab_size = config.padded_vocab_size if device == "cuda" else config.vocab_size
        with torch.device(device):
            self.model = GPT2(config, mode, vocab_size, getattr(torch, dtype))
        with torch.no_grad():
            for spec in specs(config):
                parameter = self.model.get_parameter(spec.name).zero_()
                parameter[: spec.shape[0]] = torch.from_numpy(read(spec))
        self.parameters = list(self.model.parameters())
        groups = [
            {"params": [p for p in self.parameters if p.ndim > 1]},
            {"params": [p for p in self.parameters if p.ndim == 1], "weight_decay": 0.0},
        ]
        self.optimizer = torch.optim.AdamW(
            groups, lr, (optimizer.beta1, optimizer.beta2), optimizer.eps, optimizer.weight_decay,
            fused=True,
        )  # fmt: skip
        self.loss: Any = self.model
        if mode in _COMPILER_OPTIONS:
            self.loss = torch.compile(self.model, options=_COMPILER_OPTIONS[mode])
        self.scaler = torch.amp.GradScaler(device, enabled=dtype == "float16")
        self.device, self.dtype, self.clip = device, getattr(torch, dtype), optimizer.grad_clip

    def step(self, rows: NDArray[Any]) -> Tensor:
        """The loss and the gradient norm, still on the device."""
        batch = [torch.from_numpy(part.astype("int64")) for part in (rows[:, :-1], rows[:, 1:])]
        if self.device == "cuda":
            batch = [part.pin_memory().to("cuda", non_blocking=True) for part in batch]
        self.optimizer.zero_grad(set_to_none=True)
        narrow = self.dtype != torch.float32
        with torch.autocast(self.device, self.dtype if narrow else None, enabled=narrow):
            loss = self.loss(*batch)
        self.scaler.scale(loss).backward()
        self.scaler.unscale_(self.optimizer)
        norm = nn.utils.clip_grad_norm_(self.parameters, self.clip, foreach=True)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        return torch.stack([loss.detach().float(), norm])
