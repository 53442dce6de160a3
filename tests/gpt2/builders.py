"""Small models, batches and files for the tests."""

import json
import zlib
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from gpt2 import train
from gpt2._backend.choice import numpy_backend, select_backend
from gpt2._data.batch import Batch
from gpt2._formats.sources import open_model
from gpt2._model.architecture import ARCHITECTURES, ModelConfig
from gpt2._model.layer_setup import Additions
from gpt2._model.model import Model
from gpt2._model.transformer import Transformer, specs
from gpt2._parallel.drivers import step_for
from gpt2._train.optimizer import Optimizer, UpdateReport, parameter_groups
from gpt2._train.step import StepShape
from gpt2.config import TrainConfig
from tests import machine

SMALL = ModelConfig(n_layer=3, n_head=2, n_embd=24, vocab_size=67, context=19)
BYTES = ModelConfig(n_layer=2, n_head=2, n_embd=24, vocab_size=257, context=40)
# Qwen3's block, with every size unlike the others.
MODERN = ModelConfig(
    n_layer=2, n_head=6, n_kv_head=2, head_size=16, n_embd=40, mlp_width=28, vocab_size=67,
    context=19, **ARCHITECTURES["qwen3"],
)  # fmt: skip


def _slow_unless(is_quick):
    return [] if is_quick else [pytest.mark.slow]


ON_TRITON = [
    pytest.param(
        ("triton", d),
        marks=[machine.needs_triton, *_slow_unless(d == machine.DTYPES[-1])],
        id=f"triton-{d}",
    )
    for d in machine.DTYPES
]
ON_CPU = [
    pytest.param(("cpu", dtype), marks=machine.needs_numba, id=f"cpu-{dtype}")
    for dtype in ("float32", "bfloat16")
]
ON_NUMPY = [pytest.param(("numpy", dtype), id=f"numpy-{dtype}") for dtype in ("float64", "float32")]


SMALL_RUN = "--kernels numpy --n-layer 2 --n-embd 32 --seq-len 16 --sample-tokens 20"


def run(flags, base=SMALL_RUN):
    """The exit status of `python -m gpt2.train`."""
    return train.main(f"{base} {flags}".split())


def history(folder):
    """Every line of a run's metrics, without its timings."""
    records = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
    return [{key: x for key, x in record.items() if "second" not in key} for record in records]


def assert_same_history(first, second, tolerance=1e-4):
    ours, expected = history(first), history(second)
    assert [list(record) for record in ours] == [list(record) for record in expected]
    for record, wanted in zip(ours, expected, strict=True):
        assert record == pytest.approx(wanted, rel=0, abs=tolerance)


def weights_of(model):
    source = open_model(str(model))
    read = source.weights()
    return {spec.name: read(spec) for spec in specs(source.config)}


def backend_for(kind):
    name, dtype = kind
    return numpy_backend(dtype) if name == "numpy" else select_backend(name, dtype=dtype)


def lively_weights(spec):
    """Unlike the real initialisation, every bias and gain matters. All are exact in 16 bits."""
    rng = np.random.default_rng(zlib.crc32(spec.name.encode()))
    std = spec.shape[-1] ** -0.5 if spec.decays else 0.2
    return (
        (np.round(rng.normal(spec.mean, std, spec.shape) * 128) / 128).clip(-1.9, 1.9).astype("f4")
    )


def model_on(kind, config=SMALL, weights=lively_weights, groups=None, **additions):
    groups = groups or parameter_groups(TrainConfig())
    model = Model(config, backend_for(kind), groups, additions=Additions(**additions))
    model.parameters.load(weights)
    return model


def gradients_of(model, rows, recompute="none", passes=1):
    """The losses, and the gradients of their sum. `rows` may be a Batch."""
    batch = rows if isinstance(rows, Batch) else Batch.of_rows(rows)
    kernels, size = model.kernels, len(rows) // passes
    network = model.build(Transformer, size, batch.inputs_BT.shape[1], recompute)
    one = kernels.zeros((1,), model.backend.full_dtype)
    kernels.upload(one, np.ones(1, np.float32))
    for bucket in (bucket for bucket in model.parameters.trained if bucket.module != "wpe"):
        kernels.upload(bucket.grads, np.full(len(bucket.grads), np.nan, np.float32))
    losses = []
    for index, part in enumerate(batch.split(size)):
        network.set_batch(part)
        network.forward()
        losses.append(kernels.download(network.loss_and_head_backward(one, accumulate=index > 0)))
        network.backward(accumulate=index > 0)
    return np.concatenate(losses), model.parameters.gradients()


