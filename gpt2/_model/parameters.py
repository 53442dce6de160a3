"""Where this rank's weights and gradients live: in flat buckets, with a named view of each tensor.

A bucket holds the parameters of one module, such as a block, that belong to one parameter group.
Because it is one flat array, one kernel launch updates it and one message sums it over the ranks.
"""

import copy
import dataclasses
import functools
import math
import os
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from gpt2._backend.choice import Backend
from gpt2._backend.interface import Array
from gpt2._model.narrow_matrix import NarrowMatrix
from gpt2._model.spec import ALIGNMENT, Layout, Spec, WeightReader
from gpt2._ranks.group import Wait
from gpt2._ranks.mesh import Mesh

_READ_AHEAD_ELEMENTS = 1 << 27  # how much of the weights may wait in host memory while loading


@dataclass(frozen=True)
class ParameterGroup:
    """Parameters that are updated alike. Each belongs to the first group that `takes` it."""

    rule: str | None  # a key of the optimizer's RULES; None for weights that are not trained
    takes: Callable[[Spec], bool] = lambda spec: True
    lr_factor: float = 1.0  # the group's learning rate over the schedule's
    # ZeRO-1: each data-parallel rank updates one slice of every bucket, and keeps state for that
    # slice alone. Otherwise each rank makes the whole update.
    is_sharded: bool = False


FROZEN = ParameterGroup(rule=None)  # no gradients, and no fp32 copy beside 16-bit weights


def group_of(spec: Spec, groups: Sequence[ParameterGroup]) -> ParameterGroup:
    return next(group for group in groups if group.takes(spec))


@dataclass(frozen=True)
class Parameter:
    """One tensor, as views into its bucket. They include any padding rows."""

    spec: Spec
    value: Array  # what the model computes with
    grad: Array  # None if it is not trained


@dataclass(frozen=True, eq=False)
class Bucket:
    """Several parameters, end to end in flat arrays."""

    module: str
    group: ParameterGroup
    wholes: list[Spec]  # the parameters as the model declares them
    specs: list[Spec]  # this tensor-parallel rank's part of each
    values: Array  # the weights, in the type that the model computes in
    grads: Array  # their gradients, in fp32
    owned: slice  # the elements that this rank updates: all, unless the group is sharded
    master: Array  # the owned weights in fp32, which the optimizer updates
    rounded: Array | None  # `values[owned]`, if that is a 16-bit copy of `master`
    is_copy: bool  # whether another rank holds the original, which alone is counted and saved

    def places(self) -> Iterator[tuple[Spec, slice]]:
        """Each tensor, and where it lies in the flat arrays, without its padding."""
        start = 0
        for spec in self.specs:
            yield spec, slice(start, start + math.prod(spec.shape))
            start += spec.span

    def view(self, spec: Spec, start: int) -> Parameter:
        """The tensor that begins at element `start` of the flat arrays."""
        place = slice(start, start + math.prod(spec.padded_shape))
        grad = None if self.grads is None else self.grads[place].reshape(spec.padded_shape)
        return Parameter(spec, self.values[place].reshape(spec.padded_shape), grad)

    def within_owned(self, place: slice) -> slice:
        """The owned part of a place, counted from the start of `owned`. It may be empty."""
        count = self.owned.stop - self.owned.start
        start = min(max(place.start - self.owned.start, 0), count)
        stop = min(max(place.stop - self.owned.start, 0), count)
        return slice(start, stop)

    @functools.cached_property
    def decayed(self) -> slice:
        """Where the tensors with weight decay lie."""
        return slice(0, sum(spec.span for spec in self.specs if spec.decays))

    @property
    def divided(self) -> slice:
        """Where the tensors lie that tensor-parallel ranks divide among them."""
        return slice(0, sum(spec.span for spec in self.specs if spec.axis is not None))


def _bucket_order(spec: Spec) -> tuple[bool, bool]:
    """Decayed tensors come first and undivided ones last, so that each kind is one slice."""
    return not spec.decays, spec.axis is None


def _views_by_name(buckets: Sequence[Bucket]) -> dict[str, Parameter]:
    return {spec.name: x.view(spec, place.start) for x in buckets for spec, place in x.places()}


