"""Drawing the next token from its logits, so that only its id need go to the host.

The twin says what is drawn. One program takes a row, and nothing is sorted: top-k and top-p each
keep the logits from some floor up, and a floor is found by halving the range that it can lie in.
Each halving is a pass over the row, which stays in the L2 cache. Latency limits it.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernels_triton._support import tiles
from kernels_triton._support.launch import Sizes, kernel


@triton.jit
def _load(
    logits: tl.tensor, start: tl.tensor, VOCAB: tl.constexpr, PADDED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A block of logits, in which padding reads as -inf."""
    columns = start + tl.arange(0, BLOCK)
    x = tl.load(logits + columns, columns < PADDED).to(tl.float32)
    return tl.where(columns < VOCAB, x, -float("inf"))


@triton.jit
def _likeliest(
    logits: tl.tensor, VOCAB: tl.constexpr, PADDED: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The first largest column, or -1 if any is not finite; the largest logit; and the least."""
    peaks = tl.full([BLOCK], -float("inf"), tl.float32)
    lows = tl.full([BLOCK], float("inf"), tl.float32)
    places = tl.zeros([BLOCK], tl.int32)
    for start in range(0, VOCAB, BLOCK):
        x, columns = _load(logits, start, VOCAB, PADDED, BLOCK), start + tl.arange(0, BLOCK)
        x = tl.where(tl.abs(x) < float("inf"), x, -float("inf"))  # which `lows` then shows
        places = tl.where(x > peaks, columns, places)
        peaks = tl.maximum(peaks, x)
        lows = tl.where(columns < VOCAB, tl.minimum(lows, x), lows)
    peak, least = tl.max(peaks), tl.min(lows)
    token = tl.min(tl.where(peaks == peak, places, VOCAB))
    return tl.where(least > -float("inf"), token, -1), peak, least


@triton.jit
def _weights(x: tl.tensor, floor: tl.tensor, peak: tl.tensor, temperature: tl.tensor) -> tl.tensor:
    return tl.where(x >= floor, tl.exp((x - peak) / temperature), 0.0)


@triton.jit
def _kept(
    logits: tl.tensor, floor: tl.tensor, peak: tl.tensor, temperature: tl.tensor,
    COUNT: tl.constexpr, VOCAB: tl.constexpr, PADDED: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The `COUNT` of the logits from `floor` up, or else the sum of their weights."""
    sums = tl.zeros([BLOCK], tl.float32)
    for start in range(0, VOCAB, BLOCK):
        x = _load(logits, start, VOCAB, PADDED, BLOCK)
        sums += (x >= floor).to(tl.float32) if COUNT else _weights(x, floor, peak, temperature)
    return tl.sum(sums)


@triton.jit
def _highest_floor(
    logits: tl.tensor, wanted: tl.tensor, floor: tl.tensor, peak: tl.tensor, temperature: tl.tensor,
    COUNT: tl.constexpr, VOCAB: tl.constexpr, PADDED: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Raise `floor` as far as it still keeps the `wanted` count or weight."""
    if _kept(logits, peak, peak, temperature, COUNT, VOCAB, PADDED, BLOCK) >= wanted:
        floor = peak
    ceiling = peak  # unless it is the floor, this keeps too little
    middle = 0.5 * floor + 0.5 * ceiling
    while (floor < middle) & (middle < ceiling):  # until no fp32 number lies between them
        kept = _kept(logits, middle, peak, temperature, COUNT, VOCAB, PADDED, BLOCK)
        floor = tl.where(kept >= wanted, middle, floor)
        ceiling = tl.where(kept > wanted, ceiling, middle)  # an exact count ends the search
        middle = 0.5 * floor + 0.5 * ceiling
    return floor


@kernel
def _draw_tokens(
    tokens: tl.tensor, logits: tl.tensor, uniforms: tl.tensor, settings: tl.tensor,
    VOCAB: tl.constexpr, PADDED: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0)
    logits += row.to(tl.int64) * PADDED
    token, peak, floor = _likeliest(logits, VOCAB, PADDED, BLOCK)
    if settings is not None:
        temperature, top_k, top_p = tl.load(settings), tl.load(settings + 1), tl.load(settings + 2)
        if (token >= 0) & (temperature > 0):
            temperature = tl.maximum(temperature, 1e-30)  # some GPUs divide by less as by 0
            if (top_k > 0) & (top_k < VOCAB):
                floor = _highest_floor(
                    logits, top_k, floor, peak, temperature, True, VOCAB, PADDED, BLOCK
                )
            total = _kept(logits, floor, peak, temperature, False, VOCAB, PADDED, BLOCK)
            if top_p < 1:
                floor = _highest_floor(
                    logits, top_p * total, floor, peak, temperature, False, VOCAB, PADDED, BLOCK
                )
                total = _kept(logits, floor, peak, temperature, False, VOCAB, PADDED, BLOCK)

            # The first token at which the weights add up to the goal. They are summed in another
            # order than the total was, so they may fall short: then the last kept token is taken.
            goal = tl.load(uniforms + row) * total
            first = tl.full([], VOCAB, tl.int32)
            for start in range(0, VOCAB, BLOCK):
                x, columns = _load(logits, start, VOCAB, PADDED, BLOCK), start + tl.arange(0, BLOCK)
                weights = _weights(x, floor, peak, temperature)
                reaches = (weights > 0) & (tl.cumsum(weights, 0) >= goal)
                first = tl.minimum(first, tl.min(tl.where(reaches, columns, VOCAB)))
                token = tl.maximum(token, tl.max(tl.where(weights > 0, columns, 0)))
                goal -= tl.sum(weights)
            token = tl.minimum(first, token)
    tl.store(tokens + row, token)


def _launch(
    tokens_N: Tensor, logits_NV: Tensor, uniforms_N: Tensor | None, settings_3: Tensor | None,
    vocab_size: int,
) -> None:  # fmt: skip
    sizes = Sizes().check(logits_NV.dtype, logits_NV=logits_NV)
    sizes.check(torch.int32, tokens_N=tokens_N)
    sizes.check(torch.float32, uniforms_N=uniforms_N, settings_3=settings_3)
    if not 0 < vocab_size <= sizes["V"]:
        raise ValueError(f"vocab_size {vocab_size} does not fit logits of width {sizes['V']}")
    tile = tiles.choose("draw_tokens", "wide" if sizes["V"] > 8192 else "narrow")
    _draw_tokens[(sizes["N"],)](
        tokens_N, logits_NV, uniforms_N, settings_3, vocab_size, sizes["V"], **tile
    )


def likeliest_tokens(tokens_N: Tensor, logits_NV: Tensor, *, vocab_size: int) -> None:
    """Overwrite `tokens_N` with each row's first largest column, or -1 if any is not finite."""
    _launch(tokens_N, logits_NV, None, None, vocab_size)


def draw_tokens(
    tokens_N: Tensor, logits_NV: Tensor, uniforms_N: Tensor, settings_3: Tensor, *, vocab_size: int
) -> None:
    """Overwrite `tokens_N`, given an fp32 number from (0, 1] for each row. -1 means as above.

    `settings_3` has the temperature, where 0 is greedy; top-k, where 0 keeps all; and top-p.
    """
    _launch(tokens_N, logits_NV, uniforms_N, settings_3, vocab_size)
