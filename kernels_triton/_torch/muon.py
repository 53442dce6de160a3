"""Muon's step as a PyTorch optimizer. Its formulas are in `kernels_ref/muon.py`."""

import math
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from kernels_triton._torch.optimizer import (
    Group,
    WideOptimizer,
    is_being_captured,
    local,
    refresh_master,
)
from kernels_triton._torch.serving import Server

_BATCH_ELEMENTS = 1 << 24  # matrices of one shape are orthogonalised together, up to this size


def _whole(own: Tensor, like: Any) -> Tensor:
    """Gather a whole matrix from the ranks' parts, which are sharded as `like` is."""
    if local(like) is like:
        return own
    sharded = type(like).from_local(
        own, like.device_mesh, like.placements, shape=like.shape, stride=like.stride()
    )
    return torch.as_tensor(sharded.full_tensor())


def _own_part(whole: Tensor, like: Any) -> Tensor:
    if local(like) is like:
        return whole
    from torch.distributed.tensor import distribute_tensor

    return local(distribute_tensor(whole, like.device_mesh, like.placements, src_data_rank=None))


def _orthogonalised(x_KRC: Tensor, group: Group) -> Tensor:
    """Newton-Schulz's result, in bf16 on a GPU that has it, as PyTorch's Muon computes it."""
    if x_KRC.is_cuda and torch.cuda.is_bf16_supported(including_emulation=False):
        x_KRC = x_KRC.bfloat16()
    kernels, (K, R, C), (a, b, c) = Server(x_KRC), x_KRC.shape, group["ns_coefficients"]
    source, target, work_2KSS = kernels.empty(K, R, C), x_KRC, kernels.empty(2, K, *[min(R, C)] * 2)
    kernels.normalize_matrices(source, x_KRC, eps=group["eps"])
    for _ in range(group["ns_steps"]):
        kernels.newton_schulz_step(target, source, work_2KSS, a=a, b=b, c=c)
        source, target = target, source
    return source


class MuonLike(WideOptimizer):
    _MOMENTS = ("momentum_buffer",)

    def _check(self, group: Group) -> None:
        super()._check(group)
        if not 0 <= group["momentum"] < 1:
            raise ValueError(f"momentum must be from 0 to below 1, not {group['momentum']}")
        if not group["eps"]:
            raise ValueError("eps must be above 0")
        if group["adjust_lr_fn"] not in (None, "original", "match_rms_adamw"):
            raise ValueError('adjust_lr_fn must be "original" or "match_rms_adamw"')

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        if others := [x for x in self.param_groups[-1]["params"] if x.ndim != 2]:
            self.param_groups.pop()
            raise ValueError(
                f"Muon takes only matrices, and not {tuple(others[0].shape)}: use AdamW for it"
            )

    def _update_all(self) -> None:
        batches: list[tuple[Group, list[Tensor]]] = []
        for group in self.param_groups:
            self._check(group)
            alike: dict[Hashable, list[Tensor]] = {}
            for x in (x for x in group["params"] if x.grad is not None and x.numel()):
                self._check_parameter(x)
                if is_being_captured(x) and not self.state.get(x):
                    raise RuntimeError("take one step with these matrices before capturing a graph")
                alike.setdefault((x.shape, x.dtype, x.device), []).append(x)
            for some in alike.values():
                size = max(_BATCH_ELEMENTS // some[0].numel(), 1)
                batches += [(group, some[at : at + size]) for at in range(0, len(some), size)]
        for group, parameters in batches:
            self._update(parameters, group)

    def _update(self, parameters: list[Tensor], group: Group) -> None:
        """Update matrices of one shape. Each `_foreach` call is one launch for all of them."""
        states = list(map(self._state_of, parameters))
        buffers = [state["momentum_buffer"] for state in states]
        momenta = list(map(local, buffers))
        gradients = [self._gradient_of(x).to(momenta[0].dtype) for x in parameters]
        torch._foreach_lerp_(momenta, gradients, 1 - group["momentum"])
        if group["nesterov"]:
            momenta = list(torch._foreach_lerp(gradients, momenta, group["momentum"]))
        directions_KRC = torch.stack(list(map(_whole, momenta, buffers)))

        R, C = parameters[0].shape
        scale = math.sqrt(max(1, R / C))
        if group["adjust_lr_fn"] == "match_rms_adamw":
            scale = 0.2 * math.sqrt(max(R, C))
        lr = group["lr"].reshape(()) if isinstance(group["lr"], Tensor) else group["lr"]
        changes_KRC = _orthogonalised(directions_KRC, group).to(momenta[0].dtype) * (lr * scale)
        masters = list(map(refresh_master, parameters, states))
        torch._foreach_mul_(masters, 1 - lr * group["weight_decay"])
        torch._foreach_sub_(masters, list(map(_own_part, changes_KRC, buffers)))
        if "master" in states[0]:
            torch._foreach_copy_([local(x).detach() for x in parameters], masters)
