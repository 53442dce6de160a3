"""Every tile that the table or the tuner can choose for a device, with shapes that test it.

At these shapes a pipelined loop has three turns or more. On a device that pretends to have one
processor, a persistent program takes several tiles.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from kernels_triton._support import tile_table
from kernels_triton._support.tile_table import LIBRARY, UNUSED, Tile
from kernels_triton._tuning import candidates
from kernels_triton._tuning.workloads import Shape
from tests.kernels_triton import cases
from tests.kernels_triton.shapes import SHAPES


@dataclass(frozen=True)
class Trial:
    name: str
    tiles: dict[str, Tile]  # by kernel
    builder: Callable
    dtype: str
    shapes: list[dict]


# These kernels have no cases of their own, and are launched by another's function.
_BUILDERS = {
    "attention_backward_keys": cases.attention_backward,
    "attention_backward_queries": cases.attention_backward,
    "head_rows": cases.linear_cross_entropy,
    "matrix_squares": cases.normalize_matrices,
    "resident_cross_entropy": cases.cross_entropy,
    "sum_rows": cases.bias_backward,
}
_HEAD_SIZES = {"d64": 64, "d128": 128, "padded": 86, "d256": 256}
_PERSISTENT = {
    cases.bias_backward: [dict(N=601, C=300, accumulate=True)],
    cases.gelu_backward: [dict(N=401, F=600, accumulate=True)],
    cases.qk_norm_backward: [dict(B=2, T=201, H=2, D=64, G=2, R=32)],
}


def _attention_shapes(facts, tile):
    """One shape of whole tiles, which need no masks, and one of ragged tiles."""
    sizes = next(([D, D] for fact, D in _HEAD_SIZES.items() if fact in facts), None)
    if sizes is None:  # tiles for any head size take turns at the usual ones
        sizes = [64, 128] if tile["num_stages"] % 2 else [128, 86]
    whole, ragged = dict(B=1, T=384, H=1, D=sizes[0]), dict(B=2, T=203, H=1, D=sizes[1])
    if "32bit" in facts:  # whose tiles are small
        whole["T"], ragged["T"] = 96, 45
    if "masked" in facts:
        packed, sliding = dict(longest=whole["T"]), dict(window=ragged["T"] - 9, dropout=0.1)
        return [whole | packed, ragged | sliding | dict(G=2)]
    return [whole | dict(G=2 if "grouped" in facts else 1), ragged | dict(G=2)]


def _shapes(builder, facts, tile):
    if builder in (cases.attention_forward, cases.attention_backward):
        return _attention_shapes(facts, tile)
    if builder in (cases.linear_gelu_forward, cases.linear_gelu_backward):
        return [dict(N=384, C=320, F=512), dict(N=259, C=328, F=328)]
    if builder is cases.linear_cross_entropy:
        return [dict(N=384, C=320, V=500, padding=12), dict(N=259, C=328, V=300, padding=84)]
    if builder in (cases.layernorm_forward, cases.layernorm_backward):
        block = int(facts[0][1:]) if facts else 8192  # some tiles get a width that needs no mask
        return [dict(N=101, C=block if tile["ROWS"] == 2 else block * 3 // 4)]
    if builder in (cases.cross_entropy, cases.draw_tokens):
        return [dict(N=6, V=8100 if "narrow" in facts else 50257, padding=47)]
    if builder is cases.attention_decode:
        return SHAPES[builder][-1:] if "d256" in facts else SHAPES[builder][1:3]
    return _PERSISTENT.get(builder) or [max(SHAPES[builder], key=_elements)]


def _elements(shape):
    return math.prod(shape.get(axis) or 1 for axis in "BTHDNCFKR")


def _trial(device, key, tile, origin):
    kernel, *facts = key.split("/")
    builder, tiles = _BUILDERS.get(kernel) or getattr(cases, kernel), {kernel: tile}
    if kernel == "head_rows":  # which runs only beside the fused head
        tiles["linear_cross_entropy"] = tile_table.product(64, 64, 32, 4, 2)
    if kernel == "sum_rows":  # which then has as many partial sums to add as on a large card
        tiles["bias_backward"] = tile_table.patch(1, 512, 4, programs_per_processor=600)
    dtype = "bfloat16" if device.has_matrix_instructions else "float16"
    if "32bit" in facts and (device.has_matrix_instructions or "masked" not in facts):
        dtype = "float32"
    name = "-".join([origin, key, *(f"{option}{value}" for option, value in tile.items())])
    return Trial(name, tiles, builder, dtype, _shapes(builder, facts, tile))


def _can_be_launched(device, key, tile):
    if tile in (LIBRARY, UNUSED) or key == "many_tensors":  # which the library's optimizers launch
        return False
    return device.has_matrix_instructions or not ("16bit" in key or key == "head_rows")


def of_the_table(device):
    """The portable tiles count too, since a kernel that fails the self-check takes those."""
    trials = {}
    for table in tile_table.tables_for(device):
        for key, tile in table.items():
            if not _can_be_launched(device, key, tile):
                continue
            origin = "portable" if table is tile_table.PORTABLE else "table"
            if key.startswith("linear_gelu"):  # many shapes share one tile
                key = key.partition("/")[0]
            if "32bit" in key and not device.has_matrix_instructions:
                key += "/masked"  # since a T4 leaves all other attention to PyTorch
            trial = _trial(device, key, tile, origin)
            trials[trial.name] = trial
    return list(trials.values())


def of_the_tuner(device):
    """Its candidates for models of every kind, and for the norms at a narrow and a wide one."""
    dtype = "bfloat16" if device.has_matrix_instructions else "float16"
    models = [Shape(dtype=dtype), Shape(dtype=dtype, width=6144, head_size=86)]
    models += [Shape(dtype=dtype, has_swiglu=True, has_qk_norm=True)]
    trials = {}
    for model in models:
        for search in candidates.searches(device, model):
            for tile in search.tiles:
                key = search.kernel
                if key.startswith("layernorm"):
                    key += f"/c{model.stream_width * 4 // 3}"
                if tile.get("split_heads"):
                    key += "/padded"
                if _can_be_launched(device, key, tile):
                    trial = _trial(device, key, tile, "tuner")
                    trials[trial.name] = trial
    return list(trials.values())
