"""Muon, the rule for the blocks' matrices. Its formulas are in `kernels_ref/muon.py`."""

import math

from gpt2._backend.choice import Backend
from gpt2._backend.interface import Array
from gpt2._model.model import Model
from gpt2._model.parameters import Bucket
from gpt2._model.spec import Spec
from gpt2._train.matrix_batches import MatrixBatch, batches_of
from gpt2.config import TrainConfig

# Keller Jordan's polynomial, which torch.optim.Muon uses too.
_NEWTON_SCHULZ_STEPS = 5
_A, _B, _C = 3.4445, -4.7750, 2.0315
_LEAST_NORM = 1e-7

# An orthogonal matrix has an RMS of 1 / sqrt(its longer side). It is scaled to this RMS, which is
# about that of AdamW's updates, so that AdamW's learning rates and weight decay carry over.
_UPDATE_RMS = 0.2


def is_block_matrix(spec: Spec) -> bool:
    """Whether Muon takes this parameter. Embeddings, the head and vectors learn better by AdamW."""
    return spec.name.startswith("h.") and len(spec.shape) == 2


def direction_dtype(backend: Backend) -> str:
    """bf16 is exact enough to orthogonalise in. In fp16, small gradients would become 0."""
    return backend.dtype if backend.dtype == "bfloat16" else backend.full_dtype


class Muon:
    """Nesterov momentum, with each matrix's direction orthogonalised before it is applied."""

    def __init__(self, model: Model, buckets: list[Bucket], config: TrainConfig) -> None:
        self.kernels, self.ranks, self.config = model.kernels, model.mesh.everyone, config
        zeros, dtype = self.kernels.zeros, direction_dtype(model.backend)
        self.m = model.parameters.zeros_like_masters(buckets)
        self.state = {"momentum": self.m}

        # The batches are handled in turn, so they share their buffers.
        self.batches = batches = batches_of(buckets, model.mesh)
        self._directions = zeros((max(each.buffer_size for each in batches),), dtype)
        matrices = max(each.owned_matrices * math.prod(each.shape) for each in batches)
        squares = max(each.owned_matrices * min(each.shape) ** 2 for each in batches)
        self._spare, self._work = zeros((matrices,), dtype), zeros((2 * squares,), dtype)

    def apply(self, lr_1: Array, plan_3: Array) -> None:
        kernels, config, directions = self.kernels, self.config, self._directions
        for batch in self.batches:
            for bucket, in_owned, in_buffer in batch.pieces:
                kernels.muon_direction(
                    directions[in_buffer], self.m[bucket][in_owned],
                    bucket.grads[bucket.owned][in_owned], plan_3, beta=config.muon_momentum,
                )  # fmt: skip

            # Where ranks share a matrix, its pieces go to one of them, and come back orthogonal.
            ours = [(directions[place], rank) for place, rank in batch.to_owners]
            theirs = [(directions[place], rank) for place, rank in batch.from_holders]
            self.ranks.exchange(sends=ours, takes=theirs)
            if batch.owned_matrices:
                self._orthogonalize(batch)
            self.ranks.exchange(sends=theirs, takes=ours)

            for bucket, in_owned, in_buffer in batch.pieces:
                rounded = None if bucket.rounded is None else bucket.rounded[in_owned]
                kernels.muon_update(
                    bucket.master[in_owned], rounded, directions[in_buffer], lr_1, plan_3,
                    scale=_UPDATE_RMS * math.sqrt(max(batch.shape)),
                    weight_decay=config.weight_decay or 0.0,
                )  # fmt: skip

    def _orthogonalize(self, batch: MatrixBatch) -> None:
        """Replace the directions that this rank owns with their orthogonalised forms."""
        K, (R, C), P = batch.owned_matrices, batch.shape, batch.column_blocks
        S = min(R, C)
        directions, spare = self._directions[: K * R * C], self._spare[: K * R * C]
        work_2KSS = self._work[: 2 * K * S * S].reshape(2, K, S, S)
        if P == 1:
            self._iterate(directions.reshape(K, R, C), spare.reshape(K, R, C), work_2KSS)
            return

        # Each matrix has arrived as P blocks of columns, which must stand side by side.
        arrived = directions.reshape(K, P, R, C // P).swapaxes(1, 2)
        side_by_side = spare.reshape(K, R, P, C // P)
        side_by_side[...] = arrived
        self._iterate(spare.reshape(K, R, C), directions.reshape(K, R, C), work_2KSS)
        arrived[...] = side_by_side

    def _iterate(self, x_KRC: Array, other_KRC: Array, work_2KSS: Array) -> None:
        """Each of the six calls writes to the other array, so the result ends up in `x_KRC`."""
        self.kernels.normalize_matrices(other_KRC, x_KRC, eps=_LEAST_NORM)
        source, target = other_KRC, x_KRC
        for _ in range(_NEWTON_SCHULZ_STEPS):
            self.kernels.newton_schulz_step(target, source, work_2KSS, a=_A, b=_B, c=_C)
            source, target = target, source
