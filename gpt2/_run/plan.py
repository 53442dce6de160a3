"""From the user's settings to a run in which everything is decided and nothing yet allocated."""

import bisect
import contextlib
import dataclasses
import logging
import math
import socket
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from gpt2._backend.choice import Backend, select_backend
from gpt2._backend.ledger import gigabytes
from gpt2._data.batch import Batch
from gpt2._data.chat.example_files import are_examples
from gpt2._data.chat.examples import Examples, read_examples
from gpt2._data.tokens.opener import anchored
from gpt2._evals.scorer import SCORED_TOKENS
from gpt2._formats.checkpoint import Base, Checkpoint
from gpt2._formats.sources import ModelSource, open_model
from gpt2._io.background import Watcher
from gpt2._model.architecture import ARCHITECTURES, INITIALISATION, ModelConfig
from gpt2._model.layer_setup import Additions
from gpt2._model.lora import is_adapter
from gpt2._model.presets import Recipe
from gpt2._model.spec import WeightReader, random_weights
from gpt2._ranks.mesh import Mesh, divisors
from gpt2._ranks.world import World
from gpt2._run.memory import MemoryPlan, MemoryPlanner
from gpt2._settings import flag, given_in, values_of
from gpt2._tokenizer.tokenizers import Tokenizer, open_tokenizer
from gpt2._train.freezing import check_freezing, lora_for
from gpt2._train.schedules import learning_rate
from gpt2._train.step import StepShape
from gpt2.config import TrainConfig
from gpt2.errors import LostRankError, UserError

log = logging.getLogger(__name__)

MAX_STEP_TOKENS = 2**30  # the kernels count a batch's rows in 32 bits
BYTES_IN_A_SAMPLE = 256  # by default; a sample of larger tokens has fewer
_WHOLE_VAL_TOKENS = 131_072  # enough for a tenth of Tiny Shakespeare in bytes
_LORA_LR_FACTOR = 10  # adapters learn best at about this many times the whole model's rate
_MOST_AUTO_ROWS = 64  # for `--batch-size auto`: more rows would be no faster
_MOST_AUTO_TOKENS = 65_536  # the same for short rows, where the total leaves the choice free


class Settings(TrainConfig):
    """A TrainConfig after planning, in which these choices are no longer open."""

    steps: int
    seq_len: int
    batch_size: int
    total_batch_size: int
    lr: float
    warmup_steps: float
    weight_decay: float
    val_every: int
    val_tokens: int
    whole_val_tokens: int
    sample_every: int


