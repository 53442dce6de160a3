"""From the user's settings to a run in which everything is decided and nothing yet allocated."""

import contextlib
import dataclasses
import functools
import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gpt2._backend.choice import Backend
from gpt2._backend.ledger import gigabytes
from gpt2._data.chat.batches import Examples
from gpt2._data.chat.record_files import use_columns_of_run, use_label_column
from gpt2._data.source import BatchPlan, BatchSource, Piece
from gpt2._data.tokens.new_tokenizer import make_for_run
from gpt2._data.tokens.opener import Opener, anchored
from gpt2._evals.scorer import SCORED_TOKENS
from gpt2._formats.checkpoint import Base, Checkpoint
from gpt2._formats.conventions import LABELS
from gpt2._formats.sources import ModelSource, open_model
from gpt2._model.architecture import ARCHITECTURES, INITIALISATION, ModelConfig
from gpt2._model.layer_setup import Additions
from gpt2._model.lora import is_adapter
from gpt2._model.presets import Recipe
from gpt2._model.spec import WeightReader, random_weights
from gpt2._ranks.mesh import Mesh
from gpt2._ranks.world import World
from gpt2._run import layout, new_tokens
from gpt2._run.kinds import OnText, kind_of_run, read_kind
from gpt2._run.memory import MemoryPlan, MemoryPlanner
from gpt2._run.pace import Pace
from gpt2._settings import flag, given_in, settings_of, values_of
from gpt2._tokenizer.tokenizers import Tokenizer, open_tokenizer
from gpt2._train.freezing import check_freezing, lora_for
from gpt2._train.step import StepShape
from gpt2.config import DataConfig, TrainConfig
from gpt2.errors import LostRankError, UserError

log = logging.getLogger(__name__)


