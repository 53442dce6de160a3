"""AdamW and LAMB on many tensors in one launch, for the optimizers of `optim.py`.

The formulas are those of `adamw.py` and `lamb.py`, whose twins check them. The kernel finds the
tensors through a table of their addresses, and each program updates one block of one tensor.
"""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernels_triton._support import tiles
from kernels_triton._support.launch import kernel

_TYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}

Settings = tuple[float, float, float, float, float]  # the gradient's sign, both betas, eps, decay


@triton.jit
def _pointers(
    address: tl.tensor, at: tl.tensor, TYPE: tl.constexpr, WHOLE: tl.constexpr
) -> tl.tensor:
    first = address.to(tl.pointer_type(TYPE))
    if WHOLE:
        first = tl.multiple_of(first, 16)
    return first + at


@triton.jit
def _one_block(
    addresses: tl.tuple, at: tl.tensor, mask: tl.tensor, partials: tl.tensor, rate: tl.tensor,
    correction1: tl.tensor, correction2: tl.tensor, sign: tl.tensor, beta1: tl.tensor,
    rest1: tl.tensor, beta2: tl.tensor, rest2: tl.tensor, eps: tl.tensor, weight_decay: tl.tensor,
    TYPE: tl.constexpr, RULE: tl.constexpr, WHOLE: tl.constexpr,
) -> None:  # fmt: skip
    weights = _pointers(addresses[0], at, TYPE, WHOLE)
    masters = _pointers(addresses[1], at, tl.float32, WHOLE)
    means = _pointers(addresses[2], at, tl.float32, WHOLE)
    squares = _pointers(addresses[3], at, tl.float32, WHOLE)
    w = tl.load(masters, mask, other=0.0)
    if tl.float32 != TYPE:  # where the caller has changed a weight, that value holds
        theirs = tl.load(weights, mask, other=0.0).to(tl.float32)
        w = tl.where(w.to(TYPE).to(tl.float32) == theirs, w, theirs)
    m, v = tl.load(means, mask, other=0.0), tl.load(squares, mask, other=0.0)
    if RULE != "lamb update":
        g = tl.load(_pointers(addresses[4], at, TYPE, WHOLE), mask, other=0.0).to(tl.float32) * sign
        m, v = beta1 * m + rest1 * g, beta2 * v + rest2 * g * g
        tl.store(means, m, mask)
        tl.store(squares, v, mask)

    u = m / correction1 / (tl.sqrt(v / correction2) + eps) + weight_decay * w
    if RULE == "lamb moments":
        tl.store(partials + 2 * tl.program_id(0), tl.sum(w * w))
        tl.store(partials + 2 * tl.program_id(0) + 1, tl.sum(u * u))
    else:
        w -= rate * u
        tl.store(masters, w, mask)
        if tl.float32 != TYPE:
            tl.store(weights, w, mask)


