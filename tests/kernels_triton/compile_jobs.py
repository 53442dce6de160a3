"""Work for a process without the interpreter: the real launchers, under the stand-in driver."""

import contextlib
import dataclasses
import types

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.errors import OutOfResources

import kernels_triton
from gpt2._backend.choice import Backend
from gpt2._data.batch import Batch
from gpt2._model.decoder import Decoder
from gpt2._model.model import Model
from gpt2._model.presets import PRESETS
from gpt2._parallel.drivers import step_for
from gpt2._train.optimizer import Optimizer, parameter_groups
from gpt2._train.step import StepShape
from gpt2.config import TrainConfig
from kernels_triton import optim
from kernels_triton._support import device, tiles
from kernels_triton._torch import attention, classifier, layernorm, linear_classifier
from kernels_triton._tuning import candidates, resources, stand_in, survey, workloads
from tests.kernels_triton import cases, parity
from tests.kernels_triton.shapes import SHAPES

_alive = []  # so that no two storages ever share an address


def identity(value):
    """A tensor by device and place in its storage; anything else as it is."""
    tensor = getattr(value, "base", value)  # a tensor descriptor has a base
    if not torch.is_tensor(tensor):
        return repr(value)
    _alive.append(storage := tensor.untyped_storage())
    return tensor.device.type, storage._cdata, tensor.storage_offset(), tuple(tensor.shape)


class _TorchCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        touched = tree_leaves([args, kwargs, result])
        self.calls.append((str(function), (), tuple(map(identity, touched))))
        return result


def _kernels_of(launches):
    distinct = {launch.kernel.hash: launch.kernel for launch in launches}.values()
    return [(kernel.name.lstrip("_"), resources.inspect(kernel)) for kernel in distinct]


def training(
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
    """The kernels of training, validating and sampling; and each step's captured calls."""
    steps = []
    with stand_in.compiling_for(stand_in.TARGETS[target]) as launches, tiles.forced(tuned or {}):

        def capture(work):
            def recorded():
                start = len(launches)
                with _TorchCalls() as mode:
                    work()
                steps[-1] += mode.calls + [
                    (launch.kernel.hash, launch.grid, tuple(map(identity, launch.arguments)))
                    for launch in launches[start:]
                ]

            return recorded

        recording = types.SimpleNamespace(**vars(kernels_triton) | {"capture": capture})
        backend = Backend(recording, "triton", target, dtype)
        config = TrainConfig(**{**PRESETS[preset].recipe.others, **settings})
        architecture = dataclasses.replace(PRESETS[preset].config, **changes or {})
        model = Model(architecture, backend, parameter_groups(config), additions=additions)
        shape = StepShape(batch_size=batch, seq_len=seq_len, micro_batches=2, recompute=recompute)
        step = step_for(model, Optimizer(model, config, 2 * batch * seq_len), shape)
        for number in range(4):  # the first also allocates scratch, and is never captured
            steps.append([])
            rows = Batch.of_rows(np.full((2 * batch, seq_len + 1), number))
            if additions is not None:  # packed rows, of which about half is scored
                positions = np.broadcast_to(
                    np.arange(seq_len) % (100 + number), (2 * batch, seq_len)
                )
                targets = np.where(np.arange(seq_len) < seq_len // 2 - number, positions, -1)
                rows = Batch(rows.inputs_BT, targets, positions)
            if additions is not None and additions.has_dropout:
                rows = rows.with_dropout(0, number, 0)
            step.run(rows, lr=0.1 * number)
        steps.append([])
        step.network.head.losses()
        decoder = Decoder(model, 1, seq_len)
        decoder.feed(np.zeros(1), 0)
        decoder._draw(architecture.vocab_size)  # `draw` would fetch the ids, which have no values
    return _kernels_of(launches), steps[1:4]


def parity_cases(target, function, dtype):
    builder = getattr(cases, function)
    with stand_in.compiling_for(stand_in.TARGETS[target]) as launches:
        for shape in SHAPES[builder]:
            parity.launch(builder, dtype, parity.arguments_for(builder, dtype, shape))
    return _kernels_of(launches)


def production(target, functions=workloads.NAMES, **shape):
    return list(survey.compile_all(target, workloads.Shape(**shape), functions))


def least_spilling(target, kernel, mark, compiled):
    """The resources of the kernel `compiled`, under the best of the tuner's tiles with a `mark`."""
    shape, fitting = workloads.Shape(), []
    with stand_in.compiling_for(stand_in.TARGETS[target]):
        (search,) = (s for s in candidates.searches(device.current(), shape) if s.kernel == kernel)
    marked = [tile for tile in search.tiles if mark in tile]
    for tile in sorted(marked, key=lambda tile: -tile["num_warps"]):  # the likeliest first
        with tiles.forced({kernel: tile}), contextlib.suppress(OutOfResources):
            fitting.append(dict(survey.compile_all(target, shape, [search.function]))[compiled])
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
        call(linear_classifier.linear_losses, x, table, targets, True, True, True)
        call(linear_classifier.linear_losses_backward, mean, x, table, targets, True, True)
        table.grad = empty(*table.shape)
        for kind in (optim.AdamW, optim.Lamb):
            kind([table]).step()
    return _kernels_of(launches)
