"""What the tests run in a process without the interpreter.

The tests' own process imports this file too, and so only a job may import the driver.
"""

import contextlib
import functools
import gc
import re
from unittest import mock

import torch
from triton.runtime.errors import OutOfResources
from triton.runtime.jit import JITFunction

import kernels_triton
from kernels_triton._support import device, launch, product, tiles
from kernels_triton._support.many_tensors import TensorTable
from tests.compare import assert_close
from tests.emulated_gpu.program import Program
from tests.kernels_triton import parity
from tests.kernels_triton.expected import assert_results_match


class _PoisonedScratch(dict):
    """The launchers' scratch memory, without the right values that an earlier launch has left."""

    def __getitem__(self, key):
        tensor = super().__getitem__(key)
        return tensor.fill_(torch.nan if tensor.is_floating_point() else 2**30)


@contextlib.contextmanager
def _on(target):
    """With one processor, a persistent program takes several tiles even at a small shape."""
    from tests.emulated_gpu.driver import emulating

    poisoning = mock.patch.object(launch, "_scratch", _PoisonedScratch())
    with emulating(target) as gpu, device.pretending(processors=1), poisoning:
        yield gpu


def match_twin(target, builder, dtype, shape, forced=None):
    with _on(target), tiles.forced(forced or {}):
        parity.assert_matches_twin(builder, dtype, shape)


def try_tile(target, trial):
    """Returns at how many of the trial's shapes the tile fits the card, and so has been run."""
    fitting = 0
    for shape in trial.shapes:
        with contextlib.suppress(OutOfResources), tiles.forced({}) as chosen:
            match_twin(target, trial.builder, trial.dtype, shape, trial.tiles)
            assert all(tile in chosen.values() for tile in trial.tiles.values()), "it was not used"
            fitting += 1
    return fitting


def match_twin_in_place(target, builder, dtype, shape, same):
    """`same` names two arguments that are given one tensor: an output, and then an input."""
    launcher = getattr(kernels_triton, builder.__name__)

    def in_place(**arguments):
        out, given = (arguments[name] for name in same)
        launcher(**arguments | {same[1]: out.copy_(given)})

    with mock.patch.object(kernels_triton, builder.__name__, in_place):
        match_twin(target, builder, dtype, shape)


def match_twin_in_tf32(target, builder, shape):
    """TF32 has fp16's ten bits, so on values that fp16 holds it must be as good as that."""
    arguments = parity.arguments_for(builder, "float16", shape)
    torch.backends.cuda.matmul.allow_tf32 = True
    try:
        with _on(target):
            placed = parity.launch(builder, "float32", arguments)
    finally:
        torch.backends.cuda.matmul.allow_tf32 = False
    results = {name: (tensor.numpy(), True) for name, (tensor, _) in placed.items()}
    assert_results_match(builder, "float16", shape, arguments, results)


def update_many_tensors(target):
    """The library's AdamW, whose kernel finds its tensors by their addresses, follows PyTorch's."""
    generator = torch.manual_seed(0)
    weights = [torch.randn(count, generator=generator) for count in (1, 4096, 9001)]
    gradients = [torch.randn(len(weight), generator=generator) for weight in weights]
    rows = [(w.bfloat16(), w.clone(), 0 * w, 0 * w) for w in weights]
    narrow = [gradient.bfloat16() for gradient in gradients]
    with _on(target) as gpu:
        reached = [*narrow, *(tensor for row in rows for tensor in row)]
        rates, *corrections = (torch.full([len(rows)], x) for x in (0.1, 1 - 0.8, 1 - 0.9))
        with mock.patch.object(gpu, "reached_by_address", reached):
            TensorTable(rows).adamw(narrow, (1.0, 0.8, 0.9, 0.05, 0.5), rates, corrections)
    for weight, gradient in zip(weights, narrow, strict=True):
        weight.grad = gradient.float()
    torch.optim.AdamW(weights, lr=0.1, betas=(0.8, 0.9), eps=0.05, weight_decay=0.5).step()
    for weight, (rounded, master, _, _) in zip(weights, rows, strict=True):
        assert_close(master, weight, "float32")
        assert torch.equal(rounded, master.bfloat16())


@contextlib.contextmanager
def _loading_anew():
    """Yields all Triton's functions, whose compiled kernels are forgotten before and afterwards."""
    functions = [each for each in gc.get_objects() if type(each) is JITFunction]

    def forget():
        for function in functions:
            function.hash = None
            function.device_caches.clear()

    forget()
    try:
        yield functions
    finally:
        forget()


def with_line_changed(path, number, old, new, job, *arguments):
    """Call `job` while one line of a kernel's source has `new` in the place of `old`."""

    def holds_the_line(function):
        first = function.starting_line_number
        is_in_file = path.samefile(function.fn.__code__.co_filename)
        return is_in_file and first <= number < first + len(function.raw_src)

    with _loading_anew() as functions:
        (function,) = filter(holds_the_line, functions)
        source, lines = function.src, function.src.splitlines(keepends=True)
        index = number - function.starting_line_number - len(function.raw_src)  # from the end
        assert old in lines[index], lines[index]
        lines[index] = lines[index].replace(old, new)
        function._unsafe_update_src("".join(lines))
        try:
            return job(*arguments)
        finally:
            function._unsafe_update_src(source)


def with_flattened_loops(job, *arguments):
    with mock.patch.object(product, "may_flatten", lambda: True):
        return job(*arguments)


def with_ir_changed(pattern, replacement, job, *arguments):
    """Call `job` as if the compiler had written `replacement` for each match of `pattern`."""
    from tests.emulated_gpu import driver

    def changed_program(name, ir, arch):
        return Program(name, re.sub(pattern, replacement, ir.decode()), arch)

    with mock.patch.object(driver, "_program", functools.cache(changed_program)):
        return job(*arguments)
