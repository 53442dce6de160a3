"""The normal distribution, which NumPy lacks, as accurate as fp32 or fp64 can hold it.

The tail beyond |z| is the density times a slowly varying factor. That factor is close to a short
polynomial in (5 - |z|) / (5 + |z|), which is fitted to Python's own erfc on first use.
"""

import functools
import math

import numpy as np

from kernels_ref._support.blocks import Array

_KNEE, _FAR = 5.0, 30.0  # past _FAR, no tail matters beside 1
_DEGREES = {4: 9, 8: 22}  # by the bytes of a float


@functools.cache
def _coefficients(degree: int) -> list[float]:
    """The coefficients of a polynomial fitted to the normal tail, the highest power first."""

    def factors(points: Array) -> Array:
        sizes = _KNEE * (1 - points) / (1 + points)
        tails = np.array([math.erfc(size / math.sqrt(2)) / 2 for size in sizes])
        return np.asarray(tails * math.sqrt(2 * math.pi) * np.exp(sizes**2 / 2))

    span = (_KNEE - _FAR) / (_KNEE + _FAR), 1
    fit = np.polynomial.Chebyshev.interpolate(factors, degree, span)
    return [float(c) for c in fit.convert(kind=np.polynomial.Polynomial).coef[::-1]]


def cumulative_and_density(z: Array) -> tuple[Array, Array]:
    size = np.minimum(np.abs(z), _FAR)
    point = (_KNEE - size) / (_KNEE + size)
    highest, *others = _coefficients(_DEGREES[z.itemsize])
    tail = np.full_like(z, highest)
    for coefficient in others:
        tail *= point
        tail += coefficient
    density = np.exp(-0.5 * np.square(z)) * (2 * math.pi) ** -0.5
    tail *= density
    return np.where(z < 0, tail, 1 - tail), density
