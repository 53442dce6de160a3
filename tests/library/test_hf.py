"""A patched model of transformers gives what it gave before."""

import copy
import inspect
import pickle
from pathlib import Path

import pytest
import torch

from kernels_triton import hf, ops
from tests.compare import assert_close
from tests.gpt2.peers import small_model

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")
every_family = pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "llama", "qwen2", "qwen3"])
two_families = pytest.mark.parametrize("family", ["gpt2", "qwen3"])
on_twins = pytest.mark.parametrize("device", ["on_twins"], indirect=True)
_DEEP = 4  # a gradient has passed through tens of kernels, each of which rounds
_IDS = torch.randint(2, 67, (2, 9), generator=torch.Generator().manual_seed(0))
_POSITIONS = torch.tensor([[0, 1, 2, 0, 1, 2, 3, 4, 5], [0, 1, 2, 3, 4, 5, 6, 0, 1]])


def _both(family, device, **settings):
    if "gpt" not in family:
        settings |= dict(num_attention_heads=4, num_key_value_heads=2)
    plain = small_model(family, attn_implementation="sdpa", **settings).to(device).train()
    patched = copy.deepcopy(plain)
    assert hf.patch(patched).left == {}
    return plain, patched


def _results(model, device, **inputs):
    inputs = dict(input_ids=_IDS, labels=_IDS) | inputs
    model.zero_grad()
    loss = model(**{k: x.to(device) if torch.is_tensor(x) else x for k, x in inputs.items()}).loss
    loss.backward()
    gradients = [x.grad.flatten() for x in model.parameters() if x.requires_grad]
    return loss.detach().cpu(), torch.cat(gradients).float().cpu()


def _assert_alike(plain, patched, device, dtype="float32", **inputs):
    found, expected = (_results(model, device, **inputs) for model in (patched, plain))
    assert found[0].dtype == expected[0].dtype
    for ours, theirs in zip(found, expected, strict=True):
        assert_close(ours, theirs, dtype, slack=_DEEP)


@pytest.fixture
def calls(monkeypatch):
    """The names of our operators, as they are called."""
    names = []
    for name in ops.__all__:
        plain = getattr(ops, name)
        monkeypatch.setattr(
            ops, name, lambda *a, n=name, f=plain, **k: names.append(n) or f(*a, **k)
        )
    return names


@every_family
def test_loss_gradients_and_generated_text(family, device, calls):
    plain, patched = _both(family, device)
    _assert_alike(plain, patched, device)
    own = {"layer_norm", "gelu"} if "gpt" in family else {"rms_norm", "swiglu"}
    assert set(calls) == own | {"flash_attention", "linear_cross_entropy"}

    options = dict(max_new_tokens=4, do_sample=False, pad_token_id=0, eos_token_id=None)
    prompts = _IDS[:, :4].to(device)
    ours, theirs = (model.eval().generate(prompts, **options) for model in (patched, plain))
    assert ours.equal(theirs) and ours.shape == (2, 8)


@two_families
def test_packed_rows_stay_on_our_kernel(family, device, calls):
    plain, patched = _both(family, device)
    _assert_alike(plain, patched, device, position_ids=_POSITIONS, use_cache=False)
    assert calls.count("flash_attention") == 2


@on_twins
@two_families
def test_padding_checkpointing_and_a_static_cache(family, device):
    plain, patched = _both(family, device)
    padding = torch.tensor([[0, 0] + [1] * 7, [1] * 6 + [0] * 3])
    _assert_alike(plain, patched, device, attention_mask=padding)
    _assert_alike(
        plain, patched, device, labels=_IDS.where(padding > 0, -100), num_items_in_batch=40
    )
    for model in (plain, patched):
        model.gradient_checkpointing_enable()
    _assert_alike(plain, patched, device, position_ids=_POSITIONS)

    options = dict(max_new_tokens=4, do_sample=False, pad_token_id=0, disable_compile=True)
    for more in (dict(attention_mask=padding[:, :5]), dict(cache_implementation="static")):
        ours, theirs = (x.eval().generate(_IDS[:, :5], **options, **more) for x in (patched, plain))
        assert ours.equal(theirs)


