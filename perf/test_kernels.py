"""Each kernel beside PyTorch's ways of doing the same. Outputs must agree before they are timed."""

from functools import partial

import pytest
import torch
import torch._functorch.config
from torch.nn import functional

from perf.baseline import HAS_LIGER
from perf.measure import OURS, Result, is_narrow, on_gpu, rounds_of
from perf.operations import Maker, call

_ROUNDS = 7


@pytest.fixture
def maker(rehearsal):
    torch._functorch.config.donated_buffer = False  # backward is timed many times on one forward
    if rehearsal:
        return Maker(2, 32, 2, 16, 300)
    if not on_gpu():
        return Maker(1, 1024, 12, 64, 50257)
    torch.cuda.empty_cache()
    return Maker(64 if torch.cuda.mem_get_info()[0] > 20e9 else 8, 1024, 12, 64, 50257)


def _peers(formula, eager_only):
    compiled = {} if eager_only else {"compile": torch.compile(formula, dynamic=False)}
    return {"eager": formula, **compiled}


def _assert_agree(ours, theirs, peer):
    for index, (mine, other) in enumerate(zip(ours, theirs, strict=True)):
        error = (mine.float() - other.float()).norm() / other.float().norm()
        assert error < (2e-2 if is_narrow() else 1e-4), f"result {index} differs from {peer}'s"


def _race(race, result, contenders):
    race(result, {name: rounds_of(work) for name, work in contenders.items()}, _ROUNDS)


@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.parametrize("name", ["attention", "layernorm", "gelu", "mlp", "embedding"])
def test_operation(name, direction, maker, race, rehearsal):
    operation, backward = getattr(maker, name)(), direction == "backward"
    operation.forward()
    operation.backward()
    leaves = [tensor.clone().requires_grad_() for tensor in operation.inputs]
    contenders = {OURS: operation.backward if backward else operation.forward}
    # Attention is one library call, which leaves a compiler nothing to fuse.
    peers = _peers(operation.formula, rehearsal or name == "attention")
    for peer, formula in (peers | operation.other_formulas).items():
        outputs = formula(*leaves)
        outputs = [outputs] if torch.is_tensor(outputs) else outputs
        gradients = partial(
            torch.autograd.grad, outputs, leaves, operation.output_gradients, retain_graph=True
        )
        _assert_agree(operation.outputs, outputs, peer)
        if name == "layernorm" and not on_gpu():
            # There PyTorch sums the gain's gradient in bf16, and is 3% off its own fp32 result.
            exact = formula(*(leaf.float() for leaf in leaves))
            expected = torch.autograd.grad(exact, leaves, operation.output_gradients)
        else:
            expected = gradients()
        _assert_agree(operation.gradients, expected, peer)
        contenders[peer] = gradients if backward else partial(formula, *leaves)
    costs = operation.flops[backward], operation.moved_bytes[backward]
    _race(race, Result(f"{name} {direction}", *costs), contenders)


def test_classifier(maker, race, rehearsal):
    """The loss and the logits' gradient, for one chunk of rows."""
    arguments, ours = maker.kernel("cross_entropy")
    logits, losses = arguments.logits_NV.mul_(2), arguments.losses_N
    logits[:, arguments.vocab_size :] = -1e4  # so that the peers need no mask
    theirs, ids = logits.clone(), arguments.targets_N.long()
    ours()
    formulas = _peers(
        lambda x: functional.cross_entropy(x.float(), ids, reduction="sum"), rehearsal
    )
    if HAS_LIGER and on_gpu():  # last, because it too overwrites its logits
        from liger_kernel.transformers.functional import liger_cross_entropy

        formulas["liger"] = lambda x: liger_cross_entropy(x, ids, reduction="sum")

    def loss_and_gradient(formula):
        leaf = theirs.detach().requires_grad_()
        return (loss := formula(leaf)), torch.autograd.grad(loss, leaf)[0]

    contenders = {peer: partial(loss_and_gradient, formula) for peer, formula in formulas.items()}
    for peer, work in contenders.items():
        _assert_agree([losses.sum(), logits], work(), peer)
    _race(race, Result("classifier", moved_bytes=2 * logits.nbytes), {OURS: ours, **contenders})


def test_adamw(maker, race):
    """Norm, clip and update of one large tensor. Only ours also writes the 16-bit weights."""
    arguments, _ = maker.kernel("adamw_update")
    master, grads, plan = arguments.master_N, arguments.grads_N, arguments.plan_3
    rounded, partials = arguments.rounded_N if is_narrow() else None, master.new_zeros(1024)
    for first_step in (arguments.m_N, arguments.v_N):
        first_step.zero_()
    arguments.lr_1.fill_(0.5)
    squares, norm, loss, one = *(master.new_zeros(1) for _ in range(3)), master.new_ones(1)
    betas = {"beta1": arguments.beta1, "beta2": arguments.beta2}
    calls = [
        call("sum_squares", partials, grads),
        call("total", squares, partials),
        call("plan_update", plan, norm, loss.int(), squares, loss, one, max_norm=1, **betas),
        call("adamw_update", **vars(arguments) | {"rounded_N": rounded}),
    ]
    parameter = master.clone().requires_grad_()
    parameter.grad = grads.clone()
    optimizer = torch.optim.AdamW([parameter], 0.5, (0.9, 0.95), weight_decay=0.1, fused=True)

    def fused():
        torch.nn.utils.clip_grad_norm_([parameter], 1.0, foreach=True)
        optimizer.step()

    contenders = {OURS: lambda: [each() for each in calls], "fused": fused}
    for work in contenders.values():
        work()
    _assert_agree([master], [parameter.detach()], "fused")
    moved = 8 * master.nbytes + (0 if rounded is None else rounded.nbytes)
    _race(race, Result("adamw with clipping", moved_bytes=moved), contenders)
