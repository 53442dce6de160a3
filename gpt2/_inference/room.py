"""Counting the memory that inference will need, before any of it is taken."""

from collections.abc import Callable

from gpt2._backend.choice import Backend
from gpt2._backend.ledger import Ledger, gigabytes
from gpt2._model.architecture import ModelConfig
from gpt2._model.layer_setup import Additions
from gpt2._model.model import Model
from gpt2.errors import UserError


def bytes_of_weights(config: ModelConfig, backend: Backend, additions: Additions) -> int:
    ledger = Ledger()
    Model(config, ledger.in_place_of(backend), additions=additions)
    return ledger.take()


def bytes_beside_weights(model: Model, build: Callable[[Model], object]) -> int:
    """How much `build(model)` would allocate."""
    ledger = Ledger()
    planned = Model(model.config, ledger.in_place_of(model.backend), additions=model.additions)
    ledger.take()
    build(planned)
    return ledger.take()


def require_room(size: int, free: int, subject: str, remedy: str) -> None:
    if size > free:
        raise UserError(
            f"{subject} {gigabytes(size)} of memory, and {gigabytes(free)} is free: {remedy}"
        )
