"""Work for a process without the interpreter: the real launchers, under the stand-in driver."""

import contextlib
import dataclasses

import numpy as np
import torch
import triton
from triton.runtime.errors import OutOfResources

import kernels_triton
from gpt2._backend.choice import Backend
from gpt2._data.batch import Batch
from gpt2._model.architecture import ARCHITECTURES
from gpt2._model.decoder import Decoder
from gpt2._model.layer_setup import Additions
from gpt2._model.lora import Lora
from gpt2._model.model import Model
from gpt2._model.presets import PRESETS
from gpt2._parallel.drivers import step_for
from gpt2._train.optimizer import Optimizer, parameter_groups
from gpt2._train.step import StepShape
from gpt2.config import TrainConfig
from kernels_triton import optim, report
from kernels_triton._support import device, tile_table, tiles
from kernels_triton._torch import attention, classifier, layernorm
from kernels_triton._tuning import candidates, stand_in, workloads
from perf import machine_code
from tests.kernels_triton import cases, parity
from tests.kernels_triton.shapes import SHAPES

_LLAMA_1B = ARCHITECTURES["llama"] | dict(
    n_layer=2, n_head=32, n_kv_head=8, n_embd=2048, mlp_width=8192, vocab_size=128256
)
_ADAPTED = frozenset(f"h.{layer}.attn.c_attn.{part}" for layer in (0, 1) for part in "qv")
# Two layers launch the same kernels as twelve.
MAIN_JOBS = {
    "llmc-124m": dict(batch=64, changes=dict(n_layer=2)),
    "fast-124m": dict(batch=64, changes=ARCHITECTURES["qwen3"] | dict(n_layer=2), optimizer="muon"),
    "LoRA on a Llama of 1B": dict(
        batch=4, changes=_LLAMA_1B, additions=Additions(lora=Lora(8, 8, _ADAPTED)), lora_rank=8
    ),
}


def _kernels_of(launches):
    distinct = {launch.kernel.hash: launch.kernel for launch in launches}.values()
    return [(kernel.name.lstrip("_"), report.inspect(kernel)) for kernel in distinct]


