"""LoRA against PEFT, `--freeze`, and checkpoints that hold only what is trained."""

import dataclasses
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

import kernels_ref
from gpt2._train.freezing import lora_for
from gpt2.config import TrainConfig
from gpt2.errors import UserError
from gpt2.exporting import export
from gpt2.trainer import Trainer
from tests import machine
from tests.compare import assert_close
from tests.gpt2.builders import (
    BYTES,
    MODERN,
    ON_CPU,
    ON_NUMPY,
    ON_TRITON,
    SMALL,
    gradients_of,
    history,
    model_on,
    random_rows,
    run,
    weights_of,
    write_huggingface,
)
from tests.gpt2.peers import small_model
from tests.internals import logits_of, open_model, parameter_groups, plan_run

pytestmark = [
    pytest.mark.usefixtures("in_an_empty_folder"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning:triton", "ignore::UserWarning:peft"),
]
_TUNE = "--kernels numpy --model ./base --seq-len 16 --steps 4 --checkpoint-every 2 --val-every 2"


def _logits(model, rows):
    source = open_model(model)
    return logits_of(model_on(("numpy", "float32"), source.config, source.weights()), rows)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gpt2", {}),
        ("gpt2", dict(lora_targets=["all"], recompute="block")),
        ("gpt_neox", dict(lora_targets=["all"], recompute="block")),
        ("qwen3", dict(recompute="cheap")),
        ("qwen3", dict(lora_targets=["all"], freeze=["h.0"])),
        pytest.param(
            "gpt2", dict(lora_targets=["all"], kernels="triton"), marks=machine.needs_triton
        ),
        pytest.param(
            "qwen3", dict(kernels="triton"), marks=[machine.needs_triton, pytest.mark.slow]
        ),
    ],
)
def test_a_run_has_pefts_losses_from_the_same_start(family, settings):
    from peft import PeftModel

    base, rows = small_model(family), random_rows(2, 11)
    common = dict(model="./theirs", kernels="numpy", dtype="float32", seq_len=11, batch_size=1)
    config = TrainConfig(**common | settings, lora_rank=4, lora_alpha=12, grad_clip=0, eps=1e-5)
    with Trainer(config) as trainer:
        trainer.step(rows, lr=0)
        export(trainer.save(), "start", format="peft", tokenizer="none")
    steps = 2 if "kernels" in settings else 5
    with Trainer(config) as trainer:
        ours = [trainer.step(rows, lr=0.01)["loss"] for _ in range(steps)]
        export(trainer.save(), "end", format="peft", tokenizer="none")
        merged = _logits(str(trainer.save()), rows)

    theirs, ids = (
        PeftModel.from_pretrained(base, "start", is_trainable=True),
        torch.tensor(rows).long(),
    )
    trained = [x for x in theirs.parameters() if x.requires_grad]
    optimizer = torch.optim.AdamW(trained, 0.01, (0.9, 0.95), 1e-5, weight_decay=0)
    expected = []
    for _ in range(steps):
        optimizer.zero_grad()
        (loss := theirs(ids, labels=ids).loss).backward()
        optimizer.step()
        expected.append(loss.item())
    assert ours == pytest.approx(expected, abs=1e-4)
    assert ours[-1] < ours[0] - 0.01  # a hundred times that tolerance
    np.testing.assert_allclose(merged, theirs(ids).logits.detach(), atol=2e-3)
    np.testing.assert_array_equal(_logits("./end", rows), merged)


def _calls_of_one_pass(config, settings):
    """The name and the arguments of each kernel call in a forward and a backward pass."""
    lora = lora_for(settings, config, open_model("tiny"))
    model = model_on(("numpy", "float32"), config, groups=parameter_groups(settings), lora=lora)
    calls = []
    with pytest.MonkeyPatch.context() as patch:
        for name in set(kernels_ref.__all__) - set(kernels_ref.memory.__all__):
            patch.setattr(
                kernels_ref, name, lambda *a, _name=name, **k: calls.append((_name, a, k))
            )
        gradients_of(model, random_rows(2, 11))
    return calls