@on_twins
@two_families
def test_16_bits_and_autocast(family, device):
    plain, patched = _both(family, device)
    with torch.autocast(device, torch.bfloat16):
        _assert_alike(plain, patched, device, "bfloat16")
    _assert_alike(plain.bfloat16(), patched.bfloat16(), device, "bfloat16")


@pytest.mark.slow
@on_twins
@two_families
def test_the_compiler_takes_it_as_one_graph(family, device):
    plain, patched = _both(family, device)
    compiled = torch.compile(patched, fullgraph=True, backend="aot_eager")
    _assert_alike(plain, compiled, device, position_ids=_POSITIONS, use_cache=False)


@on_twins
@pytest.mark.parametrize("with_lora", [False, True])
def test_trainer_with_accumulation_and_peft(with_lora, device, calls):
    from peft import LoraConfig, get_peft_model
    from transformers import Trainer, TrainingArguments

    def trained(patches):
        model = small_model("qwen3", attn_implementation="sdpa")
        if with_lora:
            model = get_peft_model(
                model, LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
            )
        if patches:
            hf.patch(model)
        rows = [
            {
                "input_ids": _IDS[n % 2],
                "labels": _IDS[n % 2].where(torch.arange(9) > n, -100),
                "id": "x",
            }
            for n in range(6)
        ]
        arguments = TrainingArguments(
            "out", per_device_train_batch_size=1, gradient_accumulation_steps=2, num_train_epochs=1,
            learning_rate=0.01, logging_steps=1, report_to=[], save_strategy="no", use_cpu=True,
        )  # fmt: skip
        (trainer := Trainer(model, arguments, train_dataset=rows)).train()
        return [x[key] for x in trainer.state.log_history[:3] for key in ("loss", "grad_norm")]

    assert trained(True) == pytest.approx(trained(False), rel=1e-3)
    assert calls.count("linear_cross_entropy") == 6


@on_twins
def test_only_that_model_changes_and_it_saves_as_before(device, calls):
    plain = small_model("llama", attn_implementation="sdpa")
    other = type(plain)(plain.config)
    before, signature = copy.deepcopy(plain.state_dict()), inspect.signature(plain.forward)
    assert str(hf.patch(plain)) == str(hf.patch(plain))
    assert str(hf.patch(plain)).startswith(
        "Replaced attention (2), norms (5), activation (2), head"
    )
    other(_IDS, labels=_IDS)
    assert calls == [] and inspect.signature(plain.forward) == signature
    torch.testing.assert_close(plain.state_dict(), before, rtol=0, atol=0)
    plain.save_pretrained("patched")
    assert Path("patched/config.json").read_text() == Path("theirs/config.json").read_text()

    for same in (copy.deepcopy(plain), pickle.loads(pickle.dumps(plain))):
        assert same.train()(_IDS, labels=_IDS).logits is None
        assert same.eval()(_IDS, labels=_IDS).logits.shape == (2, 9, 67)


def test_what_cannot_be_served_is_left_and_reported():
    model = small_model("gpt2", activation_function="relu")
    model.loss_function = lambda *args, **kwargs: torch.zeros(())
    report = hf.patch(model)
    assert report.replaced == {"norms": 5} and len(report.left) == 3 and "eager" in str(report)
    with pytest.raises(TypeError, match="not Linear"):
        hf.patch(torch.nn.Linear(2, 2))


@on_twins
def test_dropout_draws_the_same_masks_under_checkpointing(device):
    _, patched = _both("gpt2", device, attn_pdrop=0.5)
    results = []
    for _ in range(2):
        torch.manual_seed(1)
        results.append(_results(patched, device))
        patched.gradient_checkpointing_enable()
    assert_close(results[1][1], results[0][1], "float32")
    assert _results(patched, device)[0] != results[0][0]