class Parameters:
    """This rank's parameters, by name. They are zero until `load` is called.

    `copies` names the modules of the layout whose originals another rank holds. The `narrow`
    matrices lie outside the layout and the buckets.
    """

    def __init__(
        self,
        layout: Layout,
        groups: Sequence[ParameterGroup],
        backend: Backend,
        mesh: Mesh,
        copies: Collection[str] = (),
        narrow: Sequence[NarrowMatrix] = (),
    ) -> None:
        self.backend, self._mesh = backend, mesh
        self.groups, self.narrow = list(groups), narrow
        # If the head's matrix is held less its mean row, that row: see `centring.py`.
        self.mean_C: Array | None = next((x.mean_C for x in narrow if x.whole.is_head), None)
        self.buckets: list[Bucket] = []
        for module, specs in layout.items():
            for group in groups:
                if taken := [spec for spec in specs if group_of(spec, groups) is group]:
                    self.buckets.append(self._allocate(module, group, taken, module in copies))

        self._by_name = _views_by_name(self.buckets)
        self._by_name |= {x.spec.name: Parameter(x.spec, x, None) for x in narrow}
        self._arriving: dict[Bucket, Wait] = {}
        self._sharded = [x for x in self.buckets if x.group.is_sharded and mesh.data.size > 1]

    def _allocate(
        self, module: str, group: ParameterGroup, wholes: list[Spec], is_copy: bool
    ) -> Bucket:
        mesh, backend, zeros = self._mesh, self.backend, self.backend.kernels.zeros
        wholes = sorted(wholes, key=_bucket_order)
        specs = [spec.part(mesh.tensor.rank, mesh.tensor.size) for spec in wholes]
        size = sum(spec.span for spec in specs)
        size += -size % (ALIGNMENT * mesh.data.size)  # so that every rank's slice is aligned
        owned = mesh.data.own(size) if group.is_sharded else slice(0, size)

        values = zeros((size,), backend.dtype)
        grads, master, rounded = None, values[owned], None
        if group.rule is not None:
            grads = zeros((size,), backend.full_dtype)
            if backend.dtype != backend.full_dtype:
                rounded = values[owned]
                master = zeros(rounded.shape, backend.full_dtype)
        return Bucket(module, group, wholes, specs, values, grads, owned, master, rounded, is_copy)

    @property
    def trained(self) -> list[Bucket]:
        return [bucket for bucket in self.buckets if bucket.group.rule is not None]

    def with_own_gradients(self) -> "Parameters":
        """The same weights, with new arrays for their gradients."""
        other = copy.copy(self)
        other.buckets = []
        for bucket in self.buckets:
            if bucket.grads is not None:
                grads = self.backend.kernels.zeros((len(bucket.grads),), self.backend.full_dtype)
                bucket = dataclasses.replace(bucket, grads=grads)
            other.buckets.append(bucket)
        other._by_name = self._by_name | _views_by_name(other.buckets)
        return other

    def __getitem__(self, name: str) -> Parameter:
        return self._by_name[name]

    def get(self, name: str) -> Parameter | None:
        """The parameter of this name, or None if the architecture has none."""
        return self._by_name.get(name)

    def joined(self, names: Sequence[str]) -> Parameter:
        """Matrices that were declared with `joins_next`, as one matrix with all their rows."""
        first = self[names[0]].spec
        rows = sum(self[name].spec.shape[0] for name in names)
        spec = dataclasses.replace(first, shape=(rows, first.shape[1]))
        bucket = next(bucket for bucket in self.buckets if first in bucket.specs)
        return bucket.view(spec, dict(bucket.places())[first].start)

    def zeros_like_masters(self, buckets: Sequence[Bucket]) -> dict[Bucket, Array]:
        """A new array for each bucket, laid out like its `master`, for an optimizer's state."""
        zeros, dtype = self.backend.kernels.zeros, self.backend.full_dtype
        return {bucket: zeros((len(bucket.master),), dtype) for bucket in buckets}

    def load(self, read: WeightReader) -> None:
        """Overwrite every weight. Where there are several ranks, all of them call it."""
        # Each is read whole, so the largest go first, while the others take no memory yet.
        for matrix in sorted(self.narrow, key=lambda x: -math.prod(x.shape)):
            matrix.load(read)
        self.load_into(self.buckets, read)

    def load_into(self, buckets: Sequence[Bucket], read: WeightReader) -> None:
        self._wait_now(self.buckets)
        arrays = {}
        for bucket in buckets:
            has_master_copy = bucket.rounded is not None
            arrays[bucket] = [bucket.values, bucket.master] if has_master_copy else [bucket.values]
        self.fill(arrays, read)
        if self.backend.dtype != self.backend.full_dtype:
            self._mesh.world.meet()
            self.finish_update()
            self._wait_now(self.buckets)

    def finish_update(self) -> None:
        """Make the weights that the model computes with follow the changed master weights."""
        if self._sharded:
            self._mesh.data.between_graphs(self._start_fetching)

    def _start_fetching(self) -> None:
        """Under ZeRO each rank has updated only its own slice, and now fetches the others'."""
        for bucket in self._sharded:
            self._arriving[bucket] = self._mesh.data.start_gather(bucket.values)

    def wait_for(self, *modules: str) -> None:
        """Wait until ZeRO has gathered these modules' weights. Later ones go on arriving."""
        if sharded := [bucket for bucket in self._sharded if bucket.module in modules]:
            self._mesh.data.between_graphs(functools.partial(self._wait_now, sharded))

    def _wait_now(self, buckets: list[Bucket]) -> None:
        for bucket in buckets:
            if bucket in self._arriving:
                self._arriving.pop(bucket)()

    def fill(self, arrays: dict[Bucket, list[Array]], read: WeightReader) -> None:
        """Overwrite flat arrays that are laid out like their bucket, or like its owned slice.

        Threads read the tensors ahead, while this one uploads them.
        """
        tensor_ranks = self._mesh.tensor
        pending: deque[tuple[Future[NDArray[Any]], int, Bucket, slice]] = deque()

        def read_own_part(whole: Spec) -> NDArray[Any]:
            return whole.cut(read(whole), tensor_ranks.rank, tensor_ranks.size).ravel()

        def upload_oldest() -> None:
            reading, _, bucket, place = pending.popleft()
            for flat in arrays[bucket]:
                self._upload(flat, bucket, place, reading.result())

        with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
            for bucket in arrays:
                for whole, (_, place) in zip(bucket.wholes, bucket.places(), strict=True):
                    reading = pool.submit(read_own_part, whole)
                    pending.append((reading, math.prod(whole.shape), bucket, place))
                    while sum(size for _, size, _, _ in pending) > _READ_AHEAD_ELEMENTS:
                        upload_oldest()
            while pending:
                upload_oldest()

    def _upload(self, flat: Array, bucket: Bucket, place: slice, values: NDArray[Any]) -> None:
        if len(flat) < len(bucket.values):  # it holds only the owned slice
            skipped = max(bucket.owned.start - place.start, 0)
            place = bucket.within_owned(place)
            values = values[skipped : skipped + place.stop - place.start]
        if len(values):
            self.backend.kernels.upload(flat[place], values)

    def assemble(self, bucket: Bucket, flat: Array, data_rank: int = 0) -> dict[str, NDArray[Any]]:
        """Host copies of whole tensors, from an array on each rank that is laid out as for `fill`.

        All ranks that have this bucket call it. The first tensor-parallel rank of `data_rank` gets
        the tensors, and the others get none. Owned slices are joined in the bucket's gradients,
        which are zero afterwards.
        """
        mesh, kernels = self._mesh, self.backend.kernels
        self._wait_now([bucket])
        is_slice = len(flat) < len(bucket.values)
        if is_slice:
            bucket.grads[bucket.owned] = flat
            mesh.data.gather(bucket.grads)
            flat = bucket.grads
        tensors = {}
        if mesh.data.rank == data_rank:
            for whole, (spec, place) in zip(bucket.wholes, bucket.places(), strict=True):
                parts = mesh.tensor.collect(kernels.download(flat[place]).reshape(spec.shape))
                if parts:
                    tensors[whole.name] = whole.join(parts)
        if is_slice:
            kernels.clear(bucket.grads)
        return tensors

    def weights_of(self, bucket: Bucket, data_rank: int = 0) -> dict[str, NDArray[Any]]:
        """Host copies of the fp32 weights, unpadded, on the ranks that `assemble` gives them to."""
        return self.assemble(bucket, bucket.master, data_rank)

    def weights(self) -> dict[str, NDArray[Any]]:
        parts = [*map(self.weights_of, self.buckets), *(x.download() for x in self.narrow)]
        return {name: values for part in parts for name, values in part.items()}

    def gradients(self) -> dict[str, NDArray[Any]]:
        """Host copies of all the gradients. In fp16 they are multiplied by the loss scale."""
        tensors: dict[str, NDArray[Any]] = {}
        for bucket in self.trained:
            if bucket.group.is_sharded:  # each rank has the sum for its own slice only
                self._mesh.data.gather(bucket.grads)
            tensors |= self.assemble(bucket, bucket.grads)
        return tensors
