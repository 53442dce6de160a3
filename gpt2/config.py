"""Every setting, declared once: its type, its default, its help, its check, and its resume rule.

Each field is also a flag: `seq_len` is `--seq-len`. A resumed run refuses to change a setting,
unless its `on_resume` says otherwise.
"""

import dataclasses
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, Self

from gpt2._config_files import overridden, read_configs
from gpt2._settings import (
    LENGTHS,
    NOT_EMPTY,
    NOT_NEGATIVE,
    POSITIVE,
    Biases,
    Check,
    DType,
    FrozenDType,
    Gelu,
    Init,
    KernelChoice,
    MLPKind,
    Name,
    NormKind,
    OnResume,
    Recompute,
    RotaryScaling,
    above_and_below,
    as_texts,
    at_least,
    between,
    check_settings,
    flag,
    setting,
    settings_of,
    shares,
    with_defaults_of_none,
)
from gpt2.errors import UserError

__all__ = ["DataConfig", "SampleConfig", "TrainConfig"]

# The sections of `gpt2 train --help`.
_model = partial(setting, section="the model")
_architecture = partial(setting, section="changing a preset's architecture")
_data = partial(setting, section="data")
_tuning = partial(setting, section="fine-tuning, and guarding against overfitting")
_saving = partial(setting, section="saving")
_steps = partial(setting, section="steps and batches")
_optimizer = partial(setting, section="the optimizer")
_watching = partial(setting, section="watching the run")
_hardware = partial(setting, section="hardware")
_ranks = partial(setting, section="several processes (ranks), under torchrun or srun")

_ANNOUNCE, _ACCEPT, _FORGET = OnResume.ANNOUNCE, OnResume.ACCEPT, OnResume.FORGET
_BETA = Check(lambda beta: 0 <= beta < 1, "at least 0 and below 1")
_GIGABYTES = above_and_below(0, 10**15)
_RANKS = between(1, 2**20)


@dataclass(frozen=True, kw_only=True)
class DataConfig:
    """How data is read."""

    encoding: str | None = _data(
        None,
        "the encoding of text files (default: their byte-order mark's, or utf-8)",
        NOT_EMPTY,
        on_resume=_ANNOUNCE,
    )
    text_field: str = _data(
        "text",
        "the field or column that holds the text, in JSON, CSV, TSV and Parquet files",
        NOT_EMPTY,
        on_resume=_ANNOUNCE,
    )
    prompt_field: str | None = _data(
        None,
        "the field or column that holds each example's question (default: known by names such as "
        "prompt, instruction or messages)",
        NOT_EMPTY,
        on_resume=_ANNOUNCE,
        metavar="NAME",
    )
    completion_field: str | None = _data(
        None,
        "the field or column that holds each example's answer",
        NOT_EMPTY,
        on_resume=_ANNOUNCE,
        metavar="NAME",
    )
    chosen_field: str | None = _data(
        None,
        "for DPO, the field or column that holds each pair's better answer (default: known by "
        "names such as chosen)",
        NOT_EMPTY,
        on_resume=_ANNOUNCE,
    )
    rejected_field: str | None = _data(
        None,
        "for DPO, the field or column that holds each pair's worse answer",
        NOT_EMPTY,
        on_resume=_ANNOUNCE,
    )
    loss_on: Literal["answers", "all"] | None = _data(
        None, "which tokens of questions and chats count towards the loss (default: answers)"
    )
    document_separator: str | None = _data(
        None,
        r"text that ends a document and is left out, such as '<|endoftext|>' or '\n\n'",
        NOT_EMPTY,
        on_resume=_ANNOUNCE,
        metavar="TEXT",
    )
    token_dtype: Literal["uint16", "int32", "uint32", "int64"] | None = _data(
        None,
        "the type of the ids in token files that have no header (default: told by their content)",
        on_resume=_ANNOUNCE,
    )
    split: str | float | None = _data(
        None,
        "the shares of a Megatron dataset to train on, to validate on and to leave out, as in "
        "949,50,1",
        Check(lambda split: shares(split) is not None, "shares such as 949,50,1"),
        on_resume=_ANNOUNCE,
        metavar="SHARES",
    )
    cache_limit: float | None = _data(
        None,
        "how many GB of downloaded shards to keep on the disk (default: all of them)",
        _GIGABYTES,
        on_resume=_ANNOUNCE,
        metavar="GB",
    )
    workers: int | None = _data(
        None,
        "how many threads tokenise text (default: one for each core)",
        between(1, 1024),
        on_resume=_FORGET,
    )

    # The fields that count as given although they are at their defaults. A resumed run keeps its
    # own value of any other such field.
    stated: frozenset[str] = dataclasses.field(default=frozenset(), compare=False, repr=False)

    def __post_init__(self) -> None:
        check_settings(self)


