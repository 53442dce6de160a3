"""The operators under PyTorch's own machinery: opcheck, autocast and the compiler."""

import inspect
import pickle
from functools import partial

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from kernels_triton import ops
from tests import machine
from tests.library import peers
from tests.library.peers import arguments_for, assert_all_close, results

every_op = pytest.mark.parametrize("name", ops.__all__)
_NARROW = getattr(torch, machine.DTYPES[-1])


@pytest.fixture(autouse=True)
def _no_stale_graphs():
    """The compiler's disk cache would not notice a change to an operator."""
    torch.compiler.reset()
    with torch._functorch.config.patch(enable_autograd_cache=False):
        yield


@every_op
def test_help_shows_the_arguments(name):
    assert getattr(ops, name) is getattr(torch.ops.kernels_triton, name)
    ours, theirs = (inspect.signature(getattr(module, name)) for module in (ops, peers))
    assert list(ours.parameters)[:2] == list(theirs.parameters)[:2] and getattr(ops, name).__doc__


@every_op
def test_an_operator_can_be_pickled(name):
    assert pickle.loads(pickle.dumps(getattr(ops, name))) is getattr(ops, name)


@every_op
def test_opcheck(name, device):
    verdicts = torch.library.opcheck(getattr(ops, name), arguments_for(name, device))
    assert set(verdicts.values()) == {"SUCCESS"}


class _InnerCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace == "kernels_triton":
            self.calls.append((function, args))
        return function(*args, **kwargs or {})


@every_op
def test_each_inner_operator_keeps_to_its_schema_and_its_fake(name, device):
    options = [{}, {"reduction": "none"}] if "entropy" in name else [{}]
    arguments = [
        x.mT.contiguous().mT if x.ndim > 1 else x for x in arguments_for(name, device, _NARROW)
    ]
    with _InnerCalls() as mode:
        for each in options:
            results(partial(getattr(ops, name), **each), arguments)
    assert len(mode.calls) >= 2  # forward and backward
    for function, args in mode.calls:
        plain = [x.detach() if torch.is_tensor(x) else x for x in args]
        torch.library.opcheck(function, plain, test_utils=("test_schema", "test_faketensor"))


@every_op
def test_autocast_gives_pytorchs_types_and_values(name, device):
    arguments = arguments_for(name, device)
    for x in (x for x in arguments if x.is_floating_point()):
        x.detach().copy_(x.detach().to(_NARROW))
    with torch.autocast(device, _NARROW):
        dtype, out = (getattr(module, name)(*arguments) for module in (peers, ops))
        assert torch.is_autocast_enabled(device)
    assert out.dtype == dtype.dtype
    found = results(lambda *_: out, arguments)
    assert_all_close(found, results(getattr(peers, name), arguments), _NARROW)


@every_op
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_gpus_autocast_types_need_no_gpu_to_check(name, dtype):
    expected = {"flash_attention": torch.float16}.get(name, torch.float32)
    if name in ("rms_norm", "swiglu", "gelu", "rotary"):
        expected = dtype
    real = [x.detach() for x in arguments_for(name, "cpu", dtype)]
    with FakeTensorMode():
        fake = [torch.empty(x.shape, dtype=x.dtype, device="cuda") for x in real]
        torch.set_autocast_enabled("cuda", True)
        try:
            assert getattr(ops, name)(*fake).dtype == expected
        finally:
            torch.set_autocast_enabled("cuda", False)


def _small_model(x_BTC, gain, table_VC, targets_BT):
    q, k, v = ops.layer_norm(x_BTC, gain).unflatten(2, (3, 1, 4)).permute(2, 0, 3, 1, 4)
    x_BTD = ops.flash_attention(q, k, v).squeeze(1)
    fused = ops.linear_cross_entropy(x_BTD, table_VC, targets_BT)
    return fused + ops.cross_entropy(x_BTD @ table_VC.T, targets_BT, reduction="sum")


def _model_arguments(device, time):
    floats = [
        torch.randn(s, device=device, requires_grad=True) for s in ((2, time, 12), 12, (7, 4))
    ]
    return [*floats, torch.randint(7, (2, time), device=device)]


@pytest.mark.slow
@pytest.mark.parametrize("autocast", [False, True])
def test_one_graph_serves_every_length(autocast, device):
    compiled = torch.compile(_small_model, fullgraph=True, dynamic=True, backend="aot_eager")
    for stance, time in (("default", 3), ("fail_on_recompile", 5)):
        arguments = _model_arguments(device, time)
        with torch.autocast(device, _NARROW, autocast), torch.compiler.set_stance(stance):
            losses = compiled(*arguments), _small_model(*arguments)
        found, expected = (results(lambda *_, x=x: x, arguments) for x in losses)
        assert_all_close(found, expected, torch.float32)


def test_inference_under_autocast_and_the_compiler(device):
    q, k, v = arguments_for("flash_attention", device)
    compiled = torch.compile(
        lambda: ops.flash_attention(q, k, v) * 2, fullgraph=True, backend="aot_eager"
    )
    with torch.inference_mode(), torch.autocast(device, _NARROW):
        found, expected = compiled(), ops.flash_attention(q, k, v) * 2
    assert found.dtype == _NARROW and torch.equal(found, expected)


@pytest.mark.slow
@pytest.mark.parametrize("mode", [None, pytest.param("reduce-overhead", marks=machine.needs_gpu)])
def test_inductor(mode, device):
    compiled = torch.compile(_small_model, fullgraph=True, mode=mode)
    for _ in range(3):  # a graph is warmed, recorded, then replayed
        arguments = _model_arguments(device, 3)
        found = [x.detach().clone() for x in results(compiled, arguments)]
        assert_all_close(found, results(_small_model, arguments), torch.float32)