BYTES_IN_A_SAMPLE = 256  # by default; a sample of larger tokens has fewer
_LORA_LR_FACTOR = 10  # adapters learn best at about this many times the whole model's rate
_WHOLE_VAL_TOKENS = 131_072  # enough for a tenth of Tiny Shakespeare in bytes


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
    resumes: bool  # whether the source's own adapters and base are kept, as after --resume
    kind: OnText  # or one of its subclasses, for examples and pairs
    held_out: list[list[Piece]]  # what a tokenizer that has just been made was kept from seeing
    backend: Backend
    mesh: Mesh  # in a dry run, it is not connected to other ranks
    planner: MemoryPlanner
    memory: MemoryPlan
    memory_budget: int

    # With `--minutes`:
    pace: Pace | None = None
    notes: Sequence[str] = ()  # what it has chosen, and why
    news: Sequence[str] = ()  # what the user should know of that
    given_to_minutes: list[str] | None = None  # the user's own settings, if it has sized the model

    @property
    def tokenizer(self) -> Tokenizer:
        return self.kind.tokenizer

    @property
    def examples(self) -> Examples | None:
        """The run's examples, or None unless the data is questions or chats."""
        return self.kind.examples

    @property
    def rows_per_step(self) -> int:
        """The rows of a step, over all data-parallel ranks."""
        return self.settings.total_batch_size // self.settings.seq_len

    @property
    def row_length(self) -> int:
        """`seq_len`, or twice that in DPO, whose rows hold both answers of their pairs."""
        return self.planner.seq_len

    @property
    def tokens_per_step(self) -> int:
        return self.rows_per_step * self.row_length

    @property
    def model_mesh(self) -> Mesh:
        """The ranks as a step sees them. Under local steps, it does not see the other replicas."""
        return self.mesh.of_one_replica() if self.settings.local_steps else self.mesh

    @property
    def shape(self) -> StepShape:
        settings = self.settings
        return StepShape(
            batch_size=settings.batch_size,
            seq_len=self.row_length,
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
    def has_base(self) -> bool:
        """Whether checkpoints leave out the frozen weights, and name the model that has them."""
        if self.resumes:
            return self.source.base is not None
        is_partial = self.settings.lora_rank or self.settings.freeze
        return bool(is_partial) and self.source.identity is not None

    def base(self) -> Base | None:
        source = self.source.base() if self.resumes and self.source.base else self.source
        return source.identity() if self.has_base and source.identity else None

    def starting_weights(self) -> WeightReader:
        if self.resumes and self.source.unmerged is not None:
            return self.source.unmerged()
        return with_fresh_adapters(self.source, self.settings.seed)

    def with_settings(self, **changes: Any) -> "RunPlan":
        """The plan with other steps or rates. The defaults that follow the steps change too."""
        config, settled = dataclasses.replace(self.config, **changes), self.settings
        sizes = settled.seq_len, settled.batch_size, settled.total_batch_size
        return dataclasses.replace(self, settings=_settled(config, self.source.recipe, *sizes))

    def _remedy(self, budget: int) -> str:
        rows = math.ceil(self.rows_per_step / self.mesh.data.size)
        return self.planner.remedy(rows, self.settings.recompute, budget)

    @functools.cached_property
    def shortfall(self) -> str | None:
        """If the run does not fit in memory, a message with the remedy."""
        if self.memory.total <= self.memory_budget:
            return None
        where = " on a rank" if self.mesh.everyone.size > 1 else ""
        return (
            f"this run needs {gigabytes(self.memory.total)} of memory{where}, and "
            f"{gigabytes(self.memory_budget)} is available. {self._remedy(self.memory_budget)}"
        )

    @contextlib.contextmanager
    def explaining_lack_of_memory(self) -> Iterator[None]:
        """If memory runs out in spite of the plan, advise flags that halve the activations."""
        try:
            yield
        except MemoryError as error:
            budget = self.memory.total - self.memory.activations // 2
            # The other ranks may be inside a step, where they cannot be told of a UserError.
            kind = UserError if self.mesh.world.size == 1 else LostRankError
            raise kind(
                f"{str(error) or 'memory ran out'}, although the run was planned to take "
                f"{gigabytes(self.memory.total)} of {gigabytes(self.memory_budget)}. Close other "
                "programs that use it, or make the run smaller. "
                f"{self._remedy(budget)}"
            ) from error

    def stored_settings(self) -> dict[str, Any]:
        """What settings.json holds: the fields of a TrainConfig that repeats this run.

        One more key, "automatic", lists the settings that followed from the machine.
        """
        stored = values_of(self.settings) | dataclasses.asdict(self.architecture)
        for name in ("data", "val_data"):
            stored[name] = [anchored(pattern) for pattern in stored[name]]
        if stored["base_model"] and Path(stored["base_model"]).expanduser().exists():
            stored["base_model"] = anchored(stored["base_model"])
        if stored["hellaswag_data"]:
            stored["hellaswag_data"] = anchored(stored["hellaswag_data"])
        # These two have done their part, in `vocab_size` and in `total_batch_size`.
        stored |= {"vocab_multiple": None, "micro_batches": None}
        by_machine = self.backend.settings
        automatic = [name for name, value in by_machine.items() if stored[name] != value]
        return stored | by_machine | {"world_size": self.mesh.everyone.size, "automatic": automatic}


def with_fresh_adapters(source: ModelSource, seed: int) -> WeightReader:
    """A reader of the model's weights, and of new adapters, which change nothing yet."""
    read, fresh = source.reader(seed), random_weights(seed)
    return lambda spec: fresh(spec) if is_adapter(spec) else read(spec)


def source_of(config: TrainConfig, checkpoint: Checkpoint | None) -> ModelSource:
    """The model that a run starts from."""
    if checkpoint is None:
        return open_model(config.model, config.base_model)
    return ModelSource.of(checkpoint, config.base_model)


def plan_run(
    config: TrainConfig,
    opener: Opener | None = None,  # None for a `Trainer`, which opens no data
    checkpoint: Checkpoint | None = None,
    *,
    world: World | None = None,
    dry: bool = False,
    backend: Backend | None = None,  # if it has been chosen already
    source: ModelSource | None = None,  # if it has been opened already
    kind: OnText | None = None,  # if the data has been read already
) -> RunPlan:
    """Decide everything. A `checkpoint` takes the place of the config's model and tokenizer.

    A `dry` plan may be for more ranks than there are, and keeps a 16-bit dtype with no GPU.
    Text is opened later. Questions and chats are read now.
    """
    world, saved = world or World(), checkpoint.manifest if checkpoint else None
    source = source or source_of(config, checkpoint)
    if opener is not None and saved is None and source.weights:
        config = with_data_of_run(config, source, opener)
    config = _with_recipe(config, source.recipe)

    # The model and its tokens.
    rows_before = source.config.vocab_size
    tokenizer, held_out = source.tokenizer, list[list[Piece]]()
    if saved is None:
        tokenizer, held_out = _tokenizer(config, source, opener, dry)
        source = new_tokens.with_added_tokens(source, tokenizer)
    architecture = _architecture(source, config, tokenizer)
    check_freezing(config, architecture)

    # The kind of training, and the defaults that it brings.
    if kind is None:
        kind = OnText(tokenizer, _seq_len(config, source, architecture))
        if opener is not None:
            kind = read_kind(config, opener, kind, architecture, source)
    config = kind.with_defaults(config)
    answering = {key: value for key, value in source.generation_config.items() if key != LABELS}
    answering |= {LABELS: list(kind.labels)} if kind.labels else {}
    source = dataclasses.replace(source, recipe=kind.recipe(source), generation_config=answering)

    # What is trained.
    lora = saved.lora if saved else lora_for(config, architecture, source)
    if saved is None and (config.lora_rank or config.freeze):
        untrained = set(range(rows_before, source.config.vocab_size))
        if opener is not None and not dry and world.leads:  # this reads the weights
            used = kind.some_tokens(config, opener)
            untrained |= new_tokens.untrained_tokens(source, kind.tokenizer, used)
        lora = new_tokens.with_rows(lora, world.broadcast(untrained), config, source, tokenizer)
    if saved is None and lora is not None and lora == source.lora and not config.frozen_dtype:
        config = dataclasses.replace(config, frozen_dtype=source.settings.get("frozen_dtype"))
    in_attention = config.dropout if config.attention_dropout is None else config.attention_dropout
    resumes = saved is not None or (source.lora is not None and source.lora == lora)
    grids = source.frozen_grids(resumes) if config.lora_rank or config.freeze else {}
    additions = Additions(
        config.dropout, in_attention, lora, kind.row_growth, config.frozen_dtype, grids
    )

    # The ranks and their kernels.
    mesh = layout.mesh_for(config, architecture, world, dry)
    earlier, width = saved.settings if saved else None, architecture.n_embd
    backend = backend or layout.backend_for(config, world, dry, earlier)
    backend = layout.products_for(config, backend, world, earlier, width)
    backend = backend.with_range_for(architecture.outgrows_fp16 and config.dtype is None)
    backend.check_sizes(architecture.head_dim, architecture.n_embd)
    if not dry:  # before the free memory is measured, since NCCL takes some
        mesh = mesh.connected(world, backend.gpu is not None, backend.kernels.between_graphs)

    # The batch that fits in memory.
    planner = MemoryPlanner(
        architecture,
        backend,
        kind.sides * kind.seq_len,
        config,
        mesh,
        rows=layout.rows_of_a_rank(config, kind.seq_len, mesh.data.size),
        sample_window=_sample_window(config, max(source.trained_length, kind.seq_len), kind),
        scored_tokens=_scored_tokens(config, kind),
        additions=additions,
        sides=kind.sides,
        is_pretrained=source.weights is not None,
    )
    budget = layout.memory_budget(config, backend, world, dry)
    batch_size = layout.micro_batch_size(config, source.recipe.batch_size, planner, budget)
    planner = planner.keeping_rounded_if_it_fits(batch_size, budget)
    rows = planner.rows or batch_size * (config.micro_batches or 1)
    total_batch_size = config.total_batch_size or rows * kind.seq_len * mesh.data.size
    return RunPlan(
        settings=_settled(config, source.recipe, kind.seq_len, batch_size, total_batch_size),
        config=config,
        source=source,
        architecture=architecture,
        held_out=held_out,
        additions=planner.additions,
        kind=kind,
        resumes=resumes,
        backend=backend,
        mesh=mesh,
        planner=planner,
        memory=planner.plan(batch_size, config.recompute),
        memory_budget=budget,
        given_to_minutes=saved.given_to_minutes if saved else None,
    )


def with_data_of_run(config: TrainConfig, source: ModelSource, opener: Opener) -> TrainConfig:
    """A trained model reads its data as its run did, and by default the same data."""
    if config.data or not source.settings:
        opener.config = config
        use_columns_of_run(opener, source.columns, config.data)
        use_label_column(opener, config.data)
        return opener.config
    if not (source.data.is_known or source.settings["data"]):
        raise UserError(f"{config.model} was trained by a loop of your own: pass --data")
    names = {"data", "val_data", "data_weights", "dpo_beta", *settings_of(DataConfig)}
    names -= {"workers", *given_in(config)}
    own = {name: source.settings[name] for name in names & source.settings.keys()}
    stated = config.stated | ({"text_field"} if source.data.is_field_named else set())
    opener.config = config = dataclasses.replace(config, **own, stated=stated)
    return config


def _with_recipe(config: TrainConfig, recipe: Recipe) -> TrainConfig:
    """The user's settings, over any further ones that the model's recipe has."""
    config = dataclasses.replace(config, **{**recipe.others, **given_in(config)})
    if config.data_weights and len(config.data_weights) != len(config.data):
        raise UserError(
            f"--data-weights needs a number for each of the {len(config.data)} inputs of --data, "
            f"and has {len(config.data_weights)}. Quote a glob, or each of its files is an input"
        )
    return config


def _settled(
    config: TrainConfig, recipe: Recipe, seq_len: int, batch_size: int, total_batch_size: int
) -> Settings:
    """The settings, with the recipe's value for each that the user has left open.

    With `epochs`, the steps stay open until the data has been counted: see `open_batches`.
    """
    steps = config.steps or recipe.steps
    lr = recipe.lr
    if config.optimizer == "muon" and recipe.lr_with_muon is not None:
        lr = recipe.lr_with_muon
    if config.lora_rank:
        lr *= round(_LORA_LR_FACTOR * min(max(recipe.lora_steps / steps, 1), 3))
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
    if config.patience and not values["val_every"]:
        raise UserError("--patience goes by validations: raise --val-every from 0")
    return Settings(**values, stated=config.stated)


def _scored_tokens(config: TrainConfig, kind: OnText) -> int:
    """The tokens in a batch of a task that is scored during training, or 0 with no such task."""
    if config.hellaswag:
        return SCORED_TOKENS
    return max(kind.seq_len, SCORED_TOKENS // 4) if kind.short_answers else 0


def _sample_window(config: TrainConfig, trained_length: int, kind: OnText) -> int:
    """The positions that the samples' cache holds. A whole long context would take gigabytes."""
    if config.sample_every == 0:
        return 0
    prompt = len(kind.question) or 1
    return min(prompt + (config.sample_tokens or BYTES_IN_A_SAMPLE), trained_length)


def _named_tokenizer(config: TrainConfig, source: ModelSource, dry: bool) -> Tokenizer:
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
        config.tokenizer,
        f"{size:,}",
    )
    return source.tokenizer


def _tokenizer(
    config: TrainConfig, source: ModelSource, opener: Opener | None, dry: bool
) -> tuple[Tokenizer, list[list[Piece]]]:
    """A new run's tokenizer. If that is made now, also the text that it was kept from seeing."""
    if not config.new_tokenizer or opener is None:
        return _named_tokenizer(config, source, dry), []
    if source.weights is not None:
        raise UserError(
            f"{config.model} is trained, and knows only its own tokens: drop --new-tokenizer, or "
            "start from a preset such as tiny"
        )
    if kind_of_run(config, opener) != "text":
        raise UserError(
            "--new-tokenizer takes plain text, and the data is questions and answers: drop it"
        )
    seq_len = _seq_len(config, source, _architecture(source, config, source.tokenizer))
    made = make_for_run(config, seq_len, opener)
    return made.tokenizer, made.held_out


def _architecture(source: ModelSource, config: TrainConfig, tokenizer: Tokenizer) -> ModelConfig:
    """The model's own architecture, with the changes that the user asks for."""
    options = [field.name for field in dataclasses.fields(ModelConfig)]
    given = {name: getattr(config, name) for name in options if getattr(config, name) is not None}
    if config.architecture is not None:
        given = ARCHITECTURES[config.architecture] | given
    if source.weights is None:
        has_other_tokens = config.tokenizer or config.new_tokenizer
        size = config.vocab_size or (tokenizer if has_other_tokens else source.config).vocab_size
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


def open_batches(plan: RunPlan, opener: Opener, steps_done: int = 0) -> tuple[RunPlan, BatchSource]:
    """The run's batches, and its plan: under `--epochs`, the steps are known only now."""
    batches = plan.kind.batches(_batch_plan(plan, steps_done), opener)
    batches.has_documents |= plan.source.weights is not None and plan.source.documents
    if (epochs := plan.settings.epochs) is not None:
        steps = max(math.ceil(round(epochs * batches.rows_per_epoch() / plan.rows_per_step, 6)), 1)
        if steps < steps_done:
            raise UserError(
                f"--epochs {epochs:g} is {steps} steps, and {steps_done} are already done"
            )
        plan = plan.with_settings(steps=steps, epochs=None)
        batches.plan = _batch_plan(plan, steps_done)
    return plan, batches


def _batch_plan(plan: RunPlan, steps_done: int) -> BatchPlan:
    settings = plan.settings
    return BatchPlan(
        settings=settings,
        mesh=plan.mesh,
        tokenizer=plan.tokenizer,
        vocab_size=plan.architecture.vocab_size,
        steps=settings.steps,
        steps_done=steps_done,
        seq_len=plan.row_length,
        batch_size=settings.batch_size,
        micro_batches=plan.shape.micro_batches,
        rows_per_step=plan.rows_per_step,
        val_tokens=settings.val_tokens,
        whole_val_tokens=settings.whole_val_tokens,
        held_out=plan.held_out,
        earlier=plan.source.data,
        takes_more_text=plan.pace is not None,
    )
