"""GPT-2 as a PyTorch user who wants speed writes it: the peer for whole steps.

It gets SDPA, a padded vocabulary with no mask, 16-bit autocast, fused AdamW and pinned uploads, and
the loss is compiled along with the model. Nothing is read back during a step.
"""

from importlib.util import find_spec
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from gpt2._model.architecture import ModelConfig
from gpt2._model.sizes import specs
from gpt2._model.spec import WeightReader
from gpt2.config import TrainConfig

HAS_LIGER = find_spec("liger_kernel") is not None


class Block(nn.Module):
    def __init__(self, config: ModelConfig, norm: Any) -> None:
        super().__init__()
        C, F, self.heads = config.n_embd, config.mlp_width, config.n_head
        self.ln_1, self.ln_2 = norm(C), norm(C)
        self.attn = nn.ModuleDict({"c_attn": nn.Linear(C, 3 * C), "c_proj": nn.Linear(C, C)})
        self.mlp = nn.ModuleDict({"c_fc": nn.Linear(C, F), "c_proj": nn.Linear(F, C)})

    def forward(self, x: Tensor) -> Tensor:
        packed = self.attn["c_attn"](self.ln_1(x))
        q, k, v = (t.unflatten(2, (self.heads, -1)).transpose(1, 2) for t in packed.chunk(3, 2))
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.attn["c_proj"](attended.transpose(1, 2).flatten(2))
        wide = functional.gelu(self.mlp["c_fc"](self.ln_2(x)), approximate="tanh")
        return x + self.mlp["c_proj"](wide)


class GPT2(nn.Module):
    def __init__(self, config: ModelConfig, liger: bool) -> None:
        super().__init__()
        norm: Any = nn.LayerNorm
        self.fused_loss = None
        if liger:
            from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss, LigerLayerNorm

            self.fused_loss = LigerFusedLinearCrossEntropyLoss()

            def norm(width: int) -> nn.Module:
                return LigerLayerNorm(width, eps=config.norm_eps, bias=True)

        self.wte = nn.Embedding(config.padded_vocab_size, config.n_embd)
        self.wpe = nn.Embedding(config.context, config.n_embd)
        self.h = nn.Sequential(*(Block(config, norm) for _ in range(config.n_layer)))
        self.ln_f = norm(config.n_embd)

    def forward(self, inputs: Tensor, targets: Tensor) -> Tensor:
        x = self.wte(inputs) + self.wpe.weight[: inputs.shape[1]]
        normed = self.ln_f(self.h(x)).flatten(0, 1)
        if self.fused_loss is not None:
            return self.fused_loss(self.wte.weight, normed, targets.flatten())
        return functional.cross_entropy(
            functional.linear(normed, self.wte.weight), targets.flatten()
        )


class Baseline:
    """`mode` is "eager", "liger", "compile" or "reduce-overhead"."""

    def __init__(
        self, mode: str, config: ModelConfig, read: WeightReader, optimizer: TrainConfig,
        lr: float, device: str, dtype: str,
    ) -> None:  # fmt: skip
        with torch.device(device):
            self.model = GPT2(config, liger=mode == "liger")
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
        if mode in ("compile", "reduce-overhead"):
            self.loss = torch.compile(self.model, mode=None if mode == "compile" else mode)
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
