"""One tile of a matrix product, for the kernels that fuse something into its end."""

import triton
import triton.language as tl

from kernels_triton._support import device
from kernels_triton._support.launch import count_tiles
from kernels_triton._support.tile_table import Tile
from kernels_triton._support.window import load_window


@triton.jit
def product_halves(
    x: tl.tensor, w: tl.tensor, row: tl.tensor, column: tl.tensor, N: tl.tensor,
    F: tl.constexpr, C: tl.constexpr, TRANSPOSED: tl.constexpr, PRECISION: tl.constexpr,
    WHOLE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
    TMA: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """The left and the right half of a tile of x @ w, or of x @ w.T if `TRANSPOSED`, in fp32.

    Finishing by halves takes few enough registers and shared memory for two programs to share a
    processor, so that one's epilogue hides behind the other's product.
    """
    product = tl.zeros([ROWS, COLUMNS], tl.float32)
    for k in range(0, C, DEPTH):
        left = load_window(x, 0, row, k, N, C - k, C, ROWS, DEPTH, WHOLE, TMA)
        if TRANSPOSED:
            right = load_window(w, 0, column, k, F, C - k, C, COLUMNS, DEPTH, WHOLE, TMA).T
        else:
            right = load_window(w, 0, k, column, C, F - column, F, DEPTH, COLUMNS, WHOLE, TMA)
        product = tl.dot(left, right, product, input_precision=PRECISION)
    first, second = product.reshape(ROWS, 2, COLUMNS // 2).permute(0, 2, 1).split()
    return first, second


def may_flatten() -> bool:
    """Whether a persistent loop may merge with its product's, and so fetch the next tile early.

    On AMD, Triton may keep half the waves one barrier behind throughout a product's loop. Merging
    would put the epilogue into that loop, where its use of shared memory would race.
    """
    return not device.current().arch.startswith("gfx")


def take_grid(tile: Tile, N: int, F: int) -> int:
    """The number of programs for a product of N by F. Notes in `tile` how each of them loops."""
    count = count_tiles(tile, N, F)
    resident = tile.pop("programs_per_processor") * device.current().processors
    tile |= {"PERSISTENT": resident > 0, "FLATTEN": may_flatten()}
    return min(count, resident or count)
