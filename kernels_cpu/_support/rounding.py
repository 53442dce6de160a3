"""Rounding an operand of a product to integers, in the form that a tile reads.

The twin, `kernels_ref/_rounding.py`, has the formulas. A *line* is a row of the left operand or a
column of the right one. The order of a sum's terms is free, so a word holds codes that lie 16 apart
in their line. Whole vectors then make up words, and no lane has to move. The words are kept in
arrays of fp32, which the copying functions of `panels.py` take.
"""

import functools
import math
from typing import Any

import numpy as np

from kernels_cpu import _tiles
from kernels_cpu._support.compiler import inlined
from kernels_cpu._support.panels import bits_of, padded, panel_into_rows, rows_into_panel
from kernels_cpu._support.threads import (
    Array,
    kernel,
    nothing,
    or_nothing,
    scratch,
    tasks,
    team,
    thread_of,
    workspace,
)
from kernels_cpu._support.vectors import (
    LANES,
    Vector,
    as_bits,
    as_floats,
    exchanged,
    full,
    if_less,
    lane_numbers,
    lane_sum,
    load,
    load_whole,
    prefetch,
    store_whole,
    to_floats,
    to_integers,
)
from kernels_cpu._tiles.tile import SIDE
from kernels_ref._rounding import LARGEST_CODE, LEAST_PEAK, SIGNS, STRETCH, TURN

_LARGEST_INT16, _LARGEST_INT8 = LARGEST_CODE["int16"], LARGEST_CODE["int8"]
_MOST_PANELS = 4  # are read together, so that the rows of their source are longer than a cache line
_ROWS_AHEAD = 8


@inlined
def _signs(pattern: int, places: Any) -> Vector:
    """-1 where the pattern has its bit at these places, and else 1."""
    return as_floats((full(pattern) >> places << 31) ^ as_bits(full(1.0)))


@inlined
def _first_pass(low: Vector, high: Vector, places: Any) -> tuple[Vector, Vector]:
    """The turn begins with its signs, and the values that lie 16 apart."""
    low, high = low * _signs(SIGNS, places), high * _signs(SIGNS, places + LANES)
    return low + high, low - high


@inlined
def _passes_across_lanes(x: Vector) -> Vector:
    x = exchanged(x, 1) + x * _signs(0xAAAA, lane_numbers())
    x = exchanged(x, 2) + x * _signs(0xCCCC, lane_numbers())
    x = exchanged(x, 4) + x * _signs(0xF0F0, lane_numbers())
    return exchanged(x, 8) + x * _signs(0xFF00, lane_numbers())


@inlined
def _two_passes(floats: Array, start: int, distance: int) -> None:
    """On four vectors that lie so far apart."""
    a, b = load_whole(floats, start), load_whole(floats, start + distance)
    c, d = load_whole(floats, start + 2 * distance), load_whole(floats, start + 3 * distance)
    store_whole(floats, start, (a + b) + (c + d))
    store_whole(floats, start + distance, (a - b) + (c - d))
    store_whole(floats, start + 2 * distance, (a + b) - (c + d))
    store_whole(floats, start + 3 * distance, (a - b) - (c - d))


@inlined
def _size(x: Vector) -> Vector:
    """A number's bits without its sign. Those of a NaN are the largest, so a peak keeps it."""
    return as_bits(x) << 1


@inlined
def _larger(a: Vector, b: Vector) -> Vector:
    return if_less(a, b, b, a)


@inlined
def _factor_and_scale(peak: Vector, like: Array) -> tuple[Vector, Vector]:
    largest = _LARGEST_INT8 if bits_of(like) == 8 else _LARGEST_INT16
    return largest / as_floats(peak >> 1), as_floats(peak >> 1) / largest


