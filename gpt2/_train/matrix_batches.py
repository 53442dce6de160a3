"""Bringing matrices together in batches of one shape, for an optimizer that needs them whole.

On one device a batch is just some matrices, one after the other in a buffer. But ZeRO and tensor
parallelism spread a matrix over several ranks, its *holders*. One of them is then its *owner*, to
which the others send their pieces. The holders take turns at owning, so that they share the work.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from gpt2._model.parameters import Bucket
from gpt2._ranks.mesh import Mesh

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
    """This rank's view of a batch.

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
    """Those of the holders that update some of the matrix, and where that lies in their buckets."""
    for holder in holders:
        start, stop = matrix.place.start, matrix.place.stop
        if matrix.bucket.group.is_sharded:
            share = len(matrix.bucket.values) // mesh.data.size
            start = max(start, holder.data_rank * share)
            stop = min(stop, (holder.data_rank + 1) * share)
        if start < stop:
            yield holder, slice(start, stop)
