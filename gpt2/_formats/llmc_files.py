"""llm.c's model, tokenizer and debug-state files."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from gpt2._backend.choice import numpy_type
from gpt2._data.files import llmc_header
from gpt2._data.files.llmc_header import KINDS
from gpt2._formats.tensor_file import as_float32, for_storing
from gpt2._io.files import reading, refuse_lfs_pointer
from gpt2._model.architecture import ModelConfig
from gpt2._model.spec import Spec, WeightReader
from gpt2._model.transformer import parameter_count, specs
from gpt2._tokenizer.tokenizers import Tokenizer
from gpt2.errors import UserError

_MODEL_TYPES = {1: "float32", 3: "float32", 5: "bfloat16"}  # by version
DTYPES = ("float32", "bfloat16")

# The tensors in the files' order. One with {} is stored for all layers before the next starts.
_TENSORS = {
    "wte": "wte.weight",
    "wpe": "wpe.weight",
    "ln1w": "h.{}.ln_1.weight",
    "ln1b": "h.{}.ln_1.bias",
    "qkvw": "h.{}.attn.c_attn.weight",
    "qkvb": "h.{}.attn.c_attn.bias",
    "attprojw": "h.{}.attn.c_proj.weight",
    "attprojb": "h.{}.attn.c_proj.bias",
    "ln2w": "h.{}.ln_2.weight",
    "ln2b": "h.{}.ln_2.bias",
    "fcw": "h.{}.mlp.c_fc.weight",
    "fcb": "h.{}.mlp.c_fc.bias",
    "fcprojw": "h.{}.mlp.c_proj.weight",
    "fcprojb": "h.{}.mlp.c_proj.bias",
    "lnfw": "ln_f.weight",
    "lnfb": "ln_f.bias",
}


def tensors(config: ModelConfig) -> Iterator[tuple[str, list[Spec]]]:
    """llm.c's sixteen tensors, each with the parameters that it stacks."""
    by_name = {spec.name: spec for spec in specs(config)}
    for name, pattern in _TENSORS.items():
        layers = range(config.n_layer if "{}" in pattern else 1)
        yield name, [by_name[pattern.format(layer)] for layer in layers]


def _read_header(path: Path, magic: int) -> list[int]:
    """The header's values after the magic number."""
    with reading(path), path.open("rb") as file:
        raw = file.read(llmc_header.BYTES)
    refuse_lfs_pointer(path, raw)
    found = llmc_header.magic_of(raw)
    if found != magic and found in KINDS:
        raise UserError(f"{path} is an llm.c {KINDS[found]}, not a {KINDS[magic]}")
    if found != magic and len(raw) >= 4:
        is_zip = raw.startswith(b"PK")
        pickle = ". PyTorch's files are pickles, which are never opened" if is_zip else ""
        raise UserError(
            f"{path} is not an llm.c {KINDS[magic]}: its magic number is {found}, "
            f"not {magic}{pickle}"
        )
    if len(raw) < llmc_header.BYTES:
        raise UserError(f"{path} is cut off inside its header: copy or download it again")
    return llmc_header.unpack(raw)[1:]


def _require_size(path: Path, body_bytes: int, other_cause: str = "") -> None:
    with reading(path):
        size, expected = path.stat().st_size, llmc_header.BYTES + body_bytes
    if size != expected:
        raise UserError(
            f"{path} is {'cut off' if size < expected else 'too long'}: it has {size:,} bytes, "
            f"and its header calls for {expected:,}. {other_cause or 'Copy or download it again'}"
        )


def _parameter_reader(
    path: Path, start: int, config: ModelConfig, padding_rows: int, dtype: str
) -> WeightReader:
    """A reader of the parameters that are stored in llm.c's order from byte `start`."""
    offsets, kind = {}, numpy_type(dtype)
    for name, stacked in tensors(config):
        for spec in stacked:
            offsets[spec.name] = start
            start += math.prod(spec.shape) * kind.itemsize
        if name == "wte":
            start += padding_rows * config.n_embd * kind.itemsize

    def read(spec: Spec) -> NDArray[Any]:
        with reading(path):
            values = np.fromfile(path, kind, math.prod(spec.shape), offset=offsets[spec.name])
        return as_float32(values.reshape(spec.shape), spec.name, path)

    return read


@dataclass(frozen=True)
class ModelFile:
    """An llm.c model file whose header and size have been checked."""

    config: ModelConfig
    dtype: str
    weights: WeightReader


