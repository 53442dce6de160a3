"""In 16 bits, the head's matrix is stored less its mean row.

Training gives all rows of that matrix a large part in common. It adds the same number to each of a
token's logits, which softmax ignores, but it uses up the digits: GPT-2's logits lie near -100,
where bf16 counts in steps of 0.5. Without the common part, those digits tell the tokens apart.

The mean must be taken out before the weights are rounded. Rounding the plain weights alone costs
GPT-2 0.1 in a log-probability, even if the logits are then computed exactly.

The fp32 master weights stay as they are, and so do the optimizer and the checkpoints. An embedding
that is tied to the head adds the mean row back.
"""

import itertools
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpt2._backend.choice import Backend
from gpt2._backend.interface import Array
from gpt2._model.narrow_matrix import NarrowMatrix
from gpt2._model.parameters import Bucket, ParameterGroup, Parameters
from gpt2._model.spec import Layout, Spec, WeightReader
from gpt2._ranks.mesh import Mesh


class CentredParameters(Parameters):
    """Parameters among which the head's 16-bit matrix is its master weights less `mean_C`."""

    mean_C: Array

    def __init__(
        self,
        layout: Layout,
        groups: Sequence[ParameterGroup],
        backend: Backend,
        mesh: Mesh,
        copies: Collection[str] = (),
        narrow: Sequence[NarrowMatrix] = (),
    ) -> None:
        super().__init__(layout, groups, backend, mesh, copies, narrow)
        bucket, self._whole, place = next(
            (bucket, whole, place)
            for bucket in self.buckets
            for whole, (_, place) in zip(bucket.wholes, bucket.places(), strict=True)
            if whole.is_head
        )
        self._kernels, self._is_trained = backend.kernels, bucket.group.rule is not None
        self._holders = [mesh.tensor, mesh.data] if bucket.group.is_sharded else [mesh.tensor]
        C, owned = self._whole.shape[1], bucket.within_owned(place)
        self.mean_C = backend.kernels.zeros((C,), backend.full_dtype)

        # Under ZeRO this rank's piece may start and end in the middle of a row. It is then cut in
        # three: the end of a row, whole rows, and the start of a row.
        master, rounded = bucket.master[owned], bucket.values[bucket.owned][owned]
        first_element = bucket.owned.start + owned.start - place.start
        start = min(-first_element % C, len(master))
        stop = start + (len(master) - start) // C * C
        self._whole_rows_NC = master[start:stop].reshape((stop - start) // C, C)
        self._parts: list[tuple[Array, Array, Array]] = []
        for low, high in itertools.pairwise([0, start, stop, len(master)]):
            if low < high:
                column, width = (first_element + low) % C, min(high - low, C)
                out_NC, x_NC = (flat[low:high].reshape(-1, width) for flat in (rounded, master))
                self._parts.append((out_NC, x_NC, self.mean_C[column : column + width]))

    def load(self, read: WeightReader) -> None:
        if self._is_trained:
            super().load(read)
            return
        # Frozen weights have no master copy on the device, so they are centred on the host.
        values_VC = np.asarray(read(self._whole), np.float32)
        mean_C = values_VC.mean(0, dtype=np.float64).astype(np.float32)
        self._kernels.upload(self.mean_C, mean_C)

        def read_centred(spec: Spec) -> NDArray[Any]:
            return values_VC - mean_C if spec == self._whole else read(spec)

        super().load(read_centred)

    def finish_update(self) -> None:
        if self._is_trained:
            self._centre_and_round()
        super().finish_update()

    def _centre_and_round(self) -> None:
        """Subtract the mean row from the master weights, and round the result to 16 bits.

        Any row near the mean will do, so the rows that ZeRO has cut are left out of it.
        """
        if len(self._whole_rows_NC):
            self._kernels.bias_backward(self.mean_C, self._whole_rows_NC, accumulate=False)  # sums
        else:
            self._kernels.clear(self.mean_C)
        for ranks in self._holders:
            ranks.sum(self.mean_C)
        self.mean_C *= 1 / self._whole.shape[0]
        for out_NC, x_NC, row_C in self._parts:
            self._kernels.subtract_row(out_NC, x_NC, row_C)

    def weights_of(self, bucket: Bucket, data_rank: int = 0) -> dict[str, NDArray[Any]]:
        tensors = super().weights_of(bucket, data_rank)
        if self._whole.name in tensors and not self._is_trained:
            tensors[self._whole.name] += self._kernels.download(self.mean_C)
        return tensors


def restore_logits(logits_NV: NDArray[Any], normed_NC: Array, parameters: Parameters) -> None:
    """Add to a host copy of the logits what centring has taken out of each row, if anything."""
    if parameters.mean_C is not None:
        download = parameters.backend.kernels.download
        logits_NV += (download(normed_NC) @ download(parameters.mean_C))[:, None]


def restore_input_gradient(
    dnormed_NC: Array, dlogits_NV: NDArray[Any], parameters: Parameters
) -> None:
    """Add the gradient through the mean row. For cross-entropy that is 0, so it needs no call."""
    if parameters.mean_C is not None:
        kernels = parameters.backend.kernels
        through_mean_NC = np.outer(dlogits_NV.sum(1), kernels.download(parameters.mean_C))
        kernels.upload(dnormed_NC, kernels.download(dnormed_NC) + through_mean_NC)
