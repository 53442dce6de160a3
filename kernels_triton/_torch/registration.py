"""Registering with `torch.library`.

A public operator is a composite: it checks and reshapes, then calls inner operators, which hold the
launches and are opaque to the compiler. torch.compile's disk cache outlives an upgrade and keeps
calls of the inner ones, so those must keep their names and arguments too.
"""

import inspect
import pkgutil
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

_Function = TypeVar("_Function", bound=Callable[..., Tensor])
# Is given an operator's Python function, autocast's type and the arguments. Autocast is off inside.
Policy = Callable[..., Tensor]

_NAMESPACE = "kernels_triton"
_LIBRARY = torch.library.Library(_NAMESPACE, "FRAGMENT")


def inner(function: Callable[..., Any]) -> Any:
    name = f"{_NAMESPACE}::_{function.__name__}"
    return torch.library.custom_op(name, function, mutates_args=())


def save_inputs(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    """The `setup_context` of an inner operator whose backward needs just its inputs."""
    ctx.save_for_backward(*inputs)


def autocast_to(dtype: torch.dtype, *values: Any) -> list[Any]:
    """Autocast leaves alone fp64, and all that is not a tensor of floats."""

    def eligible(value: Any) -> bool:
        floats = isinstance(value, Tensor) and value.is_floating_point()
        return floats and value.dtype != torch.float64

    return [value.to(dtype) if eligible(value) else value for value in values]


def operator(policy: Policy) -> Callable[[_Function], _Function]:
    """Replace a function by `torch.ops.kernels_triton.NAME`, with the same help and signature."""

    def register(function: _Function) -> _Function:
        name, signature = function.__name__, inspect.signature(function)

        def under_autocast(device_type: str, *args: Any, **kwargs: Any) -> Tensor:
            (bound := signature.bind(*args, **kwargs)).apply_defaults()
            dtype = torch.get_autocast_dtype(device_type)
            torch.set_autocast_enabled(device_type, False)
            try:
                return policy(function, dtype, *bound.arguments.values())
            finally:
                torch.set_autocast_enabled(device_type, True)

        _LIBRARY.define(name + torch.library.infer_schema(function, mutates_args=()))
        _LIBRARY.impl(name, function, "CompositeImplicitAutograd")
        _LIBRARY.impl(name, partial(under_autocast, "cpu"), "AutocastCPU")
        _LIBRARY.impl(name, partial(under_autocast, "cuda"), "AutocastCUDA")
        packet = getattr(getattr(torch.ops, _NAMESPACE), name)
        packet.__doc__, packet.__signature__ = function.__doc__, signature
        packet.__reduce_ex__ = lambda _: (pkgutil.resolve_name, (f"{function.__module__}:{name}",))
        return cast(_Function, packet)

    return register
