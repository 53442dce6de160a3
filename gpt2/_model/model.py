"""A model's weights on their device, from which the layers for any shape of batch are built."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol, TypeVar

from numpy.typing import NDArray

from gpt2._backend.choice import Backend
from gpt2._backend.interface import Array
from gpt2._data.batch import Batch
from gpt2._model.architecture import ModelConfig
from gpt2._model.buffers import Buffers
from gpt2._model.head import Head
from gpt2._model.layer_setup import Additions, Cache, LayerSetup
from gpt2._model.parameters import FROZEN, ParameterGroup, Parameters
from gpt2._model.spec import Layout
from gpt2._model.transformer import Transformer
from gpt2._ranks.mesh import Mesh
from gpt2._settings import Recompute

_Layers = TypeVar("_Layers")


class Network(Protocol):
    """What scoring and sampling need of a Transformer, or of one rank's part of it."""

    @property
    def head(self) -> Head | None:
        """None on a rank that has no part of the head."""

    def set_tokens(self, tokens_BT: NDArray[Any]) -> None: ...

    def set_batch(self, batch: Batch) -> None: ...

    def forward(self) -> None: ...


class Scoring(Protocol):
    """What validation needs of the layers that a training step has built."""

    def set_batch(self, batch: Batch) -> None: ...

    def forward(self) -> None: ...

    def losses(self) -> Array | None:
        """Each token's loss, or None on a rank that has no part of the head."""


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
        self.parameters = self._allocate_parameters(groups)

    def _allocate_parameters(self, groups: Sequence[ParameterGroup]) -> Parameters:
        return Parameters(self.layout, groups, self.backend, self.mesh)

    def with_own_gradients(self) -> "Model":
        """A model that reads these same weights, and writes its gradients elsewhere."""
        other = copy.copy(self)
        other.parameters = self.parameters.with_own_gradients()
        return other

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
        setup = partial(
            LayerSetup, self.config, self.additions, self.backend, self.parameters, buffers,
            self.mesh.tensor, B, T, cache,
        )  # fmt: skip
        return buffers.build(lambda: make_layers(setup()))

    def for_inference(self, B: int, T: int, cache: Cache | None = None) -> Network:
        return self.build(Transformer, B, T, None, cache)

    def captured(
        self, work: Callable[..., None], varies_with: Callable[[], int] = lambda: 0
    ) -> Callable[..., None]:
        """`work`, made quicker on a GPU, which records its launches as a graph and replays that.

        So `work` must make the same launches whenever it gets the same arguments, and `varies_with`
        gives the same. Its messages to other ranks are sent between the graphs.
        """
        if not self.backend.uses_graphs:
            return work
        kernels = self.kernels
        graphs: dict[tuple[Any, ...], Callable[[], None]] = {}

        def replay(*arguments: Any) -> None:
            key = varies_with(), *arguments
            if key not in graphs:
                graphs[key] = kernels.capture(partial(work, *arguments))
            graphs[key]()

        return replay
