"""The PyTorch library: a patched model of transformers, and the optimizers' time in Python."""

import copy
import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

from gpt2._model.presets import PRESETS
from gpt2._model.transformer import specs
from kernels_triton import hf, optim
from perf.baseline import HAS_LIGER
from perf.measure import OURS, Result, on_gpu, rounds_of, torch_device
from tests import machine


def _with_liger(model):
    from liger_kernel.transformers import apply_liger_kernel_to_llama

    apply_liger_kernel_to_llama(model=model)  # this also changes transformers' own classes
    return model


def _step_of(model, ids):
    def step():
        with torch.autocast("cuda", torch.bfloat16, enabled=on_gpu()):
            loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        model.zero_grad()
        return loss.detach()

    return step


def _peak_bytes(step):
    """What a step takes, beyond the weights of all the contenders."""
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    step()
    return torch.cuda.max_memory_allocated() - before


def test_a_patched_llama(race, rehearsal):
    """SmolLM2-135M's shapes, forward and backward. On a CPU it has only four of the 30 layers."""
    transformers = pytest.importorskip("transformers")
    B, T, layers = (16, 1024, 30) if on_gpu() else (2, 256, 4)
    vocab_size = 49152
    if rehearsal:
        B, T, layers, vocab_size = 2, 8, 1, 64
    config = transformers.LlamaConfig(
        num_hidden_layers=layers, hidden_size=576, intermediate_size=1536, vocab_size=vocab_size,
        num_attention_heads=9, num_key_value_heads=3, tie_word_embeddings=True,
    )  # fmt: skip
    plain = transformers.LlamaForCausalLM(config).to(torch_device()).train()
    ids = torch.randint(vocab_size, (B, T), device=torch_device())
    hf.patch(patched := copy.deepcopy(plain))
    ours, result = _step_of(patched, ids), Result(f"patched Llama B={B} T={T}", tokens=B * T)
    weights = sum(x.nbytes for x in plain.parameters())

    def check(name, step):
        assert step().item() == pytest.approx(ours().item(), rel=1e-2 if on_gpu() else 1e-5)
        if on_gpu():
            result.peak_bytes |= {
                name: weights + _peak_bytes(step),
                OURS: weights + _peak_bytes(ours),
            }
        return rounds_of(step)

    race(
        result,
        {OURS: rounds_of(ours), "transformers": check("transformers", _step_of(plain, ids))},
        3,
    )
    if HAS_LIGER and on_gpu():  # last, since the plain model is no longer plain after it
        liger = check("liger", _step_of(_with_liger(plain), ids))
        result.time_in_turns("liger", liger, rounds_of(ours), 3)


def _python_seconds(name):
    from kernels_triton._tuning import stand_in

    with stand_in.compiling_for(stand_in.TARGETS["sm_90"]):
        shapes = [spec.shape for spec in specs(PRESETS["d12"].config)]
        parameters = [torch.nn.Parameter(torch.empty(shape, device="meta")) for shape in shapes]
        optimizer, seconds = getattr(optim, name)(parameters), []
        for _ in range(50):
            for parameter in parameters:
                parameter.grad = torch.empty_like(parameter)
            start = time.perf_counter()
            optimizer.step()
            seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)


@pytest.mark.parametrize("name", ["AdamW", "Lamb"])
def test_an_optimizers_time_in_python(name, results, request):
    """For `d12`, on the stand-in driver, where a launch takes no time of its own."""
    if not request.config.getoption("benchmark"):
        pytest.skip("needs --benchmark")
    if request.config.getoption("rehearse") or not machine.HAS_TRITON:
        pytest.skip("compiles a kernel with Triton")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        seconds = pool.submit(_python_seconds, name).result()
    results.append(Result(f"Python in optim.{name}'s step", rounds={OURS: [seconds]}))