@dataclass(frozen=True, kw_only=True)
class SampleConfig:
    """How text is drawn from a model."""

    max_tokens: int = setting(128, "the most new tokens in a sample", at_least(0))
    temperature: float = setting(
        0.8,
        "a lower temperature gives more predictable text, and 0 always takes the likeliest token",
        NOT_NEGATIVE,
    )
    top_k: int = setting(
        0, "draw only from this many of the likeliest tokens; 0 draws from all", at_least(0)
    )
    top_p: float = setting(
        1.0,
        "draw only from the fewest tokens that together have this probability",
        Check(lambda share: 0 < share <= 1, "above 0 and at most 1"),
    )
    min_p: float = setting(
        0.0,
        "draw only from tokens with at least this share of the likeliest one's probability",
        between(0, 1),
    )
    repetition_penalty: float = setting(
        1.0,
        "make each token that is already in the text less likely, by a factor on its logit such as "
        "1.2; 1 changes nothing",
        between(0.001, 1000),
    )
    seed: int = setting(42, "the seed of the random draws", at_least(0))
    num_samples: int = setting(1, "how many continuations to write", between(1, 4096))
    stop_at_end: bool = setting(True, "end a sample where the model writes the end-of-text token")
    stop: tuple[str, ...] = setting(
        (),
        r"end a sample just before any of these texts, such as '\n\n'",
        Check(lambda texts: all(texts), "some text"),
        metavar="TEXT",
    )

    def __post_init__(self) -> None:
        check_settings(self)


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    """The options of an architecture, with GPT-2's values. `ModelConfig` builds on them."""

    n_layer: int = _model(dataclasses.MISSING, "give a preset this many layers", at_least(1))
    n_head: int = _model(
        dataclasses.MISSING, "give a preset this many attention heads", at_least(1)
    )
    n_embd: int = _model(dataclasses.MISSING, "give a preset this width", at_least(1))
    vocab_size: int = _model(
        50257, "give a preset a vocabulary of this size (default: the tokenizer's)", at_least(1)
    )
    context: int = _model(
        1024, "the most tokens that a preset can see at once (nanoGPT's block size)", at_least(1)
    )
    n_kv_head: int | None = _architecture(
        None,
        "how many heads of keys and values the heads of queries share (grouped-query attention; "
        "default: one for each)",
        at_least(1),
    )
    head_size: int | None = _architecture(
        None, "the size of each attention head (default: --n-embd over --n-head)", at_least(1)
    )
    mlp_width: int | None = _architecture(
        None,
        "the width of the MLP's hidden layer (default: 4 times --n-embd, or about 8/3 times with "
        "swiglu)",
        at_least(1),
    )
    norm: NormKind = _architecture(
        "layernorm", "the kind of norm; rmsnorm neither subtracts the mean nor adds a bias"
    )
    mlp: MLPKind = _architecture(
        "gelu",
        "the MLP's activation; swiglu multiplies one linear layer by the SiLU of another, and "
        "geglu by its GELU",
    )
    qk_norm: bool = _architecture(
        False, "apply RMSNorm to each head's queries and keys, as Qwen3 does"
    )
    branch_norms: bool = _architecture(
        False, "normalise the output of attention and of the MLP too, as Gemma does"
    )
    scaled_embedding: bool = _architecture(
        False, "multiply the embedding's output by the square root of --n-embd, as Gemma does"
    )
    query_scalar: int | None = _architecture(
        None,
        "divide attention's scores by the square root of this (default: the head size)",
        between(1, 2**24),
    )
    embedding_multiplier: float = _architecture(
        1.0, "multiply the embedding's output by this, as Granite does", POSITIVE
    )
    attention_multiplier: float | None = _architecture(
        None,
        "multiply attention's scores by this, as Granite does (default: 1 over the square root of "
        "the head size, or of --query-scalar)",
        POSITIVE,
    )
    residual_multiplier: float = _architecture(
        1.0, "multiply each branch by this before it is added to the residual stream", POSITIVE
    )
    logits_scaling: float = _architecture(1.0, "divide the logits by this", POSITIVE)
    sliding_window: int | None = _architecture(
        None,
        "let attention see only this many of the latest tokens, its own among them",
        between(1, 2**24),
    )
    window_pattern: str = _architecture(
        "S",
        "which layers have --sliding-window (S) and which the whole length (L), repeated, such as "
        "SSSSSL (default: S)",
        Check(lambda pattern: "S" in pattern and not pattern.strip("SL"), "S and L, with an S"),
        metavar="LETTERS",
    )
    biases: Biases = _architecture(
        "all",
        "which linear layers have a bias; qkv is attention's first one, and none also takes the "
        "bias from layernorm",
    )
    norm_eps: float = _architecture(
        1e-05, "the epsilon that the norms add to the variance", above_and_below(0, 1)
    )
    rotary_fraction: float = _architecture(
        0.0,
        "the share of each head that rotary positions rotate; 0 learns a position embedding, as "
        "GPT-2 does",
        between(0, 1),
    )
    rotary_base: float = _architecture(
        10000.0,
        "the base (theta) of the rotary positions' frequencies",
        Check(lambda base: 1 <= base < float("inf"), "finite, from 1 up"),
    )
    sliding_rotary_base: float | None = _architecture(
        None,
        "another base for the layers with a sliding window, which are then not scaled",
        Check(lambda base: 1 <= base < float("inf"), "finite, from 1 up"),
    )
    rotary_pattern: str = _architecture(
        "R",
        "which layers have rotary positions (R) and which none (N), repeated, such as RRRN "
        "(default: R)",
        Check(lambda pattern: pattern != "" and not pattern.strip("RN"), "the letters R and N"),
        metavar="LETTERS",
    )
    rotary_scaling: float = _architecture(
        1.0,
        "slow the lowest rotary frequencies by this factor, as Llama 3 does for a longer context",
        Check(lambda factor: 1 <= factor < float("inf"), "finite, from 1 up"),
    )
    rotary_scaling_kind: RotaryScaling = _architecture(
        "llama3",
        "how --rotary-scaling slows the rotary frequencies: linear slows all alike, and llama3 and "
        "yarn leave the fastest alone",
    )
    rotary_magnitude: float | None = _architecture(
        None,
        "what YaRN multiplies queries and keys by (default: 1 + 0.1 ln of --rotary-scaling)",
        POSITIVE,
    )
    rotary_original_context: int = _architecture(
        8192, "the context that the model had before --rotary-scaling", between(1, 2**24)
    )
    rotary_low_turns: float = _architecture(
        1.0,
        "--rotary-scaling applies in full to pairs that turn fewer times than this over the "
        "original context (low_freq_factor, or YaRN's beta_slow)",
        POSITIVE,
    )
    rotary_high_turns: float = _architecture(
        4.0,
        "--rotary-scaling leaves pairs alone that turn more times than this over the original "
        "context (high_freq_factor, or YaRN's beta_fast, which is usually 32)",
        POSITIVE,
    )
    tied_head: bool = _architecture(
        True, "use the token embedding as the output layer too, as GPT-2 does"
    )
    parallel_residual: bool = _architecture(
        False, "run each block's attention and MLP side by side, as Pythia does"
    )
    gelu: Gelu = _architecture(
        "tanh", "GELU's formula: tanh (GPT-2's approximation) or erf (exact)"
    )
    init: Init = _architecture(
        "normal", "how the embeddings and most matrices get their random starting values"
    )
    output_init: Init = _architecture(
        "scaled_normal",
        "how the matrices that write into the residual stream get their starting values",
    )
    init_std: float = _architecture(
        0.02,
        "the standard deviation of the normal and scaled_normal initialisations",
        above_and_below(0, 1),
    )
    embedding_std: float | None = _architecture(
        None,
        "the standard deviation of the token embedding's starting values (default: as --init "
        "gives); large ones suit a model with --no-tied-head",
        above_and_below(0, 100),
    )


