"""A model as a GGUF file, which llama.cpp and Ollama run. `gguf_reading.py` has the way back."""

import contextlib
import logging
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpt2._formats.gguf_tokenizer import Vocabulary
from gpt2._formats.hf_families import family_of, require_expressible
from gpt2._formats.hf_llamas import Llama
from gpt2._formats.tensor_file import for_storing
from gpt2._model.architecture import ModelConfig
from gpt2._model.rotary import plain_frequencies, scaled_frequencies
from gpt2._model.spec import Spec, WeightReader
from gpt2._model.transformer import specs
from gpt2.errors import UserError

log = logging.getLogger(__name__)

_TYPES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16", "q8_0": "Q8_0", "q4_0": "Q4_0"}
QUANTISED = ("q8_0", "q4_0")
_BLOCK = 32  # these give so many weights of a row one scale, and each of them 8 or 4 bits
SAMPLING_KEYS = {"temperature": "temp", "repetition_penalty": "penalty_repeat"}
LABELS_KEY = "gpt2_triton.labels"  # a classifier's, which llama.cpp ignores
GRANITE_KEYS = {
    "embedding_multiplier": "embedding_scale",
    "attention_multiplier": "attention.scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
}
# We rotate element i of a head with element i + D/2. In these, llama.cpp rotates 2i with 2i + 1.
ROTATES_NEIGHBOURS = ("llama", "smollm3", "granite")
_NAMES = {
    "wte": "token_embd",
    "wpe": "position_embd",
    "ln_f": "output_norm",
    "lm_head": "output",
    "ln_1": "attn_norm",
    "attn.c_attn": "attn_qkv",
    "attn.c_proj": "attn_output",
    "attn.q_norm": "attn_q_norm",
    "attn.k_norm": "attn_k_norm",
    "ln_1_post": "post_attention_norm",
    "ln_2": "ffn_norm",
    "ln_2_post": "post_ffw_norm",
    "mlp.c_fc": "ffn_up",
    "mlp.c_proj": "ffn_down",
}
_UNSTACKED = {"attn.c_attn": ["attn_q", "attn_k", "attn_v"], "mlp.c_fc": ["ffn_gate", "ffn_up"]}


def _architecture(config: ModelConfig) -> str:
    name = family_of(config).model_type
    return {"gpt_neox": "gptneox", "mistral": "llama", "gemma3_text": "gemma3"}.get(name, name)


def _is_each_nth(marks: list[bool], period: int) -> bool:
    return marks == [(layer + 1) % period == 0 for layer in range(len(marks))]


def _window_period(config: ModelConfig) -> int | None:
    """The n for which exactly every nth layer has no sliding window, or None."""
    is_whole = [config.window_of(layer) is None for layer in range(config.n_layer)]
    period = [*is_whole, True].index(True) + 1
    return period if _is_each_nth(is_whole, period) else None


def require_runnable(config: ModelConfig) -> None:
    """Refuse a model that llama.cpp would not load, or would compute wrongly."""
    require_expressible(config, "llama.cpp")
    name = _architecture(config)
    scaling = config.rotary_scaling_kind if config.rotary_scaling != 1 else None
    yarn = config.rotary_low_turns, config.rotary_high_turns, config.rotary_magnitude
    is_unrotated = [not config.rotates(layer) for layer in range(config.n_layer)]
    lacks = {
        "--rotary-scaling": name != "llama" and scaling == "llama3",
        "YaRN with other than its usual settings": scaling == "yarn" and yarn != (1, 32, None),
        "this --rotary-pattern": name == "smollm3" and not _is_each_nth(is_unrotated, 4),
        "this --window-pattern": name == "gemma3" and _window_period(config) is None,
        "biases": name in ("qwen3", "gemma3") and config.biases != "none",
        "--head-size": name == "qwen2" and config.head_dim * config.n_head != config.n_embd,
    }
    for option, is_there in lacks.items():
        if is_there:
            raise UserError(f"llama.cpp has no such model: its {name} cannot have {option}")
    if _context(config) < config.context:
        log.warning(
            "llama.cpp's %s has no sliding window, so the file's context is one window, of %d "
            "tokens. In a longer one it would compute another model.", name, _context(config),
        )  # fmt: skip
    if name == "gemma3" and all(map(config.window_of, range(config.n_layer))):
        log.warning("llama.cpp may fail to load a Gemma in which every layer's window slides.")
    if config.mlp != "swiglu" and config.gelu == "erf":
        log.warning(
            "llama.cpp computes GELU by its tanh formula, so its logits will differ a little."
        )