@dataclass(frozen=True, kw_only=True)
class RunPlan:
    """Everything that has been decided about a run."""

    settings: Settings
    config: TrainConfig  # what the user asked for, with choices still open
    source: ModelSource  # where the starting weights come from
    architecture: ModelConfig
    additions: Additions
    goes_on: bool  # whether the source's own adapters and base are kept, as in a resumed run
    examples: Examples | None  # if the data is questions or chats
    tokenizer: Tokenizer
    backend: Backend
    mesh: Mesh  # in a dry run, it is not connected to other ranks
    planner: MemoryPlanner
    memory: MemoryPlan
    memory_budget: int
    shortfall: str | None  # if the run does not fit in memory, a message with the remedy

    @property
    def rows_per_step(self) -> int:
        """The rows of a step, over all data-parallel ranks."""
        return self.settings.total_batch_size // self.settings.seq_len

    @property
    def model_mesh(self) -> Mesh:
        """The ranks as a step sees them. Under local steps, it does not see the other replicas."""
        return self.mesh.of_one_replica() if self.settings.local_steps else self.mesh

    @property
    def shape(self) -> StepShape:
        settings = self.settings
        return StepShape(
            batch_size=settings.batch_size,
            seq_len=settings.seq_len,
            micro_batches=math.ceil(
                self.rows_per_step / (settings.batch_size * self.mesh.data.size)
            ),
            recompute=settings.recompute,
            reduces_in_16_bits=settings.reduce_dtype != "float32",
        )

    @property
    def trained_length(self) -> int:
        """How many positions the model will have been trained on."""
        return max(self.source.trained_length, self.settings.seq_len)

    @property
    def sample_window(self) -> int:
        return _sample_window(self.settings, self.trained_length, self.examples)

    @property
    def has_base(self) -> bool:
        """Whether checkpoints leave out the frozen weights, and name the model that has them."""
        if self.goes_on:
            return self.source.base is not None
        is_partial = self.settings.lora_rank or self.settings.freeze
        return bool(is_partial) and self.source.identity is not None

    def base(self) -> Base | None:
        source = self.source.base() if self.goes_on and self.source.base else self.source
        return source.identity() if self.has_base and source.identity else None

    def starting_weights(self) -> WeightReader:
        if self.goes_on and self.source.unmerged is not None:
            return self.source.unmerged()
        read, fresh = self.source.reader(self.settings.seed), random_weights(self.settings.seed)
        return lambda spec: fresh(spec) if is_adapter(spec) else read(spec)

    def ready(self, own: Batch, step: int, rows_of_all: int) -> Batch:
        """This data-parallel rank's rows of a step, with the seeds for any dropout.

        A rank that has no rows gets one of padding, since it must still take part in the sums.
        """
        if self.additions.has_dropout:
            own = own.with_dropout(self.settings.seed, step, self.mesh.data.own(rows_of_all).start)
        return own if len(own) else own.with_blank_rows(1)

    def with_epochs(self, rows: int, steps_done: int) -> "RunPlan":
        """The plan once an epoch is known to have so many rows. Some defaults follow the steps."""
        epochs = self.settings.epochs or 0
        steps = max(math.ceil(round(epochs * rows / self.rows_per_step, 6)), 1)
        if steps < steps_done:
            raise UserError(
                f"--epochs {epochs:g} is {steps} steps, and {steps_done} are already done"
            )
        config, settled = dataclasses.replace(self.config, steps=steps, epochs=None), self.settings
        sizes = settled.seq_len, settled.batch_size, settled.total_batch_size
        return dataclasses.replace(self, settings=_settled(config, self.source.recipe, *sizes))

    def lr_at(self, step: int) -> float:
        """The learning rate of a step, which counts from 1."""
        settings = self.settings
        return learning_rate(
            settings.lr_schedule,
            step - 1,
            steps=settings.decay_steps or settings.steps,
            peak=settings.lr,
            warmup=settings.warmup_steps,
            final_fraction=settings.final_lr_frac,
        )

    @contextlib.contextmanager
    def explaining_lack_of_memory(self) -> Iterator[None]:
        """If memory runs out in spite of the plan, advise flags that halve the activations."""
        try:
            yield
        except MemoryError as error:
            rows = math.ceil(self.rows_per_step / self.mesh.data.size)
            budget = self.memory.total - self.memory.activations // 2
            # The other ranks may be inside a step, where they cannot be told of a UserError.
            kind = UserError if self.mesh.world.size == 1 else LostRankError
            raise kind(
                f"{str(error) or 'memory ran out'}, although the run was planned to take "
                f"{gigabytes(self.memory.total)} of {gigabytes(self.memory_budget)}. Close other "
                "programs that use it, or make the run smaller. "
                f"{self.planner.remedy(rows, self.settings.recompute, budget)}"
            ) from error

    def holds_end_of_text(self, ids: NDArray[Any]) -> bool:
        with contextlib.suppress(UserError):  # a run on token ids needs no tokenizer
            return self.tokenizer.end_of_text in ids
        return True

    def stored_settings(self) -> dict[str, Any]:
        """What settings.json holds: the fields of a TrainConfig that repeats this run.

        One more key, "automatic", lists the settings that followed from the machine.
        """
        stored = values_of(self.settings) | dataclasses.asdict(self.architecture)
        for name in ("data", "val_data"):
            stored[name] = [anchored(pattern) for pattern in stored[name]]
        if stored["hellaswag_data"]:
            stored["hellaswag_data"] = anchored(stored["hellaswag_data"])
        # These two have done their part, in `vocab_size` and in `total_batch_size`.
        stored |= {"vocab_multiple": None, "micro_batches": None}
        by_machine = {"kernels": self.backend.name, "dtype": self.backend.dtype}
        automatic = [name for name, value in by_machine.items() if stored[name] != value]
        return stored | by_machine | {"world_size": self.mesh.everyone.size, "automatic": automatic}


