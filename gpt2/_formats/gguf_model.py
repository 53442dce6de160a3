"""A model as a GGUF file, which llama.cpp and Ollama run. The `gguf` package does the writing."""

import logging
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpt2._formats.gguf_tokenizer import Vocabulary
from gpt2._formats.hf_families import Llama, family_of, require_expressible
from gpt2._formats.tensor_file import for_storing
from gpt2._model.architecture import ModelConfig
from gpt2._model.sizes import specs
from gpt2._model.spec import Spec, WeightReader
from gpt2.errors import UserError

log = logging.getLogger(__name__)

_TYPES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16", "q8_0": "Q8_0"}
_TYPES |= {"q4_0": "Q4_0"}
QUANTISED = ("q8_0", "q4_0")
_BLOCK = 32  # these give so many weights of a row one scale, and each of them 8 or 4 bits
_SAMPLING_KEYS = {"temperature": "temp", "repetition_penalty": "penalty_repeat"}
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
    "ln_2": "ffn_norm",
    "mlp.c_fc": "ffn_up",
    "mlp.c_proj": "ffn_down",
}
_UNSTACKED = {"attn.c_attn": ["attn_q", "attn_k", "attn_v"], "mlp.c_fc": ["ffn_gate", "ffn_up"]}


def _architecture(config: ModelConfig) -> str:
    return family_of(config).model_type.replace("_", "")


def require_runnable(config: ModelConfig) -> None:
    """Refuse a model that llama.cpp would not load, or would compute wrongly."""
    require_expressible(config, "llama.cpp")
    name = _architecture(config)
    lacks = {
        "--rotary-scaling": name != "llama" and config.rotary_scaling != 1,
        "biases": name == "qwen3" and config.biases != "none",
        "--head-size": name == "qwen2" and config.head_dim * config.n_head != config.n_embd,
    }
    for option, is_there in lacks.items():
        if is_there:
            raise UserError(f"llama.cpp has no such model: its {name} cannot have {option}")
    if config.mlp == "gelu" and config.gelu == "erf":
        log.warning(
            "llama.cpp computes GELU by its tanh formula, so its logits will differ a little."
        )


def _describe(writer: Any, config: ModelConfig) -> None:
    """Write the architecture's sizes into the file's metadata."""
    writer.add_block_count(config.n_layer)
    writer.add_context_length(config.context)
    writer.add_vocab_size(config.vocab_size)
    writer.add_embedding_length(config.n_embd)
    writer.add_feed_forward_length(config.mlp_dim)
    writer.add_head_count(config.n_head)
    if config.rotary_pairs:
        writer.add_rope_dimension_count(2 * config.rotary_pairs)
        writer.add_rope_freq_base(config.rotary_base)
    if config.norm == "rmsnorm":
        writer.add_layer_norm_rms_eps(config.norm_eps)
        writer.add_head_count_kv(config.kv_heads)
        writer.add_key_length(config.head_dim)
        writer.add_value_length(config.head_dim)
    else:
        writer.add_layer_norm_eps(config.norm_eps)
    if _architecture(config) == "gptneox":
        writer.add_parallel_residual(config.parallel_residual)


def _shapes(config: ModelConfig, spec: Spec) -> dict[str, tuple[int, ...]]:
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


def _tensors(config: ModelConfig, spec: Spec, values: NDArray[Any]) -> list[NDArray[Any]]:
    """The values of the tensors that `_shapes` names, in its order."""
    family = family_of(config)
    if not isinstance(family, Llama):
        return [values] * len(_shapes(config, spec))
    parts = family.to_theirs(spec, values)
    if _architecture(config) == "llama" and ".c_attn." in spec.name:
        # We rotate element i of a head with element i + D/2. llama.cpp rotates 2i with 2i + 1.
        for index, part in enumerate(parts[:2]):
            by_half = part.reshape(-1, 2, config.rotary_pairs, *part.shape[1:])
            parts[index] = by_half.swapaxes(1, 2).reshape(part.shape)
    return parts


def _rope_scaling_factors(config: ModelConfig) -> dict[str, NDArray[Any]]:
    """Llama 3's RoPE scaling, as the divisor of each frequency. Empty without scaling."""
    if config.rotary_scaling == 1:
        return {}
    plain_R = config.rotary_base ** -(np.arange(config.rotary_pairs) / config.rotary_pairs)
    return {"rope_freqs.weight": plain_R / config.rotary_frequencies()}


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
        add = writer.add_int32 if name == "top_k" else writer.add_float32
        add(f"general.sampling.{_SAMPLING_KEYS.get(name, name)}", min(value, 2**31 - 1))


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

    extras = _rope_scaling_factors(config)
    shapes = {name: values.shape for name, values in extras.items()}
    for spec in specs(config):
        shapes |= _shapes(config, spec)
    for name, shape in shapes.items():
        kind = gguf.GGMLQuantizationType[_TYPES[_type_of(name, shape, dtype)]]
        size = math.prod(gguf.quant_shape_to_byte_shape(shape, kind))
        writer.add_tensor_info(name, shape, np.dtype(np.float32), size, kind)

    def all_values() -> Iterator[NDArray[Any]]:
        yield from extras.values()
        for spec in specs(config):
            yield from _tensors(config, spec, read(spec))

    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for (name, shape), values in zip(shapes.items(), all_values(), strict=True):
            writer.write_tensor_data(_stored(name, values, _type_of(name, shape, dtype)))
    finally:
        writer.close()
