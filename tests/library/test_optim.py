"""The optimizers take the place of PyTorch's."""

import copy
import io
import math

import pytest
import torch

from kernels_triton import optim
from tests import machine
from tests.gpt2.parallel.jobs import Job
from tests.library.peers import assert_all_close

both = pytest.mark.parametrize("kind", [optim.AdamW, optim.Lamb])


class PlainLamb(torch.optim.Optimizer):
    """The formula in docs/neox.md."""

    def __init__(self, params, lr, weight_decay, betas=(0.9, 0.999), eps=1e-8, maximize=False):
        settings = dict(lr=lr, weight_decay=weight_decay, betas=betas, eps=eps, maximize=maximize)
        super().__init__(params, settings)

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            beta1, beta2 = group["betas"]
            for w in (w for w in group["params"] if w.grad is not None):
                t, m, v = self.state.get(w, (0, 0, 0))
                g = -w.grad if group["maximize"] else w.grad
                t, m, v = t + 1, beta1 * m + (1 - beta1) * g, beta2 * v + (1 - beta2) * g * g
                u = m / (v.sqrt() + group["eps"]) + group["weight_decay"] * w
                ratio = (w.norm() / u.norm()).clamp(0.01, 10)
                w -= group["lr"] * math.sqrt(1 - beta2**t) / (1 - beta1**t) * ratio * u
                self.state[w] = t, m, v


def parameters_on(device, dtype=torch.float32):
    """A matrix, a transposed one, a scalar, and a vector. All are exact in 16 bits."""
    generator = torch.Generator().manual_seed(0)
    shapes = (33, 40), (5, 7), (), (9,)
    tensors = [torch.randint(1, 128, shape, generator=generator) / 64 for shape in shapes]
    tensors[1] = tensors[1].T
    return [torch.nn.Parameter(x.to(device, dtype)) for x in tensors]


def optimizer_for(kind, parameters):
    others = {"lr": 0.03, "weight_decay": 0.0, "betas": (0.5, 0.9), "eps": 0.1, "maximize": True}
    groups = [{"params": parameters[:2]}, {"params": parameters[2:], **others}]
    return kind(groups, lr=0.1, weight_decay=0.2)


def take_steps(optimizer, steps):
    """The last parameter has no gradient in step 1, and so falls behind."""
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        for p in parameters:
            p.grad = (torch.randint(-64, 64, p.shape, generator=generator) / 16).to(p)
        if step == 1:
            parameters[-1].grad = None
        before = [None if p.grad is None else p.grad.clone() for p in parameters]
        optimizer.step()
        assert all(g is None or p.grad.equal(g) for p, g in zip(parameters, before, strict=True))
        optimizer.param_groups[0]["lr"] *= 0.7
    return parameters


@pytest.mark.parametrize("dtype", machine.DTYPES)
@pytest.mark.parametrize(
    ("kind", "peer"), [(optim.AdamW, torch.optim.AdamW), (optim.Lamb, PlainLamb)]
)
def test_steps_with_groups(kind, peer, dtype, device):
    optimizer = optimizer_for(kind, parameters_on(device, getattr(torch, dtype)))
    found = take_steps(optimizer, range(4))
    masters = [optimizer.state[p].get("master", p) for p in found]
    expected = take_steps(optimizer_for(peer, parameters_on("cpu", torch.float64)), range(4))
    assert_all_close(masters, expected, torch.float32)
    assert all(p.equal(master.to(p.dtype)) for p, master in zip(found, masters, strict=True))


@pytest.mark.parametrize("kind", [optim.AdamW, optim.Lamb])
def test_one_launch_takes_whole_blocks_odd_ends_and_any_alignment(kind, device):
    peer = torch.optim.AdamW if kind is optim.AdamW else PlainLamb
    flat, sizes = torch.randn(20_000, device=device), [8192, 0, 4099, 4100, 3609]
    ours = [torch.nn.Parameter(x) for x in flat.clone().split(sizes)]
    theirs = [torch.nn.Parameter(x.cpu().double()) for x in flat.split(sizes)]
    found, expected = (
        take_steps(optimizer_for(*x), range(3)) for x in ((kind, ours), (peer, theirs))
    )
    assert_all_close(found, expected, torch.float32)


