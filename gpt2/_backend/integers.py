"""Products in integers, which the compiled CPU kernels have: `--products`.

`kernels_ref/_rounding.py` says what they compute.
"""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any, cast

from gpt2._backend.choice import Backend
from gpt2._backend.interface import Array, Kernels

log = logging.getLogger(__name__)


def fast_products(backend: Backend, width: int) -> list[str]:
    """The integers that pay on this processor for a model of this width, the narrowest first."""
    if backend.name != "cpu" or not backend.is_on_host:
        return []
    from kernels_cpu import _tiles

    return _tiles.fast_integers() if width >= _tiles.least_width() else []


def with_products(backend: Backend, products: str) -> Backend:
    """This backend with these products, if it has them and they pass their check."""
    if products == "float":
        return backend
    if backend.name != "cpu":
        log.info("Only the compiled CPU kernels have %s products, so these are floats.", products)
        return backend
    from kernels_cpu import _tiles
    from kernels_cpu._support.integer_product import is_integer_tile_right

    in_head = "int16" if products == "int16" or "int16" in _tiles.fast_integers() else "float"
    for integers in {products, in_head} - {"float"}:
        if not is_integer_tile_right(integers, backend.dtype):
            log.warning("This CPU's %s products came out wrong, so floats take over.", integers)
            return backend
    device = f"{_tiles.processor.name()}, with the {_tiles.for_type(products).name} tile"
    return replace(backend, products=products, head_backward=in_head, device=device)


def frozen_weight(
    in_floats: Any,
    shape: tuple[int, ...],
    both_ways: tuple[str, str],
    keep: Callable[[int], Array] | None,
) -> Kernels:
    """What multiplies by a frozen weight. `keep(size)` gives fp32 memory for a rounded copy."""
    from kernels_cpu._support.rounding import size_to_keep
    from kernels_cpu.linear import FrozenWeight

    memory = [
        keep(size_to_keep(lines, terms, products)) if keep and products != "float" else None
        for (lines, terms), products in zip((shape, shape[::-1]), both_ways, strict=True)
    ]
    return cast(Kernels, FrozenWeight(in_floats, memory))