def _launches_of_a_run(
    target,
    preset,
    batch,
    seq_len,
    dtype,
    recompute="none",
    changes=None,
    tuned=None,
    additions=None,
    **settings,
):
    """A step of two micro-batches, a validation and a sampled token."""
    with stand_in.compiling_for(stand_in.TARGETS[target]) as launches, tiles.forced(tuned or {}):
        backend = Backend(kernels_triton, "triton", target, dtype)
        config = TrainConfig(**{**PRESETS[preset].recipe.others, **settings})
        architecture = dataclasses.replace(PRESETS[preset].config, **changes or {})
        model = Model(architecture, backend, parameter_groups(config), additions=additions)
        shape = StepShape(batch_size=batch, seq_len=seq_len, micro_batches=2, recompute=recompute)
        step = step_for(model, Optimizer(model, config, 2 * batch * seq_len), shape)
        rows = Batch.of_rows(np.zeros((2 * batch, seq_len + 1)))
        if additions is not None:  # packed rows, of which half is scored
            positions = np.broadcast_to(np.arange(seq_len) % 100, (2 * batch, seq_len))
            targets = np.where(np.arange(seq_len) < seq_len // 2, positions, -1)
            rows = Batch(rows.inputs_BT, targets, positions)
        if additions is not None and additions.has_dropout:
            rows = rows.with_dropout(0, 1, 0)
        step.run(rows, lr=0.1)
        step.network.losses()
        decoder = Decoder(model, 1, seq_len)
        decoder.feed(np.zeros(1), 0)
        decoder._layers.draw(architecture.vocab_size)  # with no fetch of ids, which have no values
    for launch in launches:
        limits = zip(launch.grid, (2**31 - 1, 65535, 65535), strict=True)
        assert all(0 < size <= limit for size, limit in limits), launch.kernel.name
    return launches


def training(*args, **kwargs):
    return _kernels_of(_launches_of_a_run(*args, **kwargs))


def main_job(target, name):
    dtype = "float16" if target == "sm_75" else "bfloat16"
    return _launches_of_a_run(target, "d12", seq_len=1024, dtype=dtype, **MAIN_JOBS[name])


def noted_and_launched(path):
    """What `perf/gpu_check.sh` would record of a kernel that is new to this process."""
    machine_code.note_loaded_kernels(path)
    with stand_in.compiling_for(stand_in.TARGETS["sm_90"]) as launches:
        kernels_triton.gelu_forward(
            **workloads.build("gelu_forward", workloads.Shape(mlp_width=48))
        )
    triton.knobs.runtime.kernel_load_end_hook.calls.clear()
    return path.read_text().splitlines(), [
        machine_code.entry_for(each.kernel.name, each.kernel.kernel) for each in launches
    ]


def with_portable_tiles(target, head_size):
    every = ("attention_forward", "attention_backward_queries", "attention_backward_keys")
    with tiles.forced(dict.fromkeys(every, tiles._TAKE_PORTABLE)):
        return production(target, ["attention_backward"], head_size=head_size)


def parity_cases(target, function, dtype):
    builder = getattr(cases, function)
    with stand_in.compiling_for(stand_in.TARGETS[target]) as launches:
        for shape in SHAPES[builder]:
            parity.launch(builder, dtype, parity.arguments_for(builder, dtype, shape))
    return _kernels_of(launches)


def weighted_losses(target, dtype):
    """At GPT-2's vocabulary, and with the tuner's alternatives too."""
    shape = dict(N=128, V=50257, padding=47, weighted=True)
    resident = {"resident_cross_entropy": tile_table.strip(4096, 16)}
    fused = {"linear_cross_entropy": tile_table.product(128, 128, 32, 8, 2)}
    with stand_in.compiling_for(stand_in.TARGETS[target]) as launches:
        for builder, sizes, tuned in [
            (cases.cross_entropy, dict(N=5), {}),
            (cases.cross_entropy, dict(N=5), resident),
            (cases.split_cross_entropy, dict(N=5), {}),
            (cases.linear_cross_entropy, dict(C=64), fused),
        ]:
            with tiles.forced(tuned):
                parity.launch(builder, dtype, parity.arguments_for(builder, dtype, shape | sizes))
    return _kernels_of(launches)


def production(target, functions=workloads.NAMES, **shape):
    return list(report.compile_all(target, workloads.Shape(**shape), functions))


def least_spilling(target, kernel, mark, compiled):
    """The resources of the kernel `compiled`, under the best of the tuner's tiles with a `mark`."""
    shape, fitting = workloads.Shape(), []
    with stand_in.compiling_for(stand_in.TARGETS[target]):
        (search,) = (s for s in candidates.searches(device.current(), shape) if s.kernel == kernel)
    marked = [tile for tile in search.tiles if mark in tile]
    for tile in sorted(marked, key=lambda tile: -tile["num_warps"]):  # the likeliest first
        with tiles.forced({kernel: tile}), contextlib.suppress(OutOfResources):
            fitting.append(dict(report.compile_all(target, shape, [search.function]))[compiled])
            if not fitting[-1].spilled_bytes or target == "gfx1100":  # where most tiles spill
                break
    return min(fitting, key=lambda used: used.spilled_bytes)


def attention_of_86(target, split_heads):
    """The three kernels by name, under the target's own tiles."""
    shape = dict(heads=24, head_size=86)
    with tiles.forced({}) as chosen:
        production(target, ["attention_backward"], **shape)
    tuned = {key: x | {"split_heads": split_heads} for key, x in chosen.items() if "QUERIES" in x}
    with tiles.forced(tuned):
        return dict(production(target, ["attention_backward"], **shape))


def attention_with_tf32():
    torch.backends.cuda.matmul.allow_tf32 = True
    try:
        return production("sm_90", ["attention_forward"], dtype="float32")
    finally:
        torch.backends.cuda.matmul.allow_tf32 = False


def library(target, dtype):
    """The inner operators' own functions, since on meta tensors PyTorch would call their fakes."""

    def call(operator, *arguments):
        return operator._init_fn(*arguments)

    def empty(*shape):
        return torch.empty(shape, dtype=getattr(torch, dtype), device="meta")

    with stand_in.compiling_for(stand_in.TARGETS[target]) as launches:
        q, x, table = empty(4, 12, 1024, 64), empty(4096, 768), empty(50257, 768)
        out, lse = call(attention.attention, q, q, q)
        call(attention.attention_backward, out, out, lse, q, q, q)
        _, mean, rstd = call(layernorm.layernorm, x, x[0], x[0], 1e-5)
        call(layernorm.layernorm_backward, x, x, x[0], mean, rstd)
        targets, logits = mean.int(), empty(4096, 50257)
        call(classifier.losses_backward, call(classifier.losses, logits, targets), logits, targets)
        call(classifier.linear_losses, x, table, targets, True, True, True)
        call(classifier.linear_losses_backward, mean, x, table, targets, True, True)
        table.grad = empty(*table.shape)
        for kind in (optim.AdamW, optim.Lamb):
            kind([table]).step()
    return _kernels_of(launches)
