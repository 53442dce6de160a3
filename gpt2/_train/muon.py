"""Muon, the rule for the blocks' matrices. Its formulas are in `kernels_ref/muon.py`.

It needs each matrix whole, and takes them in batches of one shape. On one device a batch is just
some matrices, one after the other in a buffer. But ZeRO and tensor parallelism spread a matrix over
several ranks, its *holders*. One of them is then its *owner*, to which the others send their
pieces. The holders take turns at owning, so that they share the work.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from gpt2._backend.choice import Backend
from gpt2._backend.interface import Array
from gpt2._model.model import Model
from gpt2._model.parameters import Bucket
from gpt2._model.spec import Spec
from gpt2._ranks.mesh import Mesh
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


_BATCH_ELEMENTS = 1 << 24  # what one rank owns of a batch at most, unless one matrix is larger


class Piece(NamedTuple):
    """The part of a matrix that this rank updates."""

    bucket: Bucket
    in_owned: slice  # where it lies in the bucket's `master`
    in_buffer: slice


class Message(NamedTuple):
    in_buffer: slice
    rank: int  # the other end, among all ranks


@dataclass
class MatrixBatch:
    """Matrices of one shape that are orthogonalised together, as this rank sees them.

    Its buffer has the matrices that this rank owns, and after them its pieces of the others.
    """

    shape: tuple[int, int]  # of each whole matrix
    # A matrix whose columns are divided among tensor-parallel ranks arrives as this many narrower
    # matrices, one after the other.
    column_blocks: int
    owned_matrices: int
    buffer_size: int
    pieces: list[Piece] = field(default_factory=list)
    to_owners: list[Message] = field(default_factory=list)
    from_holders: list[Message] = field(default_factory=list)


class _Matrix(NamedTuple):
    bucket: Bucket
    place: slice  # of this tensor-parallel rank's part. The other ranks have theirs there too.


class _Holder(NamedTuple):
    data_rank: int
    tensor_rank: int


def batches_of(buckets: Sequence[Bucket], mesh: Mesh) -> list[MatrixBatch]:
    """Batches that hold each matrix once. Q, K and V are three, and SwiGLU's gate and up two."""
    by_kind: dict[tuple[int, int, int], list[_Matrix]] = {}
    for bucket in buckets:
        for whole, (_, place) in zip(bucket.wholes, bucket.places(), strict=True):
            part_rows, columns = whole.shape[0] // whole.stacked, whole.shape[1]
            column_blocks = mesh.tensor.size if whole.axis == 1 else 1
            part_size, start = (place.stop - place.start) // whole.stacked, place.start
            later_matrices = whole.stacked - whole.first_matrix_parts
            # Rows may reach their owner in another order, which does not change their results.
            for parts in [whole.first_matrix_parts] + [1] * later_matrices:
                matrix = _Matrix(bucket, slice(start, start + parts * part_size))
                by_kind.setdefault((parts * part_rows, columns, column_blocks), []).append(matrix)
                start = matrix.place.stop

    # Without ZeRO, each data-parallel rank has all the gradients and makes the whole update.
    data_ranks = range(mesh.data.size) if buckets[0].group.is_sharded else [mesh.data.rank]
    holders = [_Holder(data, tensor) for data in data_ranks for tensor in range(mesh.tensor.size)]

    batches = []
    for (rows, columns, column_blocks), matrices in by_kind.items():
        most = len(holders) * max(_BATCH_ELEMENTS // (rows * columns), 1)
        count = math.ceil(len(matrices) / most)
        for index in range(count):
            some = matrices[index * len(matrices) // count : (index + 1) * len(matrices) // count]
            batches.append(_batch_of(some, (rows, columns), column_blocks, holders, mesh))
    return batches


def _batch_of(
    matrices: list[_Matrix], shape: tuple[int, int], column_blocks: int, holders: list[_Holder],
    mesh: Mesh,
) -> MatrixBatch:  # fmt: skip
    me, size = _Holder(mesh.data.rank, mesh.tensor.rank), math.prod(shape)
    owned_matrices = len(matrices[holders.index(me) :: len(holders)])
    batch = MatrixBatch(shape, column_blocks, owned_matrices, buffer_size=owned_matrices * size)

    for index, matrix in enumerate(matrices):
        slot, turn = divmod(index, len(holders))
        owner = holders[turn]
        for holder, held in _pieces_of(matrix, holders if owner == me else [me], mesh):
            if owner == me:
                start = slot * size + holder.tensor_rank * size // mesh.tensor.size
                start += held.start - matrix.place.start
            else:
                start = batch.buffer_size
                batch.buffer_size += held.stop - held.start
            in_buffer = slice(start, start + held.stop - held.start)

            if holder == me:
                in_owned = matrix.bucket.within_owned(held)
                batch.pieces.append(Piece(matrix.bucket, in_owned, in_buffer))
            else:
                batch.from_holders.append(Message(in_buffer, mesh.rank_in_stage(*holder)))
            if owner != me:
                batch.to_owners.append(Message(in_buffer, mesh.rank_in_stage(*owner)))
    return batch


def _pieces_of(
    matrix: _Matrix, holders: list[_Holder], mesh: Mesh
) -> Iterator[tuple[_Holder, slice]]:
    """Each holder that updates some of the matrix, with the place of that piece in its bucket."""
    for holder in holders:
        start, stop = matrix.place.start, matrix.place.stop
        if matrix.bucket.group.is_sharded:
            share = len(matrix.bucket.values) // mesh.data.size
            start = max(start, holder.data_rank * share)
            stop = min(stop, (holder.data_rank + 1) * share)
        if start < stop:
            yield holder, slice(start, stop)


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
        """Orthogonalise `x_KRC` in place. The six calls alternate between it and `other_KRC`."""
        self.kernels.normalize_matrices(other_KRC, x_KRC, eps=_LEAST_NORM)
        source, target = other_KRC, x_KRC
        for _ in range(_NEWTON_SCHULZ_STEPS):
            self.kernels.newton_schulz_step(target, source, work_2KSS, a=_A, b=_B, c=_C)
            source, target = target, source
