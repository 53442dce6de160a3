"""A model's weights on their device, from which the layers for any shape of batch are built."""

import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

from gpt2._backend.choice import Backend
from gpt2._model.architecture import ModelConfig
from gpt2._model.buffers import Buffers
from gpt2._model.centring import CentredParameters
from gpt2._model.layer_setup import Additions, Cache, LayerSetup
from gpt2._model.narrow_matrix import Grid, NarrowMatrix, bits_for
from gpt2._model.parameters import FROZEN, ParameterGroup, Parameters, group_of
from gpt2._model.spec import Layout
from gpt2._model.transformer import Transformer
from gpt2._ranks.mesh import Mesh
from gpt2._settings import Recompute

_Layers = TypeVar("_Layers")


class Model:
    """An architecture's weights, with the kernels and the ranks that compute with them.

    Training, validation and sampling each build layers of their own over these same weights.
    """

    def __init__(
        self,
        config: ModelConfig,
        backend: Backend,
        groups: Sequence[ParameterGroup] = (FROZEN,),
        mesh: Mesh | None = None,
        additions: Additions | None = None,
    ) -> None:
        self.config, self.backend, self.kernels = config, backend, backend.kernels
        self.mesh, self.additions = mesh or Mesh(), additions or Additions()
        self.layout: Layout = Transformer.declare(config, self.additions.lora)

        held, copies = self._held_modules()
        narrow = []
        for spec in itertools.chain(*held.values()):
            bits = bits_for(spec, self.additions.frozen_dtype, backend)
            grid = Grid(bits) if bits else self.additions.grids.get(spec.name)
            if not bits and spec.axis == 1 and spec.shape[1] % (32 * self.mesh.tensor.size):
                grid = None  # the ranks would cut through the file's groups
            if grid is not None and group_of(spec, groups).rule is None:
                narrow.append(NarrowMatrix(spec, grid, backend, self.mesh.tensor))
        taken = {matrix.whole for matrix in narrow}
        held = {module: [x for x in specs if x not in taken] for module, specs in held.items()}

        holds_head = any(spec.is_head for specs in held.values() for spec in specs)
        is_centred = holds_head and backend.dtype != backend.full_dtype
        kind = CentredParameters if is_centred else Parameters
        self.parameters = kind(held, groups, backend, self.mesh, copies, narrow)

        # The backward pass need not go below the first module that is trained, on any rank.
        self._needs_backward: set[str] = set()
        for module, specs in self.layout.items():
            if self._needs_backward or any(group_of(spec, groups).rule for spec in specs):
                self._needs_backward.add("embedding" if module in ("wte", "wpe") else module)

    def _held_modules(self) -> tuple[Layout, list[str]]:
        """The modules that this rank holds, and which of them are copies of another rank's."""
        return self.layout, []

    def build(
        self,
        make_layers: Callable[[LayerSetup], _Layers],
        B: int,
        T: int,
        recompute: Recompute | None,
        cache: Cache | None = None,
    ) -> _Layers:
        """Layers for B rows of T tokens. With a `recompute` of None they cannot run backward."""
        buffers = Buffers(self.backend, recompute)

        shared = self.config, self.additions, self.backend, self.parameters, self._needs_backward
        return buffers.build(
            lambda: make_layers(LayerSetup(*shared, buffers, self.mesh.tensor, B, T, cache))
        )

    def for_inference(self, B: int, T: int, cache: Cache | None = None) -> Transformer:
        return self.build(Transformer, B, T, None, cache)

    def captured(
        self, work: Callable[..., None], varies_with: Callable[[], Hashable] = lambda: 0
    ) -> Callable[..., None]:
        """A function that does `work`. A GPU records its launches as a graph, and replays that.

        There is one graph for each set of arguments and each result of `varies_with`, so those must
        decide which kernels `work` launches. Messages to other ranks are sent between graphs.
        """
        if not self.backend.uses_graphs:
            return work
        kernels = self.kernels

        @functools.cache
        def graph_for(variant: Hashable, *arguments: Any) -> Callable[[], None]:
            return kernels.capture(functools.partial(work, *arguments))

        return lambda *arguments: graph_for(varies_with(), *arguments)()
