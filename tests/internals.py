"""The private names that several files of tests use, so that a move changes one line here."""

# ruff: noqa: F401
from gpt2._backend import hardware, tile_store
from gpt2._backend.choice import numpy_backend, select_backend
from gpt2._backend.interface import Kernels
from gpt2._backend.ledger import Ledger
from gpt2._data.batch import Batch
from gpt2._data.files import datasets, records
from gpt2._data.tokens import token_store, token_stream
from gpt2._data.tokens.loader import Loader
from gpt2._data.tokens.opener import Opener
from gpt2._evals.scorer import Scorer
from gpt2._formats import huggingface
from gpt2._formats.sources import open_model
from gpt2._model.architecture import ARCHITECTURES, ModelConfig
from gpt2._model.decoder import Decoder
from gpt2._model.lora import Lora
from gpt2._model.model import Model
from gpt2._model.parameters import ParameterGroup
from gpt2._model.predictions import logits_of
from gpt2._model.presets import PRESETS
from gpt2._model.spec import random_weights
from gpt2._model.transformer import Transformer, parameter_count, specs
from gpt2._parallel.drivers import model_for
from gpt2._parallel.traffic import traffic
from gpt2._ranks.group import Group
from gpt2._ranks.mesh import Mesh
from gpt2._run import plan
from gpt2._run.memory import MemoryPlanner
from gpt2._train.optimizer import parameter_groups
from gpt2._train.schedules import scheduled_rate


def plan_run(config, **options):
    with Opener(config) as opener:
        return plan.plan_run(config, opener, **options)