def plan_run(
    config: TrainConfig,
    checkpoint: Checkpoint | None = None,
    *,
    world: World | None = None,
    dry: bool = False,
    opens_data: bool = True,
    watcher: Watcher | None = None,
) -> RunPlan:
    """Decide everything. A `checkpoint` takes the place of the config's model and tokenizer.

    A `dry` plan may be for more ranks than there are, and keeps a 16-bit dtype with no GPU.
    Text is opened later. Questions and chats are read now, in a run that `opens_data`.
    """
    world = world or World()
    source = ModelSource.of(checkpoint) if checkpoint else open_model(config.model)
    config = dataclasses.replace(config, **{**source.recipe.others, **given_in(config)})
    if config.data_weights and len(config.data_weights) != len(config.data):
        raise UserError(
            f"--data-weights needs a number for each of the {len(config.data)} inputs of --data, "
            f"and has {len(config.data_weights)}. Quote a glob, or each of its files is an input"
        )
    tokenizer = source.tokenizer if checkpoint else _tokenizer(config, source, dry)
    architecture = _architecture(source, config, tokenizer)
    check_freezing(config, architecture)
    additions = _additions(config, architecture, source, checkpoint)
    seq_len = _seq_len(config, source, architecture)

    examples, saved = None, checkpoint.manifest if checkpoint else None
    if opens_data and (saved.data.examples_sha256 if saved else are_examples(config.data, config)):
        sizes = architecture.vocab_size, architecture.context
        examples = read_examples(config, tokenizer, *sizes, saved.data if saved else None, watcher)
        config, rows = examples.with_defaults(config), examples.batch_size(source.recipe.batch_size)
        recipe = dataclasses.replace(source.recipe, batch_size=rows)
        source = dataclasses.replace(source, recipe=recipe)
        tokenizer, seq_len = examples.tokenizer, examples.seq_len

    mesh = _mesh(config, architecture, world, dry)
    backend = _backend(config, world, dry)
    backend.check_sizes(architecture.head_dim, architecture.n_embd)
    if not dry:  # before the free memory is measured, since NCCL takes some
        mesh = mesh.connected(world, backend.gpu is not None, backend.kernels.between_graphs)

    planner = MemoryPlanner(
        architecture, backend.dtype, seq_len, config, mesh,
        rows=_rows_of_a_rank(config, seq_len, mesh.data.size),
        sample_window=_sample_window(config, max(source.trained_length, seq_len), examples),
        scored_tokens=SCORED_TOKENS if config.hellaswag else 0,
        library_attention=backend.library_attention,
        is_on_host=backend.gpu is None and backend.dtype == "float32", additions=additions,
    )  # fmt: skip
    budget = _memory_budget(config, backend, world, dry)
    batch_size = _batch_size(config, source.recipe.batch_size, planner, budget)
    rows = planner.rows or batch_size * (config.micro_batches or 1)
    memory, shortfall = planner.plan(batch_size, config.recompute), None
    if memory.total > budget:
        where = " on a rank" if mesh.everyone.size > 1 else ""
        shortfall = (
            f"this run needs {gigabytes(memory.total)} of memory{where}, and {gigabytes(budget)} "
            f"is available. {planner.remedy(rows, config.recompute, budget)}"
        )

    has_these_adapters = source.lora is not None and source.lora == additions.lora
    total_batch_size = config.total_batch_size or rows * seq_len * mesh.data.size
    return RunPlan(
        settings=_settled(config, source.recipe, seq_len, batch_size, total_batch_size),
        config=config, source=source, architecture=architecture, tokenizer=tokenizer,
        additions=additions, examples=examples,
        goes_on=checkpoint is not None or has_these_adapters,
        backend=backend, mesh=mesh, planner=planner,
        memory=memory, memory_budget=budget, shortfall=shortfall,
    )  # fmt: skip


