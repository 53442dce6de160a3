"""The step of AdamW and of LAMB as PyTorch optimizers.

On a GPU, one launch updates all the parameters of a group that have one type. Sorting and checking
them is slow, so that is done once, and a step only looks whether all still lie where they did.
Nothing is read back from the device, so a step can be captured as a graph.
"""

import math
import warnings
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor

from kernels_triton._torch.optimizer import (
    Group,
    State,
    WideOptimizer,
    is_being_captured,
    local,
    refresh_master,
)
from kernels_triton._torch.serving import Server

if TYPE_CHECKING:
    from kernels_triton._support.many_tensors import Settings


class _Batch:
    """Parameters of one type, device and sharding. Their step counts share one tensor."""

    def __init__(self, parameters: list[Tensor], states: list[State]) -> None:
        self.parameters, self._states = parameters, states
        self._weights = [local(parameter).detach() for parameter in parameters]
        self._kernels = kernels = Server(self._weights[0])
        counts = [torch.as_tensor(state.get("step", 0)) for state in states]
        self._steps_K = torch.stack([x.to(kernels.device, torch.float32) for x in counts])
        for state, step in zip(states, self._steps_K, strict=True):
            state["step"] = step
        self._moments = [(local(x["exp_avg"]), local(x["exp_avg_sq"])) for x in states]

        self._table = None
        if kernels.on_triton and self._weights[0].is_contiguous():
            from kernels_triton._support.many_tensors import TensorTable

            rows = zip(self._weights, states, self._moments, strict=True)
            with torch.cuda.device_of(self._weights[0]):
                self._table = TensorTable(
                    [(x, local(state.get("master", x)), m, v) for x, state, (m, v) in rows]
                )

    def update(self, gradients: list[Tensor], group: Group, is_lamb: bool) -> None:
        kernels, lr, (beta1, beta2) = self._kernels, group["lr"], map(float, group["betas"])
        sign = -1.0 if group.get("maximize") else 1.0
        settings = sign, beta1, beta2, float(group["eps"]), float(group["weight_decay"])
        is_on_device = isinstance(lr, Tensor) and lr.device == kernels.device
        lr_1 = kernels.take(lr, wide=True).view(1) if is_on_device else kernels.scalar(float(lr))
        self._steps_K += 1
        steps_K = self._steps_K.to(kernels.wide)
        # These are 1 - beta^t. Computed plainly in fp32, 1 - 0.999^t would keep only four digits.
        first_K, second_K = (
            torch.expm1(steps_K * (math.log(beta) if beta else -math.inf)).neg_()
            for beta in (beta1, beta2)
        )

        if self._table is None:
            plans_K3 = torch.stack([torch.full_like(first_K, sign), first_K, second_K], 1)
            for index, gradient in enumerate(gradients):
                self._update_one(index, gradient, lr_1, plans_K3[index], settings, is_lamb)
        else:
            dtype = kernels.dtype
            gradients = [
                x if x.dtype is dtype and x.is_contiguous() else kernels.take(x) for x in gradients
            ]
            with torch.cuda.device_of(self._weights[0]):
                if is_lamb:
                    rates_K = lr_1 * second_K.sqrt() / first_K
                    self._table.lamb(gradients, settings, rates_K, self._sum_over_shards)
                else:
                    rates_K = lr_1.expand_as(first_K).contiguous()
                    self._table.adamw(gradients, settings, rates_K, (first_K, second_K))
        torch.autograd.graph.increment_version(self.parameters)  # torch has not seen the writes

    def _sum_over_shards(self, values: Tensor) -> None:
        parameter = self.parameters[0]
        for axis, placement in enumerate(getattr(parameter, "placements", ())):
            if not placement.is_replicate():
                ranks = parameter.device_mesh.get_group(axis)  # type: ignore[attr-defined]
                torch.distributed.all_reduce(values, group=ranks)

    def _update_one(
        self, index: int, gradient: Tensor, lr_1: Tensor, plan_3: Tensor, settings: "Settings",
        is_lamb: bool,
    ) -> None:  # fmt: skip
        """Update one tensor with the trainer's kernels: on a CPU, or if it is not contiguous."""
        kernels, weights, (_, beta1, beta2, eps, decay) = (
            self._kernels,
            self._weights[index],
            settings,
        )
        master = refresh_master(weights, self._states[index]).contiguous()
        master_N, (m_N, v_N) = master.view(-1), (x.view(-1) for x in self._moments[index])
        grads_N = kernels.take(gradient, wide=True).view(-1)
        options = {"beta1": beta1, "beta2": beta2, "eps": eps, "weight_decay": decay}
        if is_lamb:  # a rank with an empty shard launches nothing, but takes part in the sum
            squares_2P = kernels.empty(2, 128, wide=True).zero_()
            kernels.lamb_moments(squares_2P, m_N, v_N, grads_N, master_N, plan_3, **options)
            self._sum_over_shards(squares_2P)
            kernels.lamb_update(
                master_N, None, m_N, v_N, squares_2P, lr_1, plan_3, eps=eps, weight_decay=decay
            )
        else:
            kernels.adamw_update(
                master_N, None, m_N, v_N, grads_N, lr_1, plan_3, decayed=len(master_N), **options
            )
        if master.data_ptr() != weights.data_ptr():
            weights.copy_(master)


