"""The tiles that the tuner tries. Those that a card cannot hold are dropped when they compile."""

from dataclasses import dataclass
from itertools import product as every

from kernels_triton._support import tile_table as table
from kernels_triton._support.attention_kernels import tail_block
from kernels_triton._support.device import Device
from kernels_triton._support.tile_table import LIBRARY, UNUSED, Tile
from kernels_triton._tuning.workloads import Shape

_PATCHES = list(every((8, 16), (256, 512), (4, 8)))  # rows, columns and warps


@dataclass(frozen=True)
class Search:
    kernel: str  # the first part of its keys in the tile table
    function: str  # the launcher that is timed
    tiles: list[Tile]


def searches(where: Device, shape: Shape) -> list[Search]:
    """In order of tuning: a plain kernel comes before the fused one that competes with it."""
    found = [*_norms(shape), *_activation(shape), *_classifier(shape), _strips("adamw_update")]
    if shape.has_qk_norm:
        found += [_strips("qk_norm_forward"), _strips("qk_norm_backward", programs_per_processor=8)]
    if where.has_matrix_instructions:  # without them, attention and all products are PyTorch's
        found += [*_attention(where, shape), *_fused_products(where, shape)]
    return found


def _stages(where: Device) -> tuple[int, ...]:
    return (1, 2) if where.arch.startswith("gfx") else (2, 3, 4)


def _matrix_options(where: Device) -> Tile:
    # On the RTX 50, the products spill if they use the copy engine.
    options = {"TMA": int(where.has_descriptors and where.capability < 120)}
    if where.arch.startswith("gfx9"):
        options["matrix_instr_nonkdim"] = 16
    return options


def _attention(where: Device, shape: Shape) -> list[Search]:
    variants = [_matrix_options(where)]
    # Where products keep their operands in registers, a split head spills more than a padded one.
    if tail_block(shape.head_size) and (where.capability == 0 or 90 <= where.capability < 120):
        variants.append(variants[0] | {"split_heads": 1})
    owners = (64, 4), (128, 4), (128, 8)  # rows that a program owns, and its warps
    by_queries, by_keys = [], []
    for (owned, warps), swept, depth, more in every(
        owners, (32, 64, 128), _stages(where), variants
    ):
        if more.get("split_heads") and swept == 128 and where.arch.startswith("gfx"):
            continue  # there Triton 3.6 reuses shared memory with no barrier, which races
        by_queries.append(table.attention(owned, swept, warps, depth, **more))
        by_keys.append(table.attention(swept, owned, warps, depth, **more))
    return [
        Search("attention_forward", "attention_forward", by_queries),
        Search("attention_backward_queries", "attention_backward", by_queries),
        Search("attention_backward_keys", "attention_backward", by_keys),
    ]


def _fused_products(where: Device, shape: Shape) -> list[Search]:
    sizes = (128, 128, 4), (128, 128, 8), (128, 256, 8)  # rows, columns and warps
    products = []
    for (M, N, warps), step, depth, kept in every(sizes, (32, 64), _stages(where)[1:], (0, 2)):
        tile = table.product(M, N, step, warps, depth, programs_per_processor=kept)
        products.append(tile | _matrix_options(where))
        if where.capability and (N, warps, step) == (128, 8, 64):
            products.append(products[-1] | {"maxnreg": 128})  # so that two share a processor

    found = []
    if not shape.has_swiglu:
        prefetching = [tile | {"PREFETCH": 1} for tile in products if tile["DEPTH"] == 64]
        found += [
            Search("linear_gelu_forward", "linear_gelu_forward", [LIBRARY, *products]),
            Search(
                "linear_gelu_backward", "linear_gelu_backward", [LIBRARY, *products, *prefetching]
            ),
        ]
    if shape.dtype == "bfloat16":
        found.append(Search("linear_cross_entropy", "linear_cross_entropy", [LIBRARY, *products]))
    return found


def _norms(shape: Shape) -> list[Search]:
    warps = [n for n in (1, 2, 4, 8, 16) if 48 <= shape.stream_width / n <= 1024] or [1]
    forward = [table.norm(*choice) for choice in every((1, 2, 4), warps)]
    backward = [table.norm_backward(*c) for c in every((1, 2, 4), warps, (2, 3, 4), (1, 3))]
    return [
        Search("layernorm_forward", "layernorm_forward", forward),
        Search("layernorm_backward", "layernorm_backward", backward),
    ]


def _activation(shape: Shape) -> list[Search]:
    if shape.has_swiglu:
        return [_patches("swiglu_forward"), _patches("swiglu_backward")]
    return [_patches("gelu_forward"), _patches("gelu_backward", programs_per_processor=8)]


def _classifier(shape: Shape) -> list[Search]:
    walking = [table.strip(*choice, UNROLL=3) for choice in every((4096, 8192, 16384), (8, 16, 32))]
    found = [Search("cross_entropy", "cross_entropy", walking)]
    if 8192 < shape.vocab_size <= 65536:  # fewer stay in any cache, and more overfill the registers
        resident = [UNUSED, table.strip(4096, 16), table.strip(8192, 16), table.strip(8192, 32)]
        found.append(Search("resident_cross_entropy", "cross_entropy", resident))
    return found


def _patches(kernel: str, **more: int) -> Search:
    return Search(kernel, kernel, [table.patch(*choice, **more) for choice in _PATCHES])


def _strips(kernel: str, **more: int) -> Search:
    choices = every((1024, 2048, 4096), (4, 8))
    return Search(kernel, kernel, [table.strip(*choice, **more) for choice in choices])