@kernel
def _update_many(
    table: tl.tensor, gradients: tl.tensor, owners: tl.tensor, partials: tl.tensor,
    rates: tl.tensor, corrections1: tl.tensor, corrections2: tl.tensor, sign: tl.tensor,
    beta1: tl.tensor, rest1: tl.tensor, beta2: tl.tensor, rest2: tl.tensor, eps: tl.tensor,
    weight_decay: tl.tensor, TYPE: tl.constexpr, RULE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    tensor = tl.load(owners + tl.program_id(0))
    row = table + 6 * tensor
    weight, master, mean = tl.load(row), tl.load(row + 1), tl.load(row + 2)
    square, gradient = tl.load(row + 3), tl.load(gradients + tensor)
    addresses = weight, master, mean, square, gradient
    count, start = tl.load(row + 4), (tl.program_id(0) - tl.load(row + 5)) * BLOCK
    at = start + tl.arange(0, BLOCK)
    rate, correction1, correction2 = 0.0, 1.0, 1.0
    if rates is not None:
        rate = tl.load(rates + tensor)
    if corrections1 is not None:
        correction1, correction2 = tl.load(corrections1 + tensor), tl.load(corrections2 + tensor)

    # Only a whole block of tensors that start at a multiple of 16 bytes can use wide loads.
    if (start + BLOCK <= count) & ((weight | master | mean | square | gradient) % 16 == 0):
        _one_block(
            addresses, at, tl.full([BLOCK], 1, tl.int1), partials, rate, correction1, correction2,
            sign, beta1, rest1, beta2, rest2, eps, weight_decay, TYPE, RULE, True,
        )  # fmt: skip
    else:
        _one_block(
            addresses, at, at < count, partials, rate, correction1, correction2,
            sign, beta1, rest1, beta2, rest2, eps, weight_decay, TYPE, RULE, False,
        )  # fmt: skip


@kernel
def _sum_by_tensor(
    sums: tl.tensor, partials: tl.tensor, table: tl.tensor, BLOCK: tl.constexpr
) -> None:
    row = table + 6 * tl.program_id(0)
    blocks, first = tl.cdiv(tl.load(row + 4), BLOCK), tl.load(row + 5)
    both, totals = tl.arange(0, 2), tl.zeros([256, 2], tl.float32)
    for start in range(0, blocks, 256):
        some = (start + tl.arange(0, 256))[:, None]
        totals += tl.load(partials + 2 * (first + some) + both[None, :], some < blocks, other=0.0)
    tl.store(sums + 2 * tl.program_id(0) + both, tl.sum(totals, 0))


class TensorTable:
    """K parameters of one type, each as its weights, their fp32 master, and the two moments.

    All are contiguous and have one size. The table keeps them, so that its addresses stay valid.
    """

    def __init__(self, rows: list[tuple[Tensor, Tensor, Tensor, Tensor]]) -> None:
        self._rows, self._tile = rows, tiles.choose("many_tensors")
        self._device, self._type = rows[0][0].device, _TYPES[rows[0][0].dtype]
        counts_K = torch.tensor([row[0].numel() for row in rows], device="cpu")
        blocks_K = -(-counts_K // self._tile["BLOCK"])
        addresses_K4 = torch.tensor([[x.data_ptr() for x in row] for row in rows], device="cpu")
        columns = [addresses_K4, counts_K, blocks_K.cumsum(0) - blocks_K]
        # A row has the four addresses, the number of elements, and the tensor's first program.
        self._table_K6 = torch.column_stack(columns).to(self._device)
        self._owners_P = torch.repeat_interleave(blocks_K).to(self._device, torch.int32)
        self._gradients: tuple[list[int], Tensor] | None = None

    def _addresses_of(self, gradients: list[Tensor]) -> Tensor:
        """The gradients' addresses, on the device. They may change in every step."""
        addresses, is_gpu = [x.data_ptr() for x in gradients], self._device.type == "cuda"
        if is_gpu and torch.cuda.is_current_stream_capturing():  # which allows no copy from here
            addresses_K = torch.empty(len(addresses), dtype=torch.int64, device=self._device)
            for place, address in zip(addresses_K, addresses, strict=True):
                place.fill_(address)
            return addresses_K
        if self._gradients is None or self._gradients[0] != addresses:
            on_host = torch.tensor(addresses, device="cpu", pin_memory=is_gpu)
            self._gradients = addresses, on_host.to(self._device, non_blocking=True)
        return self._gradients[1]

    def _launch(
        self, rule: str, gradients: list[Tensor], settings: Settings, rates_K: Tensor | None,
        corrections: tuple[Tensor | None, Tensor | None], partials_P2: Tensor | None,
    ) -> None:  # fmt: skip
        sign, beta1, beta2, eps, weight_decay = settings
        if len(self._owners_P):
            _update_many[(len(self._owners_P),)](
                self._table_K6, self._addresses_of(gradients), self._owners_P, partials_P2, rates_K,
                *corrections, sign, beta1, 1 - beta1, beta2, 1 - beta2, eps, weight_decay,
                self._type, rule, **self._tile,
            )  # fmt: skip

    def adamw(
        self, gradients: list[Tensor], settings: Settings, rates_K: Tensor,
        corrections: tuple[Tensor, Tensor],
    ) -> None:  # fmt: skip
        self._launch("adamw", gradients, settings, rates_K, corrections, None)

    def lamb(
        self, gradients: list[Tensor], settings: Settings, rates_K: Tensor,
        sum_over_shards: Callable[[Tensor], None],
    ) -> None:  # fmt: skip
        """Update the moments, and then the weights. Each rate includes the bias corrections."""
        K, P, wide = len(self._rows), max(len(self._owners_P), 1), self._rows[0][1]
        squares_K2, partials_P2 = wide.new_empty(K, 2), wide.new_empty(P, 2)  # |w|^2 and |u|^2
        self._launch("lamb moments", gradients, settings, None, (None, None), partials_P2)
        _sum_by_tensor[(K,)](squares_K2, partials_P2, self._table_K6, self._tile["BLOCK"])
        sum_over_shards(squares_K2)

        w_norms_K, u_norms_K = squares_K2.sqrt().unbind(1)
        ratios_K = (w_norms_K / u_norms_K).clamp(0.01, 10)
        ratios_K = torch.where((w_norms_K > 0) & (u_norms_K > 0), ratios_K, 1.0)
        self._launch("lamb update", gradients, settings, rates_K * ratios_K, (None, None), None)
