"""Optimizers that take the place of PyTorch's, with parameter groups and `state_dict`."""

from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from kernels_triton._torch.adam import AdamLike
from kernels_triton._torch.muon import MuonLike

__all__ = ["AdamW", "Lamb", "Muon"]


class AdamW(AdamLike):
    """`torch.optim.AdamW`. Each loads the other's `state_dict`.

    `foreach`, `fused` and `capturable` have no effect. `amsgrad` and `differentiable` are refused.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        defaults = dict(
            lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, amsgrad=amsgrad,
            maximize=maximize, capturable=capturable, differentiable=differentiable,
        )  # fmt: skip
        super().__init__(params, defaults)


class Lamb(AdamLike):
    """LAMB, with the arithmetic and defaults of DeepSpeed's FusedLamb: a ratio for each tensor."""

    _IS_LAMB = True

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        maximize: bool = False,
    ) -> None:
        defaults = dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, maximize=maximize)
        super().__init__(params, defaults)

    def _check(self, group: dict[str, Any]) -> None:
        super()._check(group)
        if not group["eps"]:  # one element with no gradient would make the whole tensor's norm NaN
            raise ValueError("eps must be above 0")


class Muon(MuonLike):
    """`torch.optim.Muon`, for matrices only. Each loads the other's `state_dict`."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
    ) -> None:
        defaults = dict(
            lr=lr, weight_decay=weight_decay, momentum=momentum, nesterov=nesterov,
            ns_coefficients=ns_coefficients, eps=eps, ns_steps=ns_steps, adjust_lr_fn=adjust_lr_fn,
        )  # fmt: skip
        super().__init__(params, defaults)