# A run has the same options, but each is None unless it is to differ from the preset's.
if TYPE_CHECKING:
    _ChangedOptions = ModelOptions
else:
    _ChangedOptions = with_defaults_of_none(ModelOptions)


@dataclass(frozen=True, kw_only=True)
class TrainConfig(_ChangedOptions, DataConfig):
    """What `python -m gpt2.train` takes. A value of None is left to the model's recipe."""

    model: str = _model(
        "tiny",
        "a preset with random weights (tiny, d6, d12, d24, d36, d48, forge-s, forge-m, forge-l), "
        "or a trained model: OpenAI's gpt2 to gpt2-xl, a Hugging Face id or folder, a GGUF or "
        "llm.c file, a run folder or one of its checkpoints",
        is_common=True,
        is_path=True,
    )
    base_model: str | None = _model(
        None,
        "the model that the adapters of --model go onto (default: the one that they name)",
        on_resume=_ACCEPT,
        is_path=True,
        metavar="MODEL",
    )
    vocab_multiple: int | None = _model(
        None,
        "round a preset's vocabulary up to a multiple of this; the added rows are trained too",
        at_least(1),
    )
    architecture: Literal["gpt2", "llama", "qwen3", "gemma3"] | None = _architecture(
        None,
        "give a preset this block: llama has RMSNorm, SwiGLU, rotary positions and no "
        "biases, qwen3 adds --qk-norm, and gemma3 GeGLU, --branch-norms and --scaled-embedding; "
        "the other flags of this section override it",
    )
    tokenizer: str | None = _model(
        None,
        "the tokenizer: gpt2, byte, a tokenizer.json, or a folder that has one or has vocab.json "
        "and merges.txt (default: the model's)",
        is_path=True,
    )
    new_tokenizer: int | None = _model(
        None,
        "give a preset a BPE tokenizer of this many tokens, made from the training part of --data",
        between(257, 1_000_000),
        metavar="TOKENS",
    )

    data: tuple[str, ...] = _data(
        (),
        "what to train on: files, folders, globs or URLs of text, chats, JSON, CSV, Parquet or "
        "token ids; or tinyshakespeare, tinystories, fineweb10b or fineweb-edu100b (default: "
        "Python's built-in documentation, as a small demo)",
        on_resume=_ACCEPT,  # the data may have moved, so it is known by its content
        is_common=True,
        is_path=True,
    )
    data_weights: tuple[float, ...] = _data(
        (),
        "mix the inputs of --data in these proportions, one number for each; an input that runs "
        "out is repeated (default: every token once an epoch)",
        Check(lambda weights: all(map(POSITIVE.holds, weights)), "numbers above 0"),
        metavar="W",
    )
    accept_changed_data: bool = _data(
        False, "let --resume go on although the files of --data have changed", on_resume=_FORGET
    )
    val_data: tuple[str, ...] = _data(
        (),
        "what to validate on, of the same kinds as --data (default: up to a tenth of --data)",
        on_resume=_ACCEPT,
        is_path=True,
    )
    overfit_single_batch: bool = _data(
        False, "train on the first micro-batch of --data again and again, as a test"
    )

    dropout: float = _tuning(
        0.0,
        "in training, zero this share of the embedding, of attention's weights and of each "
        "branch's output, at random",
        _BETA,
        on_resume=_ANNOUNCE,
        metavar="P",
    )
    attention_dropout: float | None = _tuning(
        None,
        "another share for attention's weights (default: --dropout)",
        _BETA,
        on_resume=_ANNOUNCE,
        metavar="P",
    )
    ema: float = _tuning(
        0.0,
        "validate, sample and save a moving average of the weights, which keeps this share of "
        "itself at each step, such as 0.99; 0 keeps no average",
        _BETA,
        metavar="DECAY",
    )
    recut: bool = _tuning(
        False, "cut the text into rows at new places in each epoch, so that no row is seen twice"
    )
    dpo_beta: float | None = _tuning(
        None,
        "for records of prompt, chosen and rejected: DPO's beta, with which a larger value keeps "
        "the model nearer to where it started (default: 0.1)",
        POSITIVE,
        metavar="BETA",
    )
    lora_rank: int = _tuning(
        0,
        "freeze the model, and train LoRA adapters of this rank, such as 8; 0 trains the model",
        at_least(0),
    )
    lora_alpha: float | None = _tuning(
        None, "an adapter's output is scaled by this over the rank (default: the rank)", POSITIVE
    )
    lora_targets: tuple[str, ...] = _tuning(
        (),
        "the linear layers that get an adapter, by their names in transformers (default: all)",
        metavar="NAME",
    )
    freeze: tuple[str, ...] = _tuning(
        (),
        "leave these weights or modules as they are, such as wte 'h.[0-5]' '*.mlp'",
        metavar="PATTERN",
    )
    frozen_dtype: FrozenDType | None = _tuning(
        None,
        "store the matrices that are not trained in this type, to save memory; int4 costs some "
        "accuracy",
    )

    out: str | None = _saving(
        None,
        "the folder for the run's checkpoints and metrics (default: a new one under runs/)",
        on_resume=_FORGET,
        is_common=True,
        is_path=True,
        metavar="FOLDER",
    )
    resume: bool = _saving(
        False,
        "continue the run in --out, or start it if there is none",
        on_resume=_FORGET,
        is_common=True,
    )
    overwrite: bool = _saving(
        False, "delete any run that --out holds, and start anew", on_resume=_FORGET
    )
    checkpoint_every: int | None = _saving(
        None,
        "save a checkpoint every this many steps, and at the end; 0 saves only at the end "
        "(default: every ten minutes)",
        at_least(0),
        on_resume=_ANNOUNCE,
    )
    keep_checkpoints: int = _saving(
        3,
        "how many of the latest checkpoints to keep; 0 keeps all",
        at_least(0),
        on_resume=_ANNOUNCE,
    )
    keep_every: int = _saving(
        0,
        "also keep each checkpoint whose step is a multiple of this; 0 keeps no others",
        at_least(0),
        on_resume=_ANNOUNCE,
    )
    keep_best: bool = _saving(
        False,
        "has no effect, since every run keeps the model that validated best",
        on_resume=_FORGET,
    )
    patience: int = _saving(
        0,
        "end the run after this many validations in a row that are no better than its best; 0 "
        "never does",
        at_least(0),
        on_resume=_ANNOUNCE,
    )

    steps: int | None = _steps(
        None,
        "how many steps to train for; each updates the weights once",
        at_least(1),
        on_resume=_ANNOUNCE,
        is_common=True,
    )
    epochs: float | None = _steps(
        None,
        "train for this many passes over the data, in place of --steps",
        above_and_below(0, 10**9),
        on_resume=_FORGET,  # it does its part at each start, by setting `steps`
        is_common=True,
        metavar="N",
    )
    minutes: float | None = _steps(
        None,
        "train the best model that this much time allows, in place of --steps: this chooses the "
        "tokenizer, sizes and rates that you leave out; with --resume, train for this much longer",
        above_and_below(0, 10**7),
        on_resume=_FORGET,  # it does its part at each start, by setting all those
        is_common=True,
        metavar="M",
    )
    seq_len: int | None = _steps(
        None, "how many tokens each row of a batch has", at_least(1), is_common=True
    )
    batch_size: int | Literal["auto"] | None = _steps(
        None,
        "how many rows go through the model at once (a micro-batch), or auto for the most that "
        "fit in memory",
        at_least(1),
        on_resume=_ANNOUNCE,
        is_common=True,
    )
    total_batch_size: int | None = _steps(
        None,
        "how many tokens each step learns from, over all ranks; gradients accumulate over as "
        "many micro-batches as that takes",
        at_least(1),
        metavar="TOKENS",
    )
    micro_batches: int | None = _steps(
        None,
        "how many micro-batches each rank accumulates in a step, if --total-batch-size is not "
        "given (default: 1)",
        at_least(1),
    )
    seed: int = _steps(
        42, "the seed of the starting weights, the order of the data and the samples", at_least(0)
    )

    optimizer: Literal["adamw", "lamb", "muon"] = _optimizer(
        "adamw",
        "the rule that updates the weights; muon takes the blocks' matrices, and leaves the rest "
        "to AdamW",
    )
    lr: float | None = _optimizer(
        None, "the learning rate at its peak", NOT_NEGATIVE, on_resume=_ANNOUNCE, is_common=True
    )
    lr_schedule: Literal[
        "constant", "cosine", "linear", "wsd", "trapezoid", "neox-cosine", "neox-2023-cosine"
    ] = _optimizer(
        "cosine",
        "how the learning rate falls after its warm-up; constant neither warms up nor falls",
        on_resume=_ANNOUNCE,
    )
    warmup_steps: float | None = _optimizer(
        None,
        "over how many steps the learning rate rises to its peak",
        NOT_NEGATIVE,
        on_resume=_ANNOUNCE,
        metavar="N",
    )
    decay_steps: int | None = _optimizer(
        None,
        "the step at which the learning rate stops falling (default: --steps)",
        at_least(1),
        on_resume=_ANNOUNCE,
    )
    aims: tuple[float, ...] = _optimizer(
        (),
        "how --minutes has stretched or shrunk the schedule, which it records so that the run can "
        "be repeated: from step A, with a share B of it passed, the schedule was to end at step C",
        Check(
            lambda x: (
                len(x) % 3 == 0 and all(0 <= a < c for a, c in zip(x[::3], x[2::3], strict=True))
            ),
            "threes of a step, a share and a later step",
        ),
        metavar="A B C",
    )
    final_lr_frac: float = _optimizer(
        0.1, "the last learning rate, as a fraction of --lr", between(0, 1), on_resume=_ANNOUNCE
    )
    weight_decay: float | None = _optimizer(
        None,
        "the weight decay of matrices and embeddings; biases and norms have none",
        NOT_NEGATIVE,
        on_resume=_ANNOUNCE,
    )
    embedding_lr_factor: float = _optimizer(
        1.0,
        "the token embedding's learning rate, as a multiple of --lr; its weight decay grows alike",
        NOT_NEGATIVE,
        on_resume=_ANNOUNCE,
    )
    muon_lr: float | None = _optimizer(
        None,
        "Muon's learning rate at its peak (default: --muon-lr-factor times --lr)",
        NOT_NEGATIVE,
        on_resume=_ANNOUNCE,
    )
    muon_lr_factor: float = _optimizer(
        3.0,
        "Muon's learning rate as a multiple of --lr, if --muon-lr is not given",
        NOT_NEGATIVE,
        on_resume=_ANNOUNCE,
    )
    muon_momentum: float = _optimizer(
        0.95, "Muon's decay of the gradient's running mean", _BETA, on_resume=_ANNOUNCE
    )
    beta1: float = _optimizer(
        0.9, "Adam's decay of the gradient's running mean", _BETA, on_resume=_ANNOUNCE
    )
    beta2: float = _optimizer(
        0.95, "Adam's decay of the squared gradient's running mean", _BETA, on_resume=_ANNOUNCE
    )
    eps: float = _optimizer(
        1e-8,
        "Adam's epsilon, added to the denominator of each update",
        above_and_below(1e-30, 1),
        on_resume=_ANNOUNCE,
    )
    grad_clip: float = _optimizer(
        1.0,
        "scale the gradient down when its norm is larger than this; 0 never does",
        NOT_NEGATIVE,
        on_resume=_ANNOUNCE,
    )
    skip_loss_z: float = _optimizer(
        0.0,
        "skip an update whose loss lies this many standard deviations above the mean of the last "
        "128 steps; 0 skips none",
        NOT_NEGATIVE,
        on_resume=_ANNOUNCE,
    )
    skip_grad_z: float = _optimizer(
        0.0,
        "skip an update whose gradient norm lies this many standard deviations above the mean of "
        "the last 128 steps; 0 skips none",
        NOT_NEGATIVE,
        on_resume=_ANNOUNCE,
    )

    val_every: int | None = _watching(
        None,
        "measure the loss on held-out data every this many steps, and at the start and the end; "
        "0 never does",
        at_least(0),
        on_resume=_ANNOUNCE,
        is_common=True,
    )
    val_tokens: int | None = _watching(
        None, "the most tokens that a validation scores", at_least(1), on_resume=_ANNOUNCE
    )
    val_steps: int | None = _watching(
        None,
        "validate on as many tokens as this many training steps hold, if --val-tokens is not "
        "given (default: 8)",
        at_least(1),
        on_resume=_ANNOUNCE,
    )
    whole_val_tokens: int | None = _watching(
        None,
        "the last validation scores all of the validation data, if that has at most this many "
        "tokens (default: 131072, or 0 if --val-tokens or --val-steps is given)",
        at_least(0),
        on_resume=_ANNOUNCE,
    )
    sample_every: int | None = _watching(
        None,
        "print text that the model writes every this many steps, and at the end; 0 never does",
        at_least(0),
        on_resume=_ANNOUNCE,
    )
    sample_tokens: int | None = _watching(
        None,
        "the length of the samples printed in training (default: 64 tokens, or 256 bytes)",
        at_least(1),
        on_resume=_ANNOUNCE,
    )
    hellaswag: bool = _watching(
        False, "score the HellaSwag benchmark at each validation after step 0", on_resume=_ANNOUNCE
    )
    hellaswag_data: str | None = _watching(
        None,
        "HellaSwag's examples, as JSON Lines or as llm.c's .bin (default: try to download them)",
        on_resume=_ACCEPT,
        is_path=True,
        metavar="FILE",
    )
    tensorboard: bool = _watching(
        False, "also log for TensorBoard, to tensorboard/ in the run's folder", on_resume=_ANNOUNCE
    )

    kernels: KernelChoice = _hardware(
        "auto",
        "what does the arithmetic: triton is a GPU, cpu the kernels that are compiled for this "
        "CPU, and numpy their plain twins; auto and triton both take the first that can run here",
        on_resume=_ACCEPT,
        is_common=True,
    )
    require_gpu: bool = _hardware(
        False, "fail if no GPU can be used, rather than fall back to the CPU", on_resume=_FORGET
    )
    self_check: Literal["once", "always", "never"] = _hardware(
        "once",
        "when to check the GPU's kernels against their NumPy twins before training: once for each "
        "card and shape of model, at every start (also in Triton's interpreter), or never",
        on_resume=_ANNOUNCE,
    )
    graphs: bool = _hardware(
        True,
        "let a GPU replay each step as CUDA or HIP graphs; --no-graphs launches the kernels one by "
        "one, which gives the same bits more slowly",
        on_resume=_ANNOUNCE,
    )
    dtype: DType | None = _hardware(
        None,
        "the number type to compute in (default: bfloat16 on a GPU, float16 on a T4 unless the "
        "model is a Gemma, and on a CPU float32, or for training bfloat16 where that is faster)",
        on_resume=_ACCEPT,
    )
    products: Literal["auto", "float", "int16", "int8"] = _hardware(
        "auto",
        "what a CPU's linear layers multiply in during training; auto takes integers where they "
        "reach a loss sooner, unless --dtype is given",
        on_resume=_ACCEPT,
    )
    tf32: bool = _hardware(
        False,
        "let float32 matrix products use NVIDIA's faster and coarser TF32",
        on_resume=_ANNOUNCE,
    )
    recompute: Recompute = _hardware(
        "none",
        "save memory by computing activations again in the backward pass: cheap repeats the "
        "MLP's activation function, and block repeats whole blocks",
        on_resume=_ANNOUNCE,
    )
    memory_limit: float | None = _hardware(
        None,
        "how many GB of memory to plan the run for (default: what is free)",
        _GIGABYTES,
        on_resume=_FORGET,
        metavar="GB",
    )

    zero: int | bool = _ranks(
        0,
        "1 divides the optimizer's state among the data-parallel ranks (ZeRO-1); with 0 each "
        "has all of it",
        Check(lambda stage: stage in (0, 1), "0 or 1"),
        on_resume=_ANNOUNCE,
    )
    tensor_parallel: int = _ranks(
        1, "divide each layer among this many ranks", _RANKS, on_resume=_ANNOUNCE
    )
    pipeline_parallel: int = _ranks(
        1, "divide the layers into this many pipeline stages", _RANKS, on_resume=_ANNOUNCE
    )
    reduce_dtype: Literal["float32", "bfloat16"] = _ranks(
        "float32",
        "the number type in which the ranks sum their gradients; bfloat16 sends half the bytes",
        on_resume=_ANNOUNCE,
    )
    local_steps: int = _ranks(
        0,
        "for a slow network: let each rank take this many steps alone, such as 50, and only then "
        "average the changes (DiLoCo); 0 sums the gradients of every step",
        between(0, 10_000),
        on_resume=_ANNOUNCE,
        metavar="H",
    )
    # DiLoCo's 0.7 and 0.9 overshoot in a small run. After 2,000 steps in rounds of 20, a Llama of
    # 4 layers and width 128 has a loss of 1.697 with them, 1.627 with these, and 1.597 on one rank.
    outer_lr: float = _ranks(
        0.8,
        "with --local-steps, the rate at which the averaged change moves the shared weights",
        POSITIVE,
        on_resume=_ANNOUNCE,
    )
    outer_momentum: float = _ranks(
        0.3, "with --local-steps, that change's Nesterov momentum", _BETA, on_resume=_ANNOUNCE
    )
    link_speed: float | None = _ranks(
        None,
        "with --dry-run, the Mbit/s between the machines, to estimate the time spent sending",
        above_and_below(0.001, 10**9),
        on_resume=_FORGET,
        metavar="MBITS",
    )
    world_size: int | None = _ranks(
        None, "with --dry-run, how many ranks to plan for", _RANKS, on_resume=_FORGET
    )
    timeout: float = _ranks(
        600.0,
        "end the job when a rank has not answered for this many seconds",
        Check(lambda seconds: 0 < seconds <= 1e6, "above 0, and at most a million seconds"),
        on_resume=_FORGET,
        metavar="SECONDS",
    )

    @classmethod
    def from_files(cls, *recipes_or_paths: Name, **settings: Any) -> Self:
        """The settings of packaged recipes and files, as `--config` reads them, under `settings`.

        TrainConfig.from_files("fast-cpu", data="book.txt", steps=200)
        """
        known = settings_of(TrainConfig)
        given = overridden(read_configs(as_texts(recipes_or_paths), known), settings)
        return cls(**given, stated=frozenset(given))

    def __post_init__(self) -> None:
        super().__post_init__()
        lengths = [flag(name) for name in LENGTHS if getattr(self, name) is not None]
        if len(lengths) > 1:
            both = " and ".join(lengths[:2])
            raise UserError(f"{both} both set the length of the run: give only one")
        if self.tokenizer and self.new_tokenizer:
            raise UserError("--tokenizer and --new-tokenizer both set the tokenizer: give only one")
        if self.ema and self.local_steps:
            raise UserError("--ema needs the same weights on all ranks: drop it, or --local-steps")
        if self.muon_lr and self.lr == 0:
            raise UserError("--muon-lr follows the schedule of --lr, so that must be above 0")
        if self.lora_rank and self.optimizer == "muon":
            raise UserError("Muon trains the blocks' matrices, which LoRA freezes: use adamw")
        if self.resume and self.overwrite:
            raise UserError(
                "--resume goes on with a run, and --overwrite deletes it: give only one"
            )
        if self.resume and self.out is None:
            raise UserError("--resume needs --out, the run's folder")
