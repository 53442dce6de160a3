"""GPT-NeoX's YAML configurations, as fields of a TrainConfig."""

import contextlib
import logging
import math
from collections.abc import Mapping
from typing import Any

from gpt2.errors import UserError

log = logging.getLogger(__name__)

_MOST_DEPTH = 20

# In these tables, a key inside a section is written with a dot.
_RENAMED = {
    "hidden_dropout": "dropout",
    "attention_dropout": "attention_dropout",
    "num_layers": "n_layer",
    "hidden_size": "n_embd",
    "num_attention_heads": "n_head",
    "max_position_embeddings": "context",
    "seq_length": "seq_len",
    "num_kv_heads": "n_kv_head",
    "gpt_j_residual": "parallel_residual",
    "rotary_emb_base": "rotary_base",
    "init_method": "init",
    "output_layer_init_method": "output_init",
    "init_method_std": "init_std",
    "padded_vocab_size": "vocab_size",
    "data_path": "data",
    "split": "split",
    "seed": "seed",
    "train_iters": "steps",
    "train_micro_batch_size_per_gpu": "batch_size",
    "gradient_accumulation_steps": "micro_batches",
    "optimizer.params.lr": "lr",
    "optimizer.params.eps": "eps",
    "weight_decay": "weight_decay",
    "gradient_clipping": "grad_clip",
    "zero_optimization.stage": "zero",
    "model_parallel_size": "tensor_parallel",
    "save": "out",
    "checkpoint_factor": "checkpoint_every",
    "save_interval": "checkpoint_every",
    "keep_last_n_checkpoints": "keep_checkpoints",
    "eval_interval": "val_every",
    "eval_iters": "val_steps",
}

# NeoX's defaults, where they differ from ours.
_DEFAULTS = {
    "seed": 1234,
    "weight_decay": 0.01,
    "split": "969,30,1",
    "warmup": 0.01,
    "keep_last_n_checkpoints": 0,
    "hidden_dropout": 0.1,
    "attention_dropout": 0.1,
    "lr_decay_style": "linear",
    "optimizer.params.betas": [0.9, 0.999],
}

# NeoX changed these defaults, and its cosine, in August 2023.
_LATER_DEFAULTS = {"weight_decay": 0.1, "hidden_dropout": 0, "attention_dropout": 0}
# Only files that were written for a later NeoX have these keys.
_LATER_KEYS = ("rope_fusion", "layernorm_fusion", "rmsnorm_fusion", "use_flashattn_swiglu")

# Keys that would change the mathematics, with the values at which they do not.
_ONLY: dict[str, list[Any]] = {
    "norm": ["layernorm", "rmsnorm"],
    "mlp_type": ["regular", "llama"],
    "use_qk_layernorm": [False],
    "lr_decay_style": ["cosine"],
    "pos_emb": ["learned", "rotary"],
    "data_impl": ["mmap", "infer"],
    "optimizer.type": ["adam", "adamw", "lamb"],
    "optimizer.params.bias_correction": [True],
    "optimizer.params.min_coeff": [0.01],
    "optimizer.params.max_coeff": [10],
    "optimizer.params.eps_inside_sqrt": [False],
    "zero_optimization.stage": [0, 1],
    "tokenizer_type": ["hftokenizer", "gpt2bpetokenizer", "hfgpt2tokenizer"],
    "checkpoint_scale": ["linear"],
    "use_bnb_optimizer": [False],
    "eod_mask_loss": [False],
    "gpt_j_tied": [False],
    "weight_by_num_documents": [False],
    "finetune": [False],
    "fp16_lm_cross_entropy": [False],
    "precision": ["fp16", "bfloat16", "fp32"],
    "fp16.type": ["fp16", "bfloat16"],
    "use_mup": [False],
}