def test_state_that_the_caller_replaces_is_used(device):
    optimizer = optim.AdamW(parameters_on(device), betas=(0.5, 0.9))
    weight = take_steps(optimizer, range(1))[0]
    optimizer.state[weight] |= {"exp_avg": torch.full_like(weight, 8), "step": 6}
    optimizer.step()
    assert optimizer.state[weight]["step"] == 7
    assert torch.allclose(optimizer.state[weight]["exp_avg"], 4 + weight.grad / 2)
    copy.deepcopy(optimizer).step()
    assert optimizer.state[weight]["step"] == 7


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("options", [{}, dict(nesterov=False, adjust_lr_fn="match_rms_adamw")])
def test_muon_is_pytorchs(options, dtype, device):
    def changes(kind, dtype):
        generator = torch.Generator().manual_seed(0)
        start = [
            torch.randint(64, x, generator=generator) / 64 for x in [(24, 9), (9, 16), (24, 9)]
        ]
        weights = [torch.nn.Parameter(x.to(device, dtype, copy=True)) for x in start]
        take_steps(first := kind(weights, lr=0.1, **options), range(2))
        (second := optim.Muon(weights)).load_state_dict(through_a_file(first.state_dict()))
        take_steps(second, range(2, 3))
        return [x.detach().cpu() - before for x, before in zip(weights, start, strict=True)]

    for ours, theirs in zip(
        changes(optim.Muon, dtype), changes(torch.optim.Muon, torch.float32), strict=True
    ):
        assert (ours - theirs).norm() < 0.03 * theirs.norm()  # theirs iterates 5 times in bf16
    with pytest.raises(ValueError, match="only matrices"):
        optim.Muon(parameters_on(device))


@machine.needs_gpu
@pytest.mark.parametrize("kind", [optim.AdamW, optim.Lamb, optim.Muon])
def test_a_captured_step_is_the_plain_one(kind):
    first, second = ([parameters_on("cuda")[0]] for _ in range(2))
    plain, captured = kind(first), kind(second)
    for optimizer in (plain, captured):
        take_steps(optimizer, range(1))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured.step()
    for _ in range(3):
        plain.step()
        graph.replay()
    assert first[0].equal(second[0])


_WRAPPED = """
import copy, pytest, torch, torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from kernels_triton import optim

dist.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(6, 7), torch.nn.Tanh(), torch.nn.Linear(7, 1))
x = torch.randn(4, 6)
mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
wrappers = [lambda x: fully_shard(x, mesh=mesh), torch.nn.parallel.DistributedDataParallel]

def trained(model, kind, rows):
    taken = [x for x in model.parameters() if x.ndim == 2 or kind is not optim.Muon]
    optimizer = kind(taken, lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        model(rows).square().mean().backward()
        optimizer.step()
        optimizer.load_state_dict(optimizer.state_dict())
    return [x.full_tensor() if hasattr(x, "full_tensor") else x for x in model.parameters()]

for kind in (optim.AdamW, optim.Lamb, optim.Muon):
    for wrap in wrappers:
        found = trained(wrap(copy.deepcopy(model)), kind, x[dist.get_rank() :: 2])
        torch.testing.assert_close(found, trained(copy.deepcopy(model), kind, x), rtol=0, atol=1e-5)

whole = optim.AdamW(model.parameters())
model(x).sum().backward()
whole.step()
(sharded := wrappers[0](copy.deepcopy(model)))(x).sum().backward()
(optimizer := optim.AdamW(sharded.parameters())).load_state_dict(whole.state_dict())
with pytest.raises(ValueError, match="not divided among the ranks"):
    optimizer.step()
dist.destroy_process_group()
"""


@pytest.mark.slow
@pytest.mark.parametrize("interprets", ["0", pytest.param("1", marks=machine.needs_triton)])
def test_ddp_and_fsdp2_give_the_weights_of_one_process(interprets, monkeypatch):
    """Of the last layer, one rank has no rows."""
    monkeypatch.setenv("TRITON_INTERPRET", interprets)
    with Job(2, ["-c", _WRAPPED]) as job:
        assert job.statuses() == [0, 0], job.printed(0) + job.printed(1)


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), map_location="cpu", weights_only=True)


@both
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_loaded_state_goes_on_bit_for_bit(kind, dtype, device):
    first = optimizer_for(kind, parameters := parameters_on(device, dtype))
    take_steps(first, range(2))
    second = optimizer_for(kind, copy.deepcopy(parameters))
    second.load_state_dict(through_a_file(first.state_dict()))
    pairs = zip(take_steps(first, range(2, 4)), take_steps(second, range(2, 4)), strict=True)
    assert all(torch.equal(*pair) for pair in pairs)


@pytest.mark.parametrize("order", [1, -1])
def test_adamw_and_pytorchs_load_each_others_state(order, device):
    earlier, later = (optim.AdamW, torch.optim.AdamW)[::order]
    first = optimizer_for(earlier, parameters := parameters_on(device))
    take_steps(first, range(2))
    second = optimizer_for(later, copy.deepcopy(parameters))
    second.load_state_dict(through_a_file(first.state_dict()))
    found, expected = (take_steps(each, range(2, 4)) for each in (second, first))
    assert_all_close(found, expected, torch.float32)