def _settled(
    config: TrainConfig, recipe: Recipe, seq_len: int, batch_size: int, total_batch_size: int
) -> Settings:
    """The settings, with the recipe's value for each that the user has left open.

    With `epochs`, the steps stay open until the data has been counted: see `RunPlan.with_epochs`.
    """
    steps = config.steps or recipe.steps
    lr = recipe.lr
    if config.optimizer == "muon" and recipe.lr_with_muon is not None:
        lr = recipe.lr_with_muon
    if config.lora_rank:
        lr *= _LORA_LR_FACTOR
    validates = bool(config.val_data) or not config.overfit_single_batch
    defaults = {
        "steps": None if config.epochs else steps,
        "whole_val_tokens": 0 if config.val_tokens or config.val_steps else _WHOLE_VAL_TOKENS,
        "lr": lr,
        "weight_decay": recipe.weight_decay,
        "warmup_steps": int(steps * recipe.warmup_share + 1e-6),
        "val_every": max(steps // 4, 10) if validates else 0,
        "val_tokens": (config.val_steps or 8) * total_batch_size,
        "sample_every": math.ceil(steps / 2),
    }
    values = values_of(config)
    values |= {name: default for name, default in defaults.items() if values[name] is None}
    values |= {"seq_len": seq_len, "batch_size": batch_size, "total_batch_size": total_batch_size}
    if config.keep_best or config.patience:
        if not values["val_every"]:
            raise UserError(
                "--keep-best and --patience go by validations: raise --val-every from 0"
            )
        values["whole_val_tokens"] = 0  # the last loss must be on the same tokens as the others
    return Settings(**values, stated=config.stated)


def _additions(
    config: TrainConfig, model: ModelConfig, source: ModelSource, checkpoint: Checkpoint | None
) -> Additions:
    in_attention = config.dropout if config.attention_dropout is None else config.attention_dropout
    lora = checkpoint.manifest.lora if checkpoint else lora_for(config, model, source)
    return Additions(config.dropout, in_attention, lora)


def _sample_window(config: TrainConfig, trained_length: int, examples: Examples | None) -> int:
    """The positions that the samples' cache holds. A whole long context would take gigabytes."""
    if config.sample_every == 0:
        return 0
    prompt = examples.shown.answer_start if examples else 1
    return min(prompt + (config.sample_tokens or BYTES_IN_A_SAMPLE), trained_length)


def _tokenizer(config: TrainConfig, source: ModelSource, dry: bool) -> Tokenizer:
    if not config.tokenizer:
        return source.tokenizer
    try:
        return open_tokenizer(config.tokenizer)
    except UserError:
        # A plan may be made far from the machine that has the tokenizer.
        if not dry or Path(config.tokenizer).expanduser().exists():
            raise
    size = config.vocab_size or source.config.vocab_size
    log.warning(
        "There is no %s here, so this plan takes it to have %s tokens; --vocab-size changes that.",
        config.tokenizer, f"{size:,}",
    )  # fmt: skip
    return source.tokenizer


def _architecture(source: ModelSource, config: TrainConfig, tokenizer: Tokenizer) -> ModelConfig:
    """The model's own architecture, with the changes that the user asks for."""
    options = [field.name for field in dataclasses.fields(ModelConfig)]
    given = {name: getattr(config, name) for name in options if getattr(config, name) is not None}
    if config.architecture is not None:
        given = ARCHITECTURES[config.architecture] | given
    if source.weights is None:
        size = config.vocab_size or (tokenizer if config.tokenizer else source.config).vocab_size
        given["vocab_size"] = size + -size % (config.vocab_multiple or 1)
        return dataclasses.replace(source.config, **given)

    # Trained weights are past their initialisation, and some files name the wrong form of GELU.
    for name, value in given.items():
        if value != getattr(source.config, name) and name not in (*INITIALISATION, "gelu"):
            cause = "architecture" if getattr(config, name) is None else name
            raise UserError(
                f"{flag(cause)} cannot resize or change the trained weights of {config.model}: "
                "drop it, or start from a preset such as d12"
            )
    return dataclasses.replace(source.config, gelu=config.gelu or source.config.gelu)


def _seq_len(config: TrainConfig, source: ModelSource, architecture: ModelConfig) -> int:
    context = architecture.context
    seq_len = config.seq_len or min(source.recipe.seq_len or context, context)
    if seq_len > context:
        remedy = "lower it" if source.weights else "lower it, or raise --context"
        raise UserError(
            f"--seq-len {seq_len} is longer than the model's context of {context}: {remedy}"
        )
    return seq_len


def _mesh(config: TrainConfig, architecture: ModelConfig, world: World, dry: bool) -> Mesh:
    ranks, tensor, pipeline = world.size, config.tensor_parallel, config.pipeline_parallel
    if dry:
        ranks = config.world_size or (ranks if ranks > 1 else tensor * pipeline)
    elif config.world_size not in (None, ranks):
        raise UserError(
            f"--world-size {config.world_size} only plans, with --dry-run: torchrun or srun starts "
            f"the processes, and there are {ranks}"
        )
    _check_division(architecture, ranks, tensor, pipeline)
    return Mesh.planned(ranks, tensor, pipeline)


def _check_division(model: ModelConfig, ranks: int, tensor: int, pipeline: int) -> None:
    """Refuse degrees that do not divide the ranks or the model, and name the nearest that do."""

    def problem(tensor: int, pipeline: int) -> str | None:
        if ranks % (tensor * pipeline):
            return f"their product does not divide the {ranks} {'rank' if ranks == 1 else 'ranks'}"
        if model.n_head % tensor:
            return f"{tensor} does not divide the model's {model.n_head} heads"
        if model.kv_heads % tensor:
            return f"{tensor} does not divide the model's {model.kv_heads} heads of keys and values"
        if model.mlp_dim % tensor:
            return f"{tensor} does not divide the MLP's width of {model.mlp_dim}"
        if (tensor - 1) * math.ceil(model.vocab_size / tensor) >= model.vocab_size:
            return f"a vocabulary of {model.vocab_size} leaves one rank no token"
        if pipeline > model.n_layer:
            return f"the model has {model.n_layer} layers"
        return None

    def distance(degrees: tuple[int, int]) -> float:
        return abs(math.log(degrees[0] / tensor)) + abs(math.log(degrees[1] / pipeline))

    cause = problem(tensor, pipeline)
    if cause is None:
        return
    possible = [(t, p) for t in divisors(ranks) for p in divisors(ranks // t) if not problem(t, p)]
    remedy = "Try --tensor-parallel {} --pipeline-parallel {}".format(*min(possible, key=distance))
    if ranks == 1:
        remedy += f", or start {tensor * pipeline} processes with torchrun"
    raise UserError(
        f"--tensor-parallel {tensor} --pipeline-parallel {pipeline} cannot work: {cause}. {remedy}"
    )


def _backend(config: TrainConfig, world: World, dry: bool) -> Backend:
    backend = select_backend(
        config.kernels, dtype=None if dry else config.dtype, tf32=config.tf32,
        require_gpu=config.require_gpu, local_rank=world.local_rank if world.size > 1 else None,
    )  # fmt: skip
    kinds = world.gather(f"{backend.name} in {backend.dtype}")
    for rank, kind in enumerate(kinds):
        if kind != kinds[0]:
            raise UserError(
                f"rank 0 would run {kinds[0]}, and rank {rank} {kind}: make them agree with "
                "--kernels and --dtype, or pass --require-gpu to see the cause"
            )
    gpus = world.gather((socket.gethostname(), backend.gpu))
    if backend.gpu is not None and len(set(gpus)) < len(gpus):
        raise UserError("two ranks would share one GPU: start at most one for each")
    if dry and config.dtype:
        return dataclasses.replace(backend, dtype=config.dtype)
    return dataclasses.replace(backend, uses_graphs=config.graphs)


def _memory_budget(config: TrainConfig, backend: Backend, world: World, dry: bool) -> int:
    sharing = 1 if backend.gpu else world.local_size  # a machine's ranks share its main memory
    free = min(world.gather(backend.free_bytes() // sharing))
    if config.memory_limit is None:
        return free
    limit = int(config.memory_limit * 1e9)
    return limit if dry else min(limit, free)  # a dry run may plan for a larger card


def _rows_of_a_rank(config: TrainConfig, seq_len: int, data_ranks: int) -> int | None:
    """The most rows that a data-parallel rank has in a step, if --total-batch-size is given.

    The number of ranks may change while a run goes on, so it need not divide anything.
    """
    total, size = config.total_batch_size, config.batch_size
    rows = size if isinstance(size, int) else 1
    if (total or seq_len * data_ranks * rows * (config.micro_batches or 1)) > MAX_STEP_TOKENS:
        raise UserError(
            f"a step takes at most {MAX_STEP_TOKENS:,} tokens: lower --batch-size or "
            "--total-batch-size"
        )
    if total is None:
        return None
    unit, factors = seq_len, "--seq-len"
    if isinstance(size, int) and data_ranks == 1 and not config.resume:
        unit, factors = size * seq_len, "--batch-size times --seq-len"
    if total % unit:
        raise UserError(
            f"--total-batch-size counts tokens, and {total} is not a multiple of {factors}, which "
            f"is {unit}: try {max(round(total / unit), 1) * unit}"
        )
    return math.ceil(total // seq_len / data_ranks)


def _batch_size(config: TrainConfig, default: int, planner: MemoryPlanner, budget: int) -> int:
    if isinstance(config.batch_size, int):  # it shrinks if the micro-batches are then more even
        rows = planner.rows or config.batch_size
        return math.ceil(rows / math.ceil(rows / config.batch_size))
    if planner.rows is None and config.batch_size is None:
        return default
    choices = list(range(1, _MOST_AUTO_ROWS + 1))
    if planner.rows:  # the choices end at the first that fills a GPU
        enough = max(_MOST_AUTO_ROWS, _MOST_AUTO_TOKENS // planner.seq_len)
        choices = divisors(planner.rows)
        choices = choices[: bisect.bisect_left(choices, enough) + 1]
    stages = planner.mesh.pipeline.size
    if planner.rows and stages > 1:  # with few micro-batches, the stages would mostly be idle
        choices = [size for size in choices if size == 1 or planner.rows // size >= 4 * stages]
    return planner.largest_batch(choices, config.recompute, budget) or 1