class AdamLike(WideOptimizer):
    _MOMENTS = ("exp_avg", "exp_avg_sq")
    _IS_LAMB: ClassVar[bool] = False

    # These are worked out again after loading or copying, which keep only PyTorch's attributes.
    _places: list[Any] | None = None
    _batches: tuple[list[_Batch], ...] = ()  # for each group
    _in_graphs: tuple[Any, ...] = ()  # a captured step goes on reading its batches' tables

    def _check(self, group: Group) -> None:
        super()._check(group)
        if len(group["betas"]) != 2 or not all(0 <= beta < 1 for beta in group["betas"]):
            raise ValueError(f"betas must be two numbers from 0 to below 1, not {group['betas']}")
        for name in ("amsgrad", "differentiable"):
            if group.get(name):
                raise ValueError(f"{name}=True is not supported: use torch.optim.AdamW")

    def _where_all_lie(self, live: list[list[Tensor]]) -> list[Any]:
        """The addresses of all parameters and their state, which show if any has been replaced."""
        places: list[Any] = []
        for parameters in live:
            places.append(len(parameters))
            for parameter in parameters:
                places += id(parameter), local(parameter).data_ptr(), parameter.grad.layout  # type: ignore[union-attr]
                for value in self.state.get(parameter, {}).values():
                    places.append(local(value).data_ptr() if isinstance(value, Tensor) else value)
        return places

    def _batches_of(self, parameters: list[Tensor]) -> list[_Batch]:
        alike: dict[Hashable, list[Tensor]] = {}
        for x in parameters:
            sharding = getattr(x, "device_mesh", None), getattr(x, "placements", None)
            alike.setdefault((x.dtype, x.device, local(x).is_contiguous(), sharding), []).append(x)
        return [_Batch(some, list(map(self._state_of, some))) for some in alike.values()]

    def _update_all(self) -> None:
        live = [[x for x in group["params"] if x.grad is not None] for group in self.param_groups]
        everything = [parameter for parameters in live for parameter in parameters]
        is_captured = bool(everything) and is_being_captured(everything[0])
        for group in self.param_groups:
            self._check(group)
        if self._where_all_lie(live) != self._places:
            if is_captured:
                raise RuntimeError("take one step with these parameters before capturing a graph")
            if self._in_graphs:
                warnings.warn(
                    "the parameters or their state have changed: capture the step again",
                    stacklevel=2,
                )
            for parameter in everything:
                self._check_parameter(parameter)
            self._batches = tuple(map(self._batches_of, live))
            self._places = self._where_all_lie(live)
        if is_captured:
            self._in_graphs += (self._batches,)
        for group, batches in zip(self.param_groups, self._batches, strict=True):
            for batch in batches:
                batch.update(list(map(self._gradient_of, batch.parameters)), group, self._IS_LAMB)