def _context(config: ModelConfig) -> int:
    if config.sliding_window is None or _architecture(config) == "gemma3":
        return config.context
    return min(config.context, config.sliding_window)


def _describe(writer: Any, config: ModelConfig) -> None:
    """Write the architecture's sizes into the file's metadata."""
    writer.add_block_count(config.n_layer)
    writer.add_context_length(_context(config))
    writer.add_vocab_size(config.vocab_size)
    writer.add_embedding_length(config.n_embd)
    writer.add_feed_forward_length(config.mlp_dim)
    writer.add_head_count(config.n_head)
    if config.rotary_pairs:
        writer.add_rope_dimension_count(2 * config.rotary_pairs)
        writer.add_rope_freq_base(config.rotary_base)
    if config.rotary_scaling != 1 and config.rotary_scaling_kind != "llama3":
        writer.add_string(f"{writer.arch}.rope.scaling.type", config.rotary_scaling_kind)
        writer.add_rope_scaling_factor(config.rotary_scaling)
        writer.add_rope_scaling_orig_ctx_len(config.rotary_original_context)
    if config.sliding_window is not None and writer.arch == "gemma3":
        writer.add_sliding_window(config.sliding_window)
        writer.add_uint32("gemma3.attention.sliding_window_pattern", _window_period(config))
        base = config.sliding_rotary_base or config.rotary_base
        writer.add_float32("gemma3.rope.freq_base_swa", base)
    if config.norm == "rmsnorm":
        writer.add_layer_norm_rms_eps(config.norm_eps)
        writer.add_head_count_kv(config.kv_heads)
        writer.add_key_length(config.head_dim)
        writer.add_value_length(config.head_dim)
    else:
        writer.add_layer_norm_eps(config.norm_eps)
    if _architecture(config) == "gptneox":
        writer.add_parallel_residual(config.parallel_residual)
    if writer.arch == "granite":
        for name, key in GRANITE_KEYS.items():
            writer.add_float32(f"granite.{key}", getattr(config, name) or config.head_dim**-0.5)


def shapes_of(config: ModelConfig, spec: Spec) -> dict[str, tuple[int, ...]]:
    """The names and shapes of the tensors that one of our parameters becomes."""
    module, _, kind = spec.name.rpartition(".")
    family, block = family_of(config), ""
    if module.startswith("h."):
        _, layer, module = module.split(".", 2)
        block = f"blk.{layer}."
    if isinstance(family, Llama) and module in _UNSTACKED:
        parts = zip(_UNSTACKED[module], family.tensors(spec).values(), strict=True)
        return {f"{block}{part}.{kind}": shape for part, shape in parts}
    shapes = {f"{block}{_NAMES[module]}.{kind}": spec.shape}
    if module == "wte" and config.tied_head and _architecture(config) == "gptneox":
        shapes["output.weight"] = spec.shape  # llama.cpp ties the head of the others by itself
    return shapes


def swap_within_heads(values: NDArray[Any], outer: int, inner: int) -> NDArray[Any]:
    """Reorder each head's rows from (outer, inner) to (inner, outer). See `ROTATES_NEIGHBOURS`."""
    by_head = values.reshape(-1, outer, inner, *values.shape[1:])
    return by_head.swapaxes(1, 2).reshape(values.shape)


