"""How ranks divide the work: by rows of data, within layers, and between layers."""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from gpt2._ranks.group import Group
from gpt2._ranks.world import World


def divisors(number: int) -> list[int]:
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})


@dataclass(frozen=True)
class Mesh:
    """This rank's groups. By default it is alone."""

    data: Group = field(default_factory=Group)  # the same part of the model, on other rows
    tensor: Group = field(default_factory=Group)  # the same layers and rows
    pipeline: Group = field(default_factory=Group)  # other layers, on the same rows
    ends: Group = field(default_factory=Group)  # the pipeline's first and last stage
    replica: Group = field(default_factory=Group)  # all that make up one copy of the model
    everyone: Group = field(default_factory=Group)
    world: World = field(default_factory=World)

    @staticmethod
    def planned(ranks: int, tensor: int, pipeline: int) -> "Mesh":
        """Rank 0's mesh, with no connections to the others."""
        return Mesh(
            Group(ranks // (tensor * pipeline)), Group(tensor), Group(pipeline),
            Group(min(pipeline, 2)), Group(tensor * pipeline), Group(ranks),
        )  # fmt: skip

    def stages(self) -> list["Mesh"]:
        """For planning: the mesh of each pipeline stage's first rank, with no connections."""
        size = self.pipeline.size
        planned = Mesh.planned(self.everyone.size, self.tensor.size, size)
        return [dataclasses.replace(planned, pipeline=Group(size, stage)) for stage in range(size)]

    def connected(
        self, world: World, on_gpu: bool, between_graphs: Callable[[Callable[[], None]], None]
    ) -> "Mesh":
        """This rank's mesh, connected to the others.

        Tensor-parallel ranks are neighbours, since they talk most and so should share a machine.
        """
        grid = np.arange(world.size).reshape(self.pipeline.size, self.data.size, self.tensor.size)

        def along(ranks: np.ndarray, *axes: int, on_gpu: bool = on_gpu) -> Group:
            last = np.moveaxis(ranks, axes, range(-len(axes), 0))
            size = math.prod(ranks.shape[axis] for axis in axes)
            group = world.divide(last.reshape(-1, size).tolist(), on_gpu)
            if group.size == 1:  # it sends nothing, so a graph need not stop for it
                return group
            return dataclasses.replace(group, between_graphs=between_graphs)

        tensor = dataclasses.replace(along(grid, 2), hosts=along(grid, 2, on_gpu=False).handle)
        pipeline = along(grid, 0)
        pipeline.greet_neighbours()
        ends = grid[sorted({0, len(grid) - 1})]
        return Mesh(
            along(grid, 1), tensor, pipeline, along(ends, 0), along(grid, 0, 2),
            along(grid, 0, 1, 2), world,
        )  # fmt: skip

    def of_one_replica(self) -> "Mesh":
        """The mesh of a copy of the model that trains as if there were no other."""
        return dataclasses.replace(self, data=Group(), everyone=self.replica)

    def rank_in_stage(self, data_rank: int, tensor_rank: int) -> int:
        """The number among `everyone` of another rank of this pipeline stage."""
        return (self.pipeline.rank * self.data.size + data_rank) * self.tensor.size + tensor_rank

    @property
    def is_first(self) -> bool:
        """Whether this rank is in the first pipeline stage. With no pipeline, it is."""
        return self.pipeline.rank == 0

    @property
    def is_last(self) -> bool:
        return self.pipeline.rank == self.pipeline.size - 1

    def layers(self, count: int) -> range:
        """This stage's layers. Spare ones go to middle stages first: the ends hold embeddings."""
        stages = self.pipeline.size
        favoured = [*range(1, stages - 1), 0][: count % stages]
        sizes = [count // stages + favoured.count(stage) for stage in range(stages)]
        start = sum(sizes[: self.pipeline.rank])
        return range(start, start + sizes[self.pipeline.rank])
