"""In 16 bits, the head's matrix is stored less its mean row.

Training gives all rows of that matrix a large part in common. It adds the same number to each of a
token's logits, which softmax ignores, but it uses up the digits: GPT-2's logits lie near -100,
where bf16 counts in steps of 0.5. Without the common part, those digits tell the tokens apart.

The mean must be taken out before the weights are rounded. Rounding the plain weights alone costs
GPT-2 0.1 in a log-probability, even if the logits are then computed exactly.

The fp32 masters, and so the optimizer and the checkpoints, know nothing of this. A tied embedding
adds the mean row back.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpt2._backend.choice import Backend
from gpt2._backend.interface import Array
from gpt2._model.spec import Spec, WeightReader
from gpt2._ranks.group import Group


class Centring:
    """Keeps `rounded` at `master` less `mean_C`.

    They are flat, and hold this rank's piece of the matrix `whole`, from its element
    `first_element` on. The ranks of `holders` have the other pieces.
    """

    def __init__(
        self, backend: Backend, whole: Spec, master: Array, rounded: Array,
        *, first_element: int, holders: Sequence[Group],
    ) -> None:  # fmt: skip
        self._kernels, self._whole, self._holders = backend.kernels, whole, holders
        C = whole.shape[1]
        self.mean_C = backend.kernels.zeros((C,), backend.full_dtype)

        # Under ZeRO a piece may start and end in the middle of a row. Then it is cut in three.
        start = min(-first_element % C, len(master))
        stop = start + (len(master) - start) // C * C
        self._whole_rows_NC = master[start:stop].reshape((stop - start) // C, C)
        self._parts: list[tuple[Array, Array, Array]] = []
        for low, high in itertools.pairwise([0, start, stop, len(master)]):
            if low < high:
                column, width = (first_element + low) % C, min(high - low, C)
                out_NC, x_NC = (flat[low:high].reshape(-1, width) for flat in (rounded, master))
                self._parts.append((out_NC, x_NC, self.mean_C[column : column + width]))

    def round_again(self) -> None:
        """After the masters have changed. Any row near the mean will do, so cut rows stay out."""
        if len(self._whole_rows_NC):
            self._kernels.bias_backward(self.mean_C, self._whole_rows_NC, accumulate=False)  # sums
        else:
            self._kernels.clear(self.mean_C)
        for ranks in self._holders:
            ranks.sum(self.mean_C)
        self.mean_C *= 1 / self._whole.shape[0]
        for out_NC, x_NC, row_C in self._parts:
            self._kernels.subtract_row(out_NC, x_NC, row_C)

    def on_the_host(self, read: WeightReader) -> WeightReader:
        """For weights that are not trained, and so have no master: a reader that centres them."""
        values_VC = np.asarray(read(self._whole), np.float32)
        mean_C = values_VC.mean(0, dtype=np.float64).astype(np.float32)
        self._kernels.upload(self.mean_C, mean_C)

        def read_centred(spec: Spec) -> NDArray[Any]:
            return values_VC - mean_C if spec.name == self._whole.name else read(spec)

        return read_centred