def test_adapters_on_one_input_share_their_first_product():
    def products(*targets):
        calls = _calls_of_one_pass(MODERN, TrainConfig(lora_rank=3, lora_targets=targets))
        return sum(name.startswith("linear") for name, _, _ in calls) / MODERN.n_layer

    assert products("q_proj", "k_proj", "v_proj") - products("q_proj") == 2 * 3
    assert products("q_proj", "o_proj") - products("q_proj") == 6


def test_nothing_is_computed_or_kept_for_the_gradient_of_a_frozen_weight():
    calls = _calls_of_one_pass(MODERN, TrainConfig(lora_rank=3, lora_targets=["q_proj", "v_proj"]))
    norms = [(args, options) for name, args, options in calls if name.endswith("norm_backward")]
    assert all(args[1] is None and args[2] is None for args, _ in norms)
    # Only the norms before the adapters write their output again.
    assert sum(options.get("out_NC") is not None for _, options in norms) == MODERN.n_layer
    first, second = (args[0] for name, args, _ in calls if name == "swiglu_forward")
    assert np.shares_memory(first, second)


def _their_adapters(family, **settings):
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    small_model(family)
    base = AutoModelForCausalLM.from_pretrained("theirs")
    model = get_peft_model(base, LoraConfig(r=4, init_lora_weights=False, **settings))
    model.save_pretrained("adapters")
    return model


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gpt2", dict(use_rslora=True)),
        ("gpt_neox", dict(target_modules="all-linear")),
        ("qwen3", dict(target_modules=["q_proj", "up_proj"], layers_to_transform=[1])),
    ],
)
def test_pefts_adapters_open_and_train_on(family, settings):
    theirs, rows = _their_adapters(family, **settings), random_rows(2, 11)
    expected = theirs(torch.tensor(rows).long()).logits.detach()
    assert_close(_logits("./adapters", rows), expected, "float32")

    config = TrainConfig(model="./adapters", kernels="numpy", seq_len=11, lora_rank=4)
    with Trainer(config) as trainer:
        trainer.step(rows, lr=0)
        export(trainer.save(), "again", format="peft", tokenizer="none")
    name = "adapter_model.safetensors"
    np.testing.assert_equal(load_file(f"again/{name}"), load_file(f"adapters/{name}"))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (dict(use_dora=True), "use_dora"),
        (dict(init_lora_weights="pissa"), "init_lora_weights"),
        (dict(peft_type="IA3"), "peft_type = IA3"),
        (dict(r=5), "has shape"),
        (dict(r="4"), "numbers above 0"),
        (dict(base_model_name_or_path="./adapters"), "whole, trained model"),
        (dict(base_model_name_or_path="./gone"), "base_model_name_or_path"),
    ],
)
def test_adapters_that_we_would_compute_wrongly_are_refused(change, cause):
    _their_adapters("gpt2")
    path = Path("adapters/adapter_config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(UserError, match=cause):
        open_model("./adapters")


def test_an_adapter_on_the_head_is_refused():
    _their_adapters("gpt_neox", target_modules=r".*(dense|embed_out|lm_head)")
    with pytest.raises(UserError, match="no adapter on a linear layer of the base"):
        open_model("./adapters")


@pytest.mark.parametrize(
    ("kind", "config", "patterns"),
    [
        *(
            (ON_NUMPY[0].values[0], config, patterns)
            for config in (SMALL, MODERN)
            for patterns in (
                ["wte"],
                ["w?e", "h.0"],
                ["*.weight"],
                ["*.ln_?", "*.attn"],
                ["h", "w*"],
            )
            if (config, patterns) != (MODERN, ["*.weight"])
        ),
        pytest.param(ON_CPU[0].values[0], SMALL, ["wte", "*.bias"], marks=ON_CPU[0].marks),
        pytest.param(ON_TRITON[0].values[0], SMALL, ["wte", "*.bias"], marks=ON_TRITON[0].marks),
    ],
)
def test_freezing_leaves_the_other_gradients_as_they_were(kind, config, patterns):
    rows = random_rows(2, 7)
    _, expected = gradients_of(model_on(ON_NUMPY[0].values[0], config), rows)
    model = model_on(kind, config, groups=parameter_groups(TrainConfig(freeze=patterns)))
    _, gradients = gradients_of(model, rows, passes=2)
    assert 0 < len(gradients) < len(expected)
    for name, gradient in gradients.items():
        assert_close(gradient, expected[name], kind[1], name, slack=4)  # it has met tens of kernels


@pytest.mark.parametrize("flags", ["--lora-rank 2", "--freeze wte h.0"])
def test_a_checkpoint_holds_what_is_trained_and_finds_its_base(flags, capsys):
    Path("project").mkdir()
    write_huggingface(Path("project/base"), model=BYTES)
    assert run(f"{flags} --model project/base --out project/whole", base=_TUNE) == 0
    stored = {
        name for path in Path("project/whole").rglob("*4/*.safetensors") for name in load_file(path)
    }
    assert not any(name.startswith(("wte", "h.0.mlp")) and "lora" not in name for name in stored)
    assert all("lora" in name for name in stored) == ("lora" in flags)
    before, after = weights_of("project/base"), weights_of("project/whole")
    changed = {name for name in before if not np.array_equal(before[name], after[name])}
    assert "h.1.attn.c_attn.weight" in changed and "wte.weight" not in changed

    shutil.move("project", "moved")
    shutil.copytree("moved/whole", "moved/resumed")
    shutil.rmtree("moved/resumed/checkpoints/step_00000004")
    assert run("--resume --out moved/resumed", base="") == 0
    assert history("moved/resumed") == history("moved/whole")
    np.testing.assert_equal(weights_of("moved/resumed"), after)

    write_huggingface(Path("moved/base"), model=BYTES, dtype=np.float16)
    with pytest.raises(UserError, match="its weights have changed"):
        weights_of("moved/whole")
    shutil.rmtree("moved/base")
    assert run("--resume --steps 5 --out moved/whole", base="") == 2
    assert "project/base, but it is not there" in capsys.readouterr().err


def test_a_run_may_be_the_base_of_another_and_a_preset_is_stored_whole():
    assert run("--steps 2 --lora-rank 2 --out first") == 0
    assert run("--model ./first --lora-rank 3 --out second", base=_TUNE) == 0
    assert history("second")[0]["val_loss"] < history("first")[0]["val_loss"]
    np.testing.assert_equal(weights_of("first")["wpe.weight"], weights_of("second")["wpe.weight"])
    with pytest.raises(UserError, match="this model has none"):
        export("./first", "out", format="peft")

    assert run("--model ./second --freeze wte --out third", base=_TUNE) == 0
    expected = weights_of("third")
    for name in ("first", "second"):
        shutil.rmtree(name)
    assert run("--resume --out third", base="") == 0
    np.testing.assert_equal(weights_of("third"), expected)


def test_a_frozen_weight_gets_no_adapter_on_any_of_its_parts():
    config = TrainConfig(
        architecture="llama", n_layer=2, lora_rank=2, freeze="h.0.attn.c_attn.weight"
    )
    assert plan_run(config, dry=True).additions.lora.targets == {
        *(f"h.1.attn.c_attn.{x}" for x in "qkv"),
        *(
            f"h.{n}.{x}"
            for n in "01"
            for x in ("attn.c_proj", "mlp.c_fc.gate", "mlp.c_fc.up", "mlp.c_proj")
        ),
    }


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--freeze h.9", "--freeze h.9 matches no weight"),
        ("--freeze *", "nothing to train"),
        ("--lora-rank 2 --freeze *.attn *.mlp", "nothing would be trained"),
        ("--lora-rank 2 --lora-targets q_proj", "choose among c_attn, c_proj, c_fc, or all"),
        ("--lora-rank 999", "at most the model's width"),
        ("--lora-rank 2 --optimizer muon", "LoRA freezes"),
    ],
)
def test_flags_that_train_nothing_are_refused(flags, cause, capsys):
    assert run(flags) == 2 and cause in capsys.readouterr().err


def test_frozen_weights_take_no_more_than_their_own_16_bits():
    config = TrainConfig(
        model="d48", dtype="bfloat16", lora_rank=8, batch_size=1, recompute="block"
    )
    assert plan_run(config, dry=True).memory.total < 6e9
    memory = plan_run(dataclasses.replace(config, lora_targets="c_attn"), dry=True).memory
    assert memory.parameters + memory.optimizer < 2.03 * 1_557_611_200
