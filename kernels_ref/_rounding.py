"""A matrix product in integers, as `kernels_cpu` takes it for `--products int16` and `int8`.

Both operands are rounded along the dimension that is summed over, with one scale for each row or
column and each stretch of 512. Sums of integers are exact, so every processor gets the same ones.

int16 keeps 12 bits, since 512 products of those cannot overflow a 32-bit sum. In 8 bits, one large
value would leave its neighbours too few bits, so each 32 of them are first *turned*: multiplied by
random signs and a Hadamard matrix. That spreads an outlier over all 32. As both operands are turned
alike, their product only grows 32 times.
"""

import numpy as np

from kernels_ref._support.blocks import Array, quietly

STRETCH, TURN = 512, 32
LARGEST_CODE = {"int16": 2047, "int8": 127}
SIGNS = 0x6D1B_A4E7  # bit k is set if the turn negates its value k
LEAST_PEAK = 1e-30  # a stretch of zeros needs some scale too


def turned(x_RK: Array) -> Array:
    """Five passes, each of which replaces pairs of values by their sum and their difference."""
    places = np.arange(x_RK.shape[1])
    x_RK = np.where(SIGNS >> places % TURN & 1, -x_RK, x_RK)
    for distance in (16, 1, 2, 4, 8):
        x_RK = x_RK[:, places ^ distance] + np.where(places & distance, -x_RK, x_RK)
    return x_RK


@quietly()
def rounded(x_RK: Array, integers: str) -> tuple[Array, Array]:
    """The codes of one stretch, and the scale of each of its rows."""
    x_RK, largest = x_RK.astype(np.float32), np.float32(LARGEST_CODE[integers])
    if integers == "int8":
        x_RK = turned(np.pad(x_RK, [(0, 0), (0, -x_RK.shape[1] % TURN)]))
    peak_R1 = np.maximum(np.abs(x_RK).max(1, keepdims=True), np.float32(LEAST_PEAK))
    return np.rint(x_RK * (largest / peak_R1)), peak_R1 / largest


@quietly()
def rounded_product(a_MK: Array, b_KN: Array, integers: str) -> Array:
    """a @ b. Each stretch is added to the fp32 total by one fused multiply-add."""
    total_MN = np.zeros((len(a_MK), b_KN.shape[1]), np.float32)
    for start in range(0, len(b_KN), STRETCH):
        a_codes, scales_M1 = rounded(a_MK[:, start : start + STRETCH], integers)
        b_codes, scales_N1 = rounded(b_KN[start : start + STRETCH].T, integers)
        sums_MN = (a_codes.astype(np.float64) @ b_codes.T).astype(np.float32)
        total_MN[...] = total_MN + sums_MN.astype(np.float64) * (scales_M1 * scales_N1.T)
    return total_MN / TURN if integers == "int8" else total_MN