def _tensors(config: ModelConfig, spec: Spec, values: NDArray[Any]) -> list[NDArray[Any]]:
    """The values of the tensors that `shapes_of` names, in its order."""
    family = family_of(config)
    if _architecture(config) == "gemma3" and ".q_norm." in spec.name:
        # llama.cpp knows no query scalar, but takes 62 layers to mean that of Gemma 3 27B.
        assumed = config.n_embd // config.n_head if config.n_layer == 62 else config.head_dim
        values = values * math.sqrt(assumed / (config.query_scalar or config.head_dim))
    if not isinstance(family, Llama) or spec.stacked == 1:
        return [values] * len(shapes_of(config, spec))
    parts = family.to_theirs(spec, values)
    if _architecture(config) in ROTATES_NEIGHBOURS and ".c_attn." in spec.name:
        parts[:2] = [swap_within_heads(part, 2, config.rotary_pairs) for part in parts[:2]]
    return parts


def rope_scaling_factors(config: ModelConfig) -> dict[str, NDArray[Any]]:
    """Llama 3's RoPE scaling, as the divisor of each frequency. Empty without scaling."""
    if config.rotary_scaling == 1 or config.rotary_scaling_kind != "llama3":
        return {}
    plain_R = plain_frequencies(config, config.rotary_base)
    return {"rope_freqs.weight": plain_R / scaled_frequencies(config)}


def _type_of(name: str, shape: tuple[int, ...], dtype: str) -> str:
    """The dtype in which a tensor is stored. llama.cpp needs vectors and positions in fp32."""
    if len(shape) == 1 or name == "position_embd.weight":
        return "float32"
    if dtype in QUANTISED and shape[1] % _BLOCK:
        return "float16"
    if dtype == "q4_0" and name in ("token_embd.weight", "output.weight"):
        return "q8_0"  # an error in the head goes straight into the logits
    return dtype


def _stored(name: str, values: NDArray[Any], dtype: str) -> NDArray[Any]:
    import gguf

    if dtype not in QUANTISED:
        return for_storing(values, name, dtype)
    largest_scale = np.abs(values).max() / (127 if dtype == "q8_0" else 8)
    for_storing(largest_scale, name, "float16")  # a block's scale has that type
    return np.asarray(gguf.quantize(values, gguf.GGMLQuantizationType[_TYPES[dtype]]))


def _add_sampling(writer: Any, sampling: dict[str, Any]) -> None:
    """The settings with which llama.cpp draws tokens, unless it is given others."""
    for name, value in sampling.items():
        if name == "stop":  # which a GGUF file has no key for
            continue
        add = writer.add_int32 if name == "top_k" else writer.add_float32
        add(f"general.sampling.{SAMPLING_KEYS.get(name, name)}", min(value, 2**31 - 1))


def write(
    path: Path, config: ModelConfig, read: WeightReader, dtype: str, vocabulary: Vocabulary | None
) -> None:
    """Write the file, holding only one parameter in memory at a time."""
    import gguf

    writer = gguf.GGUFWriter(path, _architecture(config))
    writer.add_file_type(
        gguf.LlamaFileType[f"{'ALL' if dtype == 'float32' else 'MOSTLY'}_{_TYPES[dtype]}"]
    )
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    _describe(writer, config)
    if vocabulary is None:
        writer.add_tokenizer_model("no_vocab")
    else:
        vocabulary.add_to(writer)
        _add_sampling(writer, vocabulary.conventions.sampling)
        writer.add_array(LABELS_KEY, list(vocabulary.conventions.labels))  # unless it is empty

    extras = rope_scaling_factors(config)
    shapes = {name: values.shape for name, values in extras.items()}
    for spec in specs(config):
        shapes |= shapes_of(config, spec)
    for name, shape in shapes.items():
        kind = gguf.GGMLQuantizationType[_TYPES[_type_of(name, shape, dtype)]]
        size = math.prod(gguf.quant_shape_to_byte_shape(shape, kind))
        writer.add_tensor_info(name, shape, np.dtype(np.float32), size, kind)

    def all_values() -> Iterator[NDArray[Any]]:
        yield from extras.values()
        for spec in specs(config):
            yield from _tensors(config, spec, read(spec))

    with contextlib.closing(writer):
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for (name, shape), values in zip(shapes.items(), all_values(), strict=True):
            writer.write_tensor_data(_stored(name, values, _type_of(name, shape, dtype)))