def open_model(path: Path) -> ModelFile:
    version, context, V, L, H, C, padded, *_ = _read_header(path, llmc_header.MODEL)
    if version in (2, 4):
        raise UserError(
            f"{path} is a version {version} model, which llm.c wrote for a few days in 2024 and no "
            "longer reads: export it again with llm.c's train_gpt2.py"
        )
    if version not in _MODEL_TYPES:
        raise UserError(f"{path} is a version {version} model; only 1, 3 and 5 are known")
    padding_rows = 0 if version == 1 else padded - V
    try:
        config = ModelConfig(n_layer=L, n_head=H, n_embd=C, vocab_size=V, context=context)
    except UserError:
        config = None
    if config is None or padding_rows < 0:
        raise UserError(
            f"{path} has impossible dimensions: {L} layers, {H} heads, width {C}, context "
            f"{context}, vocabulary {V} padded to {V + padding_rows}. Its header is damaged"
        )
    dtype = _MODEL_TYPES[version]
    count = parameter_count(config) + padding_rows * C
    _require_size(path, count * numpy_type(dtype).itemsize)
    weights = _parameter_reader(path, llmc_header.BYTES, config, padding_rows, dtype)
    return ModelFile(config, dtype, weights)


@dataclass(frozen=True)
class DebugState:
    """What PyTorch computed for a model on one batch."""

    inputs_BT: NDArray[Any]
    targets_BT: NDArray[Any]
    logits_BTV: NDArray[Any]
    loss: float
    gradients: WeightReader


def open_debug_state(path: Path, config: ModelConfig) -> DebugState:
    version, B, T, *_ = _read_header(path, llmc_header.DEBUG_STATE)
    if version not in (1, 2):
        raise UserError(f"{path} is a version {version} debug state; only 1 and 2 are known")
    if B < 1 or not 0 < T <= config.context:
        raise UserError(
            f"{path} has impossible dimensions: {B} rows of {T} tokens, for a model whose context "
            f"is {config.context}. Its header is damaged, or it belongs to another model"
        )
    V, N = config.vocab_size, B * T
    padding_rows = 0 if version == 1 else config.padded_vocab_size - V
    first = 2 * N + N * V + 1
    count = first + parameter_count(config) + padding_rows * config.n_embd
    _require_size(path, 4 * count, "It is damaged, or it belongs to another model")
    with reading(path):
        body = np.fromfile(path, "<f4", first, offset=llmc_header.BYTES)
    tokens_2BT = body[: 2 * N].view("<i4").reshape(2, B, T)
    if tokens_2BT.min() < 0 or tokens_2BT.max() >= V:
        raise UserError(f"{path} holds token ids outside the model's vocabulary of {V}")
    gradients = _parameter_reader(
        path, llmc_header.BYTES + 4 * first, config, padding_rows, "float32"
    )
    logits_BTV = body[2 * N : -1].reshape(B, T, V)
    return DebugState(tokens_2BT[0], tokens_2BT[1], logits_BTV, float(body[-1]), gradients)


def require_expressible(config: ModelConfig, dtype: str) -> None:
    if dtype not in DTYPES:
        raise UserError(f"llm.c has no {dtype} models: use --dtype {' or '.join(DTYPES)}")
    if beyond := config.options_beyond(["n_layer", "n_head", "n_embd", "vocab_size", "context"]):
        raise UserError(
            f"llm.c's files hold only GPT-2's own architecture, and this model has {beyond[0]}: "
            "use --format hf"
        )


def write_model(file: BinaryIO, config: ModelConfig, read: WeightReader, dtype: str) -> None:
    """Write a model file: version 3 in float32, or version 5 in bfloat16."""
    sizes = config.context, config.vocab_size, config.n_layer, config.n_head, config.n_embd
    version = 3 if dtype == "float32" else 5
    file.write(llmc_header.pack(llmc_header.MODEL, version, *sizes, config.padded_vocab_size))
    for _, stacked in tensors(config):
        for spec in stacked:
            values = for_storing(read(spec), spec.name, dtype)
            file.write(values.view(np.uint8).data)
            file.write(bytes(spec.padding_rows * values[0].nbytes))


def tokenizer_file(tokenizer: Tokenizer) -> bytes:
    """A tokenizer file of version 2: each token's length and bytes. llm.c only decodes with it."""
    tokens = [tokenizer.token_bytes(token) for token in range(tokenizer.vocab_size)]
    if misfits := [token for token, raw in enumerate(tokens) if not 0 < len(raw) < 256]:
        raise UserError(
            f"llm.c's tokens have 1 to 255 bytes, and token {misfits[0]} has "
            f"{len(tokens[misfits[0]])}"
        )
    header = llmc_header.pack(llmc_header.TOKENIZER, 2, len(tokens), tokenizer.end_of_text)
    return header + b"".join(bytes([len(raw)]) + raw for raw in tokens)