def test_a_16_bit_weight_gathers_small_updates_and_obeys_its_owner(device):
    weight = torch.nn.Parameter(torch.ones(2, device=device, dtype=torch.float16))
    optimizer = optim.AdamW([weight], lr=2**-13, weight_decay=0)
    weight.grad = torch.ones_like(weight)
    for step in range(4):
        if step == 3:
            weight.data[1] = 5
        optimizer.step()
    assert weight.tolist() == [1 - 2**-11, 5]


def test_closures_schedulers_scalers_and_a_rate_in_a_tensor(device):
    def trained(kind):
        (weight, *_), scaler = parameters_on(device), torch.amp.GradScaler(device)
        optimizer = kind([weight], lr=torch.tensor(0.1), fused=False)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9)

        def closure():
            (loss := weight.square().sum()).backward()
            return loss

        losses = [optimizer.step(closure)]
        for factor in (1.0, math.inf, 1.0):
            scheduler.step()
            optimizer.zero_grad()
            scaler.scale(weight.square().sum() * factor).backward()
            scaler.step(optimizer)
            scaler.update()
        return [weight, *losses]

    assert_all_close(trained(optim.AdamW), trained(torch.optim.AdamW), torch.float32)


@both
def test_a_scheduler_may_round_the_rate_to_below_zero(kind):
    optimizer = kind(parameters_on("cpu"))
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 0.1, 0.0, 4)
    for _ in range(5):
        optimizer.step()
        scheduler.step()
    assert optimizer.param_groups[0]["lr"] < 0
    optimizer.load_state_dict(optimizer.state_dict())


def test_steps_are_counted_under_a_16_bit_default_type():
    optimizer = optim.AdamW(parameters_on("cpu"))
    weight = take_steps(optimizer, range(1))[0]
    optimizer.state[weight]["step"].fill_(256)
    torch.set_default_dtype(torch.bfloat16)
    try:
        optimizer.step()
    finally:
        torch.set_default_dtype(torch.float32)
    assert optimizer.state[weight]["step"].item() == 257


def test_what_hooks_load_holds():
    optimizer = optim.AdamW(parameters_on("cpu", torch.float16))
    weight = take_steps(optimizer, range(1))[0]

    def before(_, saved):
        saved = copy.deepcopy(saved)
        saved["state"][0]["exp_avg"].fill_(1 + 2**-20)
        return saved

    optimizer.register_load_state_dict_pre_hook(before)
    optimizer.register_load_state_dict_post_hook(lambda o: o.state[weight]["exp_avg_sq"].zero_())
    optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
    state = optimizer.state[weight]
    assert state["exp_avg"].unique().tolist() == [1 + 2**-20] and not state["exp_avg_sq"].any()


@both
def test_another_models_state_is_refused_before_anything_changes(kind):
    optimizer = kind(parameters_on("cpu"))
    parameters = take_steps(optimizer, range(1))
    optimizer.state[parameters[1]]["exp_avg"] = torch.zeros(5, 7)
    before = parameters[0].clone()
    with pytest.raises(ValueError, match=r"exp_avg is \(5, 7\), but its parameter is \(7, 5\)"):
        optimizer.step()
    assert parameters[0].equal(before)


@both
def test_autograd_sees_that_a_step_changed_the_weights(kind, device):
    weight = parameters_on(device)[0]
    (loss := weight.square().sum()).backward(retain_graph=True)
    kind([weight]).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (optim.AdamW, {"lr": -1}), (optim.AdamW, {"betas": (0.9, 1)}), (optim.Lamb, {"eps": 0}),
        (optim.AdamW, {"amsgrad": True}), (optim.Lamb, {"weight_decay": math.nan}),
        (optim.AdamW, {"lr": torch.tensor(-1.0)}), (optim.Lamb, {"lr": torch.ones(2)}),
    ],
)  # fmt: skip
def test_a_bad_setting_is_named(kind, settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        kind([{"params": parameters_on("cpu"), **settings}])


@both
def test_a_sparse_gradient_is_refused_before_anything_changes(kind):
    parameters = parameters_on("cpu")
    parameters[0].grad = torch.ones(33, 40)
    parameters[3].grad = torch.ones(9).to_sparse()
    with pytest.raises(TypeError, match="sparse"):
        kind(parameters).step()
    assert parameters[0].equal(parameters_on("cpu")[0])