# These keys tune DeepSpeed, its launcher or its logs, or are for NeoX's other programs.
_NO_EFFECT = set(
    """
    gas num_workers distributed_backend launcher deepspeed deepspeed_mpi deepspeed_slurm hostfile
    global_num_gpus num_gpus num_nodes comment checkpoint_num_layers partition_activations
    synchronize_each_layer contiguous_checkpointing deepspeed_activation_checkpointing
    scaled_upper_triang_masked_softmax_fusion scaled_masked_softmax_fusion bias_dropout_fusion
    output_layer_parallelism pipe_partition_method fp32_allreduce zero_allow_untested_optimizer
    mmap_warmup wall_clock_breakdown steps_per_print log_interval log_dir tensorboard_dir use_wandb
    wandb_team wandb_project wandb_group wandb_host checkpoint_validation_with_forward_pass
    test_data_paths test_data_weights text_gen_type maximum_tokens prompt_end temperature top_p
    top_k recompute num_samples sample_input_file sample_output_file fp16.fp16 fp16.loss_scale
    fp16.loss_scale_window fp16.initial_scale_power fp16.hysteresis fp16.min_loss_scale
    rope_fusion layernorm_fusion rmsnorm_fusion extra_save_iters log_grad_norm log_param_norm
    log_grad_pct_zeros log_optimizer_states log_gradient_noise_scale prescale_gradients
    fp16.auto_cast wandb_init_all_ranks master_port no_ssh_check use_flashattn_swiglu
    """.split()  # noqa: SIM905
)


def _with_numbers(value: Any) -> Any:
    """Convert strings such as "1e-8" to numbers: YAML 1.1 reads them as text."""
    if isinstance(value, list):
        return [_with_numbers(item) for item in value]
    if isinstance(value, str) and "e" in value.lower() and value[0] in "0123456789.+-":
        with contextlib.suppress(ValueError):
            return float(value)
    return value


