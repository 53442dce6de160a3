"""What our PyTorch optimizers share: their checks, and state that stays in fp32."""

import itertools
import math
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor

from kernels_triton._torch.serving import require_served, wide_type

Group = dict[str, Any]
State = dict[str, Any]


def local(tensor: Tensor) -> Tensor:
    """This rank's part of a DTensor, such as FSDP2 makes. Any other tensor is returned as is."""
    return getattr(tensor, "_local_tensor", tensor)


def _division(tensor: Tensor) -> tuple[Any, ...]:
    return local(tensor).shape, getattr(tensor, "placements", None)


def is_being_captured(like: Tensor) -> bool:
    return like.is_cuda and torch.cuda.is_current_stream_capturing()


def check_amount(name: str, value: float | Tensor) -> None:
    if (isinstance(value, Tensor) and value.numel() != 1) or not 0 <= value < math.inf:
        raise ValueError(f"{name} must be one finite number, from 0 up, not {value}")


def refresh_master(parameter: Tensor, state: State) -> Tensor:
    """Return the fp32 master weights, after copying in any weight that the caller has changed."""
    weights = local(parameter).detach()
    if "master" not in state:
        return weights
    master = local(state["master"])
    return master.copy_(torch.where(master.to(weights.dtype) == weights, master, weights))


class WideOptimizer(torch.optim.Optimizer):
    """A 16-bit parameter has fp32 moments, and an fp32 `master` copy in its state."""

    _MOMENTS: ClassVar[tuple[str, ...]]  # as PyTorch's own optimizer names them

    def _check(self, group: Group) -> None:
        for name in ("eps", "weight_decay"):
            check_amount(name, group[name])

    def _update_all(self) -> None:
        """Check all parameters first, so that an error leaves no step half done."""
        raise NotImplementedError

    def add_param_group(self, param_group: Group) -> None:
        self._check(group := self.defaults | param_group)
        check_amount("lr", group["lr"])  # only here, since schedulers round it to below 0
        super().add_param_group(param_group)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update each parameter that has a gradient. Returns what `closure` does."""
        with torch.enable_grad():
            loss = closure() if closure else None
        self._update_uncompiled()
        return loss

    @torch.compiler.disable
    @torch.no_grad()
    def _update_uncompiled(self) -> None:
        self._update_all()

    def _check_parameter(self, parameter: Tensor) -> None:
        gradient, state = parameter.grad, self.state.get(parameter, {})
        assert gradient is not None
        require_served(parameter=local(parameter), gradient=local(gradient))
        if gradient.layout != torch.strided or type(local(parameter).detach()) is not Tensor:
            raise TypeError("the kernels take dense tensors and DTensors, and no sparse gradient")
        for name in (*self._MOMENTS, "master"):
            if name in state and state[name].shape != parameter.shape:
                found, wanted = tuple(state[name].shape), tuple(parameter.shape)
                raise ValueError(
                    f"{name} is {found}, but its parameter is {wanted}: the state is another "
                    "model's"
                )
            if name in state and _division(state[name]) != _division(parameter):
                raise ValueError(f"{name} is not divided among the ranks as its parameter is")

    def _gradient_of(self, parameter: Tensor) -> Tensor:
        """This rank's part of a gradient. If ranks hold partial sums, those are added up first."""
        gradient: Any = parameter.grad
        placements = getattr(parameter, "placements", None)
        if placements is not None and gradient.placements != placements:
            gradient = gradient.redistribute(placements=placements).to_local()
            return torch.as_tensor(gradient + 0)  # using it waits for the sum
        return local(gradient)

    def _state_of(self, parameter: Tensor) -> State:
        """A parameter's state, made contiguous, wide and local to its device after any loading."""
        state: State = self.state[parameter]
        wide, in_order = wide_type(parameter.dtype), torch.contiguous_format
        for name in self._MOMENTS:
            if name not in state:
                state[name] = torch.zeros_like(parameter, dtype=wide, memory_format=in_order)
            state[name] = state[name].to(parameter.device, wide).contiguous()
        if parameter.dtype == wide:
            state.pop("master", None)
        else:
            master = state.get("master", parameter.detach())
            state["master"] = master.to(parameter.device, wide).contiguous()
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load as PyTorch does, but keep the state of a 16-bit parameter in fp32."""
        loaded: dict[str, Any] = {}

        def check(_: object, after_hooks: dict[str, Any]) -> None:
            for group in after_hooks["param_groups"]:
                self._check(self.defaults | group)
            loaded.update(after_hooks)

        with (  # the caller's own hooks come before the first of these, and after the second
            self.register_load_state_dict_pre_hook(check),
            self.register_load_state_dict_post_hook(lambda _: self._widen(loaded), prepend=True),
        ):
            super().load_state_dict(state_dict)

    def _widen(self, state_dict: dict[str, Any]) -> None:
        keys, parameters = (
            itertools.chain.from_iterable(group["params"] for group in groups)
            for groups in (state_dict["param_groups"], self.param_groups)
        )
        for key, parameter in zip(keys, parameters, strict=True):
            saved, wide = state_dict["state"].get(key, {}), wide_type(parameter.dtype)
            for name in saved.keys() & {*self._MOMENTS, "master"}:
                self.state[parameter][name] = saved[name].to(parameter.device, wide, copy=True)