def step_of(model, config, **shape):
    shape = StepShape(**shape)
    tokens = shape.micro_batches * shape.batch_size * shape.seq_len
    return step_for(model, Optimizer(model, config, tokens), shape)


def take_step(step, rows, lr):
    step.run(Batch.of_rows(rows), lr)
    return UpdateReport.of(step.model.kernels.download(step.optimizer.status.array))


def random_rows(count, seq_len, vocab_size=SMALL.vocab_size, seed=0):
    return np.random.default_rng(seed).integers(0, vocab_size, (count, seq_len + 1), np.int32)


def write_shard(path, tokens, dtype="<u2"):
    header = np.zeros(256, "<i4")
    header[:3] = (*{"<u2": (20240520, 1), "<u4": (20240801, 7)}[dtype], len(tokens))
    path.write_bytes(header.tobytes() + np.asarray(tokens, dtype).tobytes())
    return path


def write_tokenizer(folder):
    """The 256 bytes in order, then "th", "the", " the" and the end of a text."""
    hidden = iter(range(256, 512))
    visible = {*range(33, 127), *range(161, 173), *range(174, 256)}
    tokens = [chr(byte if byte in visible else next(hidden)) for byte in range(256)]
    merges = [("t", "h"), ("th", "e"), (tokens[32], "the")]
    tokens += [*map("".join, merges), "<|endoftext|>"]
    folder.mkdir(exist_ok=True)
    (folder / "vocab.json").write_text(json.dumps({t: i for i, t in enumerate(tokens)}))
    lines = ["#version: 0.2", *map(" ".join, merges), ""]
    (folder / "merges.txt").write_text("\n".join(lines), encoding="utf-8")
    return folder


def write_huggingface(folder, prefix="", dtype=np.float32, model=SMALL, **config):
    """A folder with `lively_weights`, laid out like OpenAI's."""
    tensors = {spec.name: lively_weights(spec) for spec in specs(model)}
    tensors = {
        prefix + name: (values.T if ".c_" in name else values).astype(dtype, order="C")
        for name, values in tensors.items()
    }
    folder.mkdir(exist_ok=True)
    save_file(tensors | {f"{prefix}h.0.attn.bias": np.ones(3, bool)}, folder / "model.safetensors")
    sizes = {name: getattr(model, name) for name in ("n_layer", "n_head", "n_embd", "vocab_size")}
    sizes |= {"model_type": "gpt2", "n_positions": model.context}
    (folder / "config.json").write_text(json.dumps(sizes | config))
    return str(folder)


def llmc_header(*values):
    return np.array([*values, *[0] * (256 - len(values))], "<i4").tobytes()


def llmc_body(tensors, model, padding_rows, dtype=np.float32):
    """Tensors by name, in the order of llm.c's files."""
    layers = ["ln_1", "attn.c_attn", "attn.c_proj", "ln_2", "mlp.c_fc", "mlp.c_proj"]
    names = [
        f"h.{layer}.{name}.{part}"
        for name in layers
        for part in ("weight", "bias")
        for layer in range(model.n_layer)
    ]
    arrays = [np.pad(tensors["wte.weight"], ((0, padding_rows), (0, 0)))]
    arrays += [tensors[name] for name in ["wpe.weight", *names, "ln_f.weight", "ln_f.bias"]]
    return b"".join(array.astype(dtype).tobytes() for array in arrays)


def write_llmc(path, version=3, model=SMALL):
    """A model file with `lively_weights`."""
    padded = 0 if version == 1 else model.padded_vocab_size
    sizes = model.context, model.vocab_size, model.n_layer, model.n_head, model.n_embd, padded
    tensors = {spec.name: lively_weights(spec) for spec in specs(model)}
    dtype = ml_dtypes.bfloat16 if version == 5 else np.float32
    body = llmc_body(tensors, model, max(padded - model.vocab_size, 0), dtype)
    path.write_bytes(llmc_header(20240326, version, *sizes) + body)
    return path


def read_metrics(folder, key):
    records = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return {record["step"]: record[key] for record in records if key in record}