@inlined
def _words(
    floats: Array, start: int, distance: int, factor: Vector, offset: int, like: Array
) -> tuple[Vector, Vector]:
    """Round vectors that lie so far apart into one of words. Also returns the sum of the codes."""
    words, total, bits = full(0), full(0), bits_of(like)
    for part in range(32 // bits):
        codes = to_integers(load_whole(floats, start + part * distance) * factor)
        words, total = (words >> bits) + ((codes + offset) << (32 - bits)), total + codes
    return as_floats(words), total


@inlined
def _round_row(
    words_W: Array, scales_2: Array, x_K: Array, groups_1G: Array, ahead_K: Array, floats: Array,
    offset: int, like: Array,
) -> None:  # fmt: skip
    """Round one stretch of a line whose values are neighbours in memory."""
    per_word, peak, totals = 32 // bits_of(like), _size(full(LEAST_PEAK)), full(0)
    for k in range(0, len(words_W) * per_word, TURN):
        prefetch(ahead_K, k)
        prefetch(ahead_K, k + LANES)
        low, high = load(x_K, k), load(x_K, k + LANES)
        if len(groups_1G) and k < len(x_K):
            low, high = low * groups_1G[0, k >> 5], high * groups_1G[0, k >> 5]
        if bits_of(like) == 8:
            low, high = _first_pass(low, high, lane_numbers())
            low, high = _passes_across_lanes(low), _passes_across_lanes(high)
        store_whole(floats, k, low)
        store_whole(floats, k + LANES, high)
        peak = _larger(peak, _larger(_size(low), _size(high)))
    peak = _larger(peak, exchanged(peak, 8))
    peak = _larger(peak, exchanged(peak, 4))
    peak = _larger(peak, exchanged(peak, 2))
    factor, scale = _factor_and_scale(_larger(peak, exchanged(peak, 1)), like)
    for w in range(0, len(words_W), LANES):
        words, total = _words(floats, w * per_word, LANES, factor, offset, like)
        store_whole(words_W, w, words)
        totals += total
    scales_2[0] = lane_sum(scale) / LANES
    scales_2[1] = lane_sum(to_floats(totals)) if bits_of(like) == 8 else 0


@inlined
def _copy_columns(floats_P: Array, x_KL: Array, groups_KG: Array, depth: int) -> None:
    """Copy each 32 columns into a flat panel, with zeros around them."""
    K, L = x_KL.shape
    for k in range(depth):
        row, ahead = x_KL[min(k, K - 1), : L if k < K else 0], x_KL[min(k + _ROWS_AHEAD, K - 1)]
        for p in range((L + SIDE - 1) >> 5):
            prefetch(ahead, p * SIDE)
            prefetch(ahead, p * SIDE + LANES)
            low, high = load(row, p * SIDE), load(row, p * SIDE + LANES)
            if k < len(groups_KG):
                low, high = low * groups_KG[k, p], high * groups_KG[k, p]
            store_whole(floats_P[p], k * SIDE, low)
            store_whole(floats_P[p], k * SIDE + LANES, high)


@inlined
def _round_panel(
    words_WS: Array, scales_2S: Array, floats: Array, offset: int, like: Array
) -> None:
    """Round one stretch of the 32 lines of a flat panel. Each line is a lane."""
    per_word = 32 // bits_of(like)
    size = len(words_WS) * per_word * SIDE
    for group in range(0, size if bits_of(like) == 8 else 0, TURN * SIDE):
        for i in range(TURN):
            low, high = group + i * LANES, group + (i + TURN) * LANES
            pair = _first_pass(load_whole(floats, low), load_whole(floats, high), i >> 1)
            store_whole(floats, low, pair[0])
            store_whole(floats, high, pair[1])
        for i in range(16):
            _two_passes(floats, group + (i >> 1) * 4 * SIDE + (i & 1) * LANES, SIDE)
        for i in range(16):
            _two_passes(floats, group + (i >> 3) * LANES * SIDE + (i & 7) * LANES, 4 * SIDE)
    for half in range(0, SIDE, LANES):
        peak, totals = _size(full(LEAST_PEAK)), full(0)
        for place in range(half, size, SIDE):
            peak = _larger(peak, _size(load_whole(floats, place)))
        factor, scale = _factor_and_scale(peak, like)
        for w in range(len(words_WS)):
            k = (w >> 4 << 4) * per_word + (w & 15)
            words, total = _words(floats, k * SIDE + half, LANES * SIDE, factor, offset, like)
            store_whole(words_WS[w], half, words)
            totals += total
        store_whole(scales_2S[0], half, scale)
        store_whole(scales_2S[1], half, to_floats(totals))


@kernel
def _round(
    worker: int, words: Array, scales_S2L: Array, x: Array, groups: Array, like: Array,
    is_transposed: bool, to_panels: bool, offset: int, together: int,
    all_floats: Array, all_rows: Array, all_panels: Array,
) -> None:  # fmt: skip
    """`x` is (L, K), or transposed (K, L). A task takes one stretch of `together` panels."""
    thread, per_word, S = thread_of(worker), 32 // bits_of(like), len(scales_S2L)
    floats, (L, K) = all_floats[thread], x.shape[::-1] if is_transposed else x.shape
    for task in tasks(worker, -(-L // (together * SIDE)) * S):
        s, left = task % S, task // S * together * SIDE
        start, right = s * STRETCH, min(left + together * SIDE, L)
        stop = min(start + STRETCH, K)
        steps = padded(stop - start, LANES * per_word) // per_word
        if is_transposed:
            part, its_groups = x[start:stop, left:right], groups[start:stop, left >> 5 :]
            _copy_columns(floats, part, its_groups, steps * per_word)
        for first in range(left, right, SIDE):
            scales_2S = scales_S2L[s, :, first : first + SIDE]
            if to_panels:
                rows, panel = all_rows[thread], words[first >> 5, start // per_word :]
            else:
                rows, panel = words[s, first:], all_panels[thread]
            if is_transposed:
                _round_panel(panel[:steps], scales_2S, floats[(first - left) >> 5], offset, like)
                if not to_panels:
                    panel_into_rows(panel, rows, steps)
                continue
            for i, line in enumerate(range(first, min(first + SIDE, L))):
                _round_row(
                    rows[i, :steps], scales_2S[:, i], x[line, start:stop],
                    groups[line : line + 1, start >> 5 :], x[min(line + 2, L - 1), start:],
                    floats[0], offset, like,
                )  # fmt: skip
            if to_panels:
                rows_into_panel(panel, rows, steps)


class Operand:
    """A matrix of L lines, which is rounded a part at a time as a product asks for it.

    If it is stored in int8, `groups_RG` has a scale for each 32 neighbours in memory.
    """

    def __init__(
        self, x_LK: Array, integers: str, groups_RG: Array | None = None, *, is_left: bool = False
    ) -> None:
        self.x_LK = x_LK if x_LK.itemsize in x_LK.strides else np.ascontiguousarray(x_LK)
        self.integers, self.itemsize = integers, 1 if integers == "int8" else 2
        self.offset = _tiles.for_type(integers).a_offset if is_left else 0
        self._groups_RG, self._is_left = or_nothing(groups_RG, np.float32, 2), is_left
        self._latest: tuple[Any, ...] = ()
        self._is_kept = False

    def keep_in(self, memory: Array) -> None:
        """Round all of a right operand once, into `size_to_keep` numbers of fp32."""
        words, scales = _shapes(*self.x_LK.shape, self.itemsize, is_left=False)
        size, self._is_kept = math.prod(words), True
        self._round(
            memory[:size].reshape(words), memory[size:].reshape(scales), *[slice(0, None)] * 2
        )

    def rounded(self, lines: slice, terms: slice) -> tuple[Array, Array]:
        """This part's codes, and for each stretch and line the scale and the sum of the codes."""
        if self._is_kept:
            stop = math.ceil(terms.stop / STRETCH) * STRETCH
            codes = self._codes[lines.start // SIDE :, terms.start : stop]
            return codes, self._scales_S2L[terms.start // STRETCH :, :, lines.start :]
        if self._latest != (lines, terms):
            self._latest, side = (lines, terms), "left" if self._is_left else "right"
            sizes = lines.stop - lines.start, terms.stop - terms.start
            words, scales = _shapes(*sizes, self.itemsize, self._is_left)
            room = scratch(side, np.float32, *words), scratch(side + " scales", np.float32, *scales)
            self._round(*room, lines, terms)
        return self._codes, self._scales_S2L

    def _round(self, words: Array, scales_S2L: Array, lines: slice, terms: slice) -> None:
        x, is_transposed = self.x_LK[lines, terms], self.x_LK.strides[1] != self.x_LK.itemsize
        rows, columns = (terms, lines) if is_transposed else (lines, terms)
        together = min(max(scales_S2L.size // (8 * SIDE * team().size), 1), _MOST_PANELS)
        _round(
            words, scales_S2L, x.T if is_transposed else x,
            self._groups_RG[rows, columns.start // 32 :], nothing(self.integers),
            is_transposed, not self._is_left, self.offset, together,
            # The extra columns keep the rows from falling into the same sets of the L1 cache.
            workspace("floats", np.float32, _MOST_PANELS, (STRETCH + 1) * SIDE),
            workspace("strip", np.float32, SIDE, STRETCH // 2 + LANES),
            workspace("spares", np.float32, STRETCH // 2, SIDE),
        )  # fmt: skip
        self._codes, self._scales_S2L = words.view(self.integers), scales_S2L
        if not self._is_left:
            self._codes = self._codes.reshape(len(words), -1, SIDE)


@functools.lru_cache(1024)
def _shapes(L: int, K: int, itemsize: int, is_left: bool) -> tuple[tuple[int, ...], ...]:
    """Those of the words and of the scales. The lines that fill up the last 32 hold anything."""
    panels, stretches = math.ceil(L / SIDE), math.ceil(K / STRETCH)
    steps = math.ceil(K * itemsize / 4 / LANES) * LANES
    words = panels, steps, SIDE
    if is_left:
        words = stretches, panels * SIDE, min(steps, STRETCH * itemsize // 4)
    return words, (stretches, 2, panels * SIDE)


def size_to_keep(L: int, K: int, integers: str) -> int:
    return sum(map(math.prod, _shapes(L, K, np.dtype(integers).itemsize, is_left=False)))