def _flattened(section: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in section.items():
        if isinstance(value, dict) and prefix.count(".") < 2:
            flat |= _flattened(value, f"{prefix}{key}.")
        elif value is not None:
            flat[f"{prefix}{key}"] = _with_numbers(value)
    return flat


def parse(name: str, text: str) -> dict[str, Any]:
    """A file's top-level keys, with underscores for dashes."""
    import yaml

    try:
        depth = 0
        for event in yaml.parse(text):
            if isinstance(event, yaml.AliasEvent):
                raise UserError(f"{name} uses a YAML alias: write its value out")
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            if depth > _MOST_DEPTH:
                raise UserError(f"{name} is nested past the limit of {_MOST_DEPTH} levels")
        content = yaml.safe_load(text)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise UserError(f"{name} is not valid YAML: {' '.join(str(error).split())}") from error
    if not isinstance(content, dict):
        raise UserError(f"{name} should hold keys and their values, as GPT-NeoX's files do")
    return {str(key).replace("-", "_"): value for key, value in content.items()}


class _Keys:
    """The merged keys with NeoX's defaults. It records which keys have been read."""

    def __init__(self, merged: Mapping[str, Any], era: str | None) -> None:
        self.given = _flattened(merged)
        self.later_keys = [key for key in _LATER_KEYS if key in self.given]
        self.is_later = era == "2023" if era else bool(self.later_keys)
        self.defaults = _DEFAULTS | _LATER_DEFAULTS if self.is_later else _DEFAULTS
        self.unused = dict.fromkeys(self.given)

    def get(self, key: str, default: Any = None) -> Any:
        self.unused.pop(key, None)
        return self.given.get(key, self.defaults.get(key, default))

    def word(self, key: str, default: str = "") -> str:
        return str(self.get(key, default)).lower()

    def number(self, key: str, default: float) -> Any:
        value = self.get(key, default)
        if type(value) not in (int, float) or not 0 <= value < math.inf:
            raise UserError(f"{key} must be a number from 0 up, not {value!r}")
        return value

    def switch(self, key: str, default: bool = False) -> bool:
        if type(value := self.get(key, default)) is not bool:
            raise UserError(f"{key} must be true or false, not {value!r}")
        return value


def translate(merged: Mapping[str, Any], era: str | None = None) -> dict[str, Any]:
    """Our settings for NeoX's keys. Names the keys with no effect, and refuses unsupported ones."""
    keys = _Keys(merged, era)
    for key, values in _ONLY.items():
        value = keys.get(key, values[0])
        if (value.lower() if isinstance(value, str) else value) not in values:
            source = "" if key in keys.given else " by NeoX's default"
            supported = " or ".join(map(str, values))
            raise UserError(f"{key} is {value}{source}, and only {supported} is supported")
    settings = {field: x for key, field in _RENAMED.items() if (x := keys.get(key)) is not None}
    settings |= _model(keys) | _block(keys) | _optimizer(keys) | _run(keys) | _data(keys)

    idle_sections = ("zero_optimization.", "deepspeed_extra_args.comms_logger.")
    idle = [key for key in keys.unused if key in _NO_EFFECT or key.startswith(idle_sections)]
    if unknown := [key for key in keys.unused if key not in idle]:
        raise UserError(f"these keys are unknown or not supported: {', '.join(unknown)}")
    if idle:
        log.info("These keys have no effect here: %s.", ", ".join(idle))
    when, other = ("since", "2022") if keys.is_later else ("before", "2023")
    reason = f", as the files have {keys.later_keys[0]}" if keys.is_later and not era else ""
    log.info(
        "Following the defaults and the cosine of GPT-NeoX %s August 2023%s. --neox-era %s follows "
        "the others.",
        when,
        reason,
        other,
    )
    return settings


def _model(keys: _Keys) -> dict[str, Any]:
    for key in ("num_layers", "hidden_size", "num_attention_heads"):
        if key not in keys.given:
            raise UserError(f"{key} is missing: one of the files must describe the model")
    kinds = keys.get("attention_config", [])
    if not isinstance(kinds, list) or not all(
        isinstance(each, list) and each[:1] in ([["global"]], [["flash"]]) for each in kinds
    ):
        raise UserError(
            "attention_config asks for more than global attention, which is all there is"
        )
    fraction = keys.number("rotary_pct", 1.0)
    tensor = keys.number("model_parallel_size", 1)
    return {
        "model": "d12",  # any preset would do, since the keys replace its sizes
        "rotary_fraction": fraction if keys.word("pos_emb") == "rotary" else 0.0,
        "tied_head": not keys.switch("no_weight_tying"),
        "vocab_multiple": keys.number("make_vocab_size_divisible_by", 128) * tensor,
    }


def _block(keys: _Keys) -> dict[str, Any]:
    """The settings of a block: its norm, its MLP and its biases."""
    norm = keys.word("norm", "layernorm")
    epsilons = {
        "layernorm": keys.number("layernorm_epsilon", 1e-5),
        "rmsnorm": keys.number("rms_norm_epsilon", 1e-8),
    }

    # Older files get SwiGLU from an MLP of another type, which has no biases.
    is_llama_mlp, activation = keys.word("mlp_type") == "llama", keys.word("activation", "gelu")
    if activation not in (supported := ["silu"] if is_llama_mlp else ["gelu", "swiglu"]):
        raise UserError(
            f"activation is {activation}, and with this mlp_type only {' or '.join(supported)} is "
            "supported"
        )
    in_attention = keys.switch("use_bias_in_attn_linear", True)
    in_mlp = keys.switch("use_bias_in_mlp", True) and not is_llama_mlp
    in_norms = keys.switch("use_bias_in_norms", True)
    if norm == "layernorm" and not (in_norms and (in_attention or in_mlp)):
        key = "use_bias_in_norms" if not in_norms else "use_bias_in_attn_linear, like the MLP's,"
        raise UserError(f"{key} is false, which is only supported with rmsnorm")
    gelu = "tanh" if keys.switch("bias_gelu_fusion") else "erf"
    biases = {(True, True): "all", (True, False): "attention", (False, True): "mlp"}
    return {
        "norm": norm,
        "norm_eps": epsilons[norm],
        "mlp": "gelu" if activation == "gelu" else "swiglu",
        "gelu": gelu if activation == "gelu" else None,
        "mlp_width": _mlp_width(keys, activation),
        "biases": biases.get((in_attention, in_mlp), "none"),
    }


def _mlp_width(keys: _Keys, activation: str) -> int | None:
    """The MLP's width as NeoX computes it, or None for the default of 4 * hidden_size."""
    width = keys.number("hidden_size", 0)
    size = keys.number("intermediate_size", 0) or int(keys.number("expansion_factor", 4) * width)
    if activation == "silu":
        size, multiple = keys.number("intermediate_size", 0) or width * 8 // 3, 256
    else:
        multiple = keys.number("mlp_multiple_of", 1) or 1
    if activation == "swiglu":  # NeoX counts the gate, the up and the down layer together
        size = size * 2 // 3 // 2
    size += -size % multiple
    return None if activation == "gelu" and size == 4 * width else int(size)


def _optimizer(keys: _Keys) -> dict[str, Any]:
    betas, peak = keys.get("optimizer.params.betas"), keys.number("optimizer.params.lr", 0)
    if not isinstance(betas, list) or len(betas) != 2:
        raise UserError(f"optimizer.params.betas must be two numbers, not {betas!r}")
    steps = keys.number("lr_decay_iters", keys.number("train_iters", 0))
    if not peak or not steps:
        raise UserError(f"{'train_iters' if peak else 'optimizer.params.lr'} is missing")
    return {
        "optimizer": "lamb" if keys.word("optimizer.type") == "lamb" else "adamw",
        "beta1": betas[0],
        "beta2": betas[1],
        "lr_schedule": "neox-2023-cosine" if keys.is_later else "neox-cosine",
        "decay_steps": steps,
        "warmup_steps": keys.number("warmup", 0) * steps,
        "final_lr_frac": keys.number("min_lr", 0) / peak,
    }


def _run(keys: _Keys) -> dict[str, Any]:
    is_fp16 = keys.switch("fp16.enabled") | (keys.word("precision") == "fp16")
    is_bf16 = keys.switch("bf16.enabled") | (
        "bfloat16" in map(keys.word, ("precision", "fp16.type"))
    )
    if (load := keys.get("load")) not in (None, keys.get("save")):
        raise UserError(
            "load differs from save: export NeoX's weights to Hugging Face, for --model"
        )
    return {
        "dtype": "bfloat16" if is_bf16 else "float16" if is_fp16 else "float32",
        "recompute": "block" if keys.switch("checkpoint_activations") else "none",
        "pipeline_parallel": max(keys.number("pipe_parallel_size", 1), 1),
        "sample_every": 0,
    } | ({"resume": True} if load else {})


def _data(keys: _Keys) -> dict[str, Any]:
    settings: dict[str, Any] = {"tokenizer": keys.get("vocab_file", "gpt2")}
    keys.get("merge_file")
    if keys.word("tokenizer_type") != "hftokenizer" and "gpt2" in str(settings["tokenizer"]):
        settings["tokenizer"] = "gpt2"
    for split, field in (("train", "data"), ("valid", "val_data")):
        weights, paths = keys.get(f"{split}_data_weights"), keys.get(f"{split}_data_paths")
        if paths is None:
            continue
        settings |= {field: paths, "split": None}
        if isinstance(paths, list) and len(paths) > 1:
            if split == "train":  # NeoX gives the datasets equal weights by default
                settings["data_weights"] = weights or [1.0] * len(paths)
            else:
                log.info("Validation takes from each of valid_data_paths by its size.")
    return settings
