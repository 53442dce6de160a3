"""The activation functions on vectors. Their formulas are in `kernels_ref`."""

import math

from kernels_cpu._support.compiler import inlined
from kernels_cpu._support.vectors import Vector, exp2, if_less

LOG2_E = math.log2(math.e)
_LINEAR = 2 * math.sqrt(2 / math.pi)
_CUBIC = _LINEAR * 0.044715
_DENSITY = 1 / math.sqrt(2 * math.pi)


@inlined
def sigmoid(x: Vector) -> Vector:
    return 1.0 / (1.0 + exp2(x * -LOG2_E))


@inlined
def gelu_and_slope(z: Vector, erf: bool) -> tuple[Vector, Vector]:
    """The compiler drops the work for whichever of the two is not used."""
    if erf:  # the normal distribution's tail, by formula 26.2.17 of Abramowitz and Stegun
        density = exp2(z * z * (-0.5 * LOG2_E)) * _DENSITY
        t = 1.0 / (1.0 + 0.2316419 * if_less(z, 0.0, 0.0 - z, z))
        series = (t * 1.330274429 - 1.821255978) * t + 1.781477937
        tail = density * t * ((series * t - 0.356563782) * t + 0.319381530)
        cumulative = if_less(z, 0.0, tail, 1.0 - tail)
        return z * cumulative, cumulative + z * density
    square = z * z
    gate = sigmoid(z * (square * _CUBIC + _LINEAR))
    return z * gate, gate + gate * (1.0 - gate) * z * (square * (3 * _CUBIC) + _LINEAR)
