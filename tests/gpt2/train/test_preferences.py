"""DPO, from the command: beside autograd and TRL, across a resume, and exported."""

import dataclasses
import json
import math
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from gpt2._data.batch import IGNORED
from gpt2._data.chat.example_files import Example
from gpt2._data.chat.packing import PackedRows, batch_of
from gpt2._train.preferences import PreferenceLoss
from gpt2.config import TrainConfig
from gpt2.evaluation import evaluate
from gpt2.exporting import export
from tests import machine, oracle
from tests.compare import assert_close
from tests.gpt2.builders import (
    ON_CPU,
    ON_NUMPY,
    ON_TRITON,
    SMALL,
    history,
    model_on,
    read_metrics,
    run,
    step_of,
    weights_of,
)
from tests.gpt2.inference.builders import CHATML, saved_llama, write_records
from tests.gpt2.tokenizer.builders import LINES

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")

_DPO = "--kernels numpy --model ./model --data data.jsonl --sample-every 0"
_DEEP = 4  # a gradient has passed through tens of kernels, each of which rounds


def _pairs(count=40):
    return [
        {"prompt": line[:20], "chosen": "blue kite" + "!" * (n % 3), "rejected": line[20:35] + "."}
        for n, line in enumerate(LINES[:count])
    ]


def _random_pair(rng, number):
    prompt, sides = rng.integers(0, SMALL.vocab_size, rng.integers(1, 5)), []
    for _ in range(2):
        ids = np.append(prompt, rng.integers(0, SMALL.vocab_size, rng.integers(1, 9)))
        is_scored = np.arange(len(ids)) >= len(prompt)
        sides.append(Example(ids, is_scored, len(prompt), slice(len(prompt), len(ids)), ""))
    return dataclasses.replace(sides[0], rejected=sides[1], number=number)


@pytest.mark.parametrize("kind", [*ON_NUMPY, *ON_CPU, *ON_TRITON])
def test_packed_and_accumulated_gradients_are_those_of_autograd(kind):
    """The rows are longer than the model's context, as two answers may be."""
    rng, model, dtype = np.random.default_rng(0), model_on(kind, row_growth=2), kind[1]
    pairs = [_random_pair(rng, number) for number in range(1, 10)]
    packed = PackedRows(pairs, 30, seed=0)
    batch = batch_of(packed.rows(0, len(packed)))
    assert 2 < len(batch) < len(pairs) and {0, 2} <= {pair.shared for pair in pairs}

    weights = oracle.leaves(model.parameters.weights())

    def log_probability(side):
        count, scored = side.is_scored.sum(), side.is_scored[None, 1:]
        return -count * oracle.loss(weights, side.ids[None], SMALL, scored)

    preferences = torch.stack([log_probability(x) - log_probability(x.rejected) for x in pairs])
    loss = PreferenceLoss(0.3, len(pairs))
    loss.references[:] = preferences.detach().numpy() + rng.normal(0, 3, len(pairs))
    margins = preferences - torch.tensor(loss.references)
    expected = -torch.nn.functional.logsigmoid(0.3 * margins).mean()
    expected.backward()

    step = step_of(model, TrainConfig(grad_clip=0), batch_size=2, seq_len=30)
    if step.optimizer.scales_loss:
        step.optimizer.set_loss_scale(64)
    scale = model.kernels.download(step.optimizer.status.loss_scale_1).item()
    step.run(batch, 0.0, loss)
    found = model.kernels.download(step.optimizer.status.loss_and_grad_norm_2)[0]
    assert_close(found, expected.item(), dtype, slack=_DEEP)
    for name, gradient in model.parameters.gradients().items():
        assert_close(gradient / scale, weights[name].grad, dtype, name, slack=_DEEP)
    assert (batch.targets_BT[batch.pairs_BT == 0] == IGNORED).all()


@pytest.mark.slow
@pytest.mark.parametrize("lora", [False, True], ids=["in full", "LoRA"])
def test_the_losses_follow_those_of_trl(lora):
    trl, peft, datasets = map(pytest.importorskip, ("trl", "peft", "datasets"))
    # TRL would also score a line break after the end token, which no model gets to write.
    model, words = saved_llama(CHATML.replace("{{ '\\n' }}{% endfor", "{% endfor"))
    chats = [
        {
            key: [{"role": "user" if key == "prompt" else "assistant", "content": text}]
            for key, text in pair.items()
        }
        for pair in _pairs(6)
    ]
    write_records(chats)  # they fill two rows, so each step is an epoch
    flags = "--val-every 0 --seq-len 64"
    flags += " --batch-size 1 --total-batch-size 128 --steps 6 --dpo-beta 0.2 --warmup-steps 0"
    flags += " --lr-schedule constant --weight-decay 0 --beta2 0.999 --eps 1e-6 --grad-clip 1"
    flags += " --lr 3e-3 --lora-rank 4" if lora else " --lr 1e-4"
    assert run(f"{flags} --out ours", base=_DPO) == 0
    if lora:  # their adapters start as ours did
        assert run(f"{flags} --steps 1 --lr 0 --out start", base=_DPO) == 0
        export("start", "adapter", format="peft")
        model = peft.PeftModel.from_pretrained(model, "adapter", is_trainable=True)

    words.pad_token = words.eos_token
    settings = trl.DPOConfig(
        "theirs", per_device_train_batch_size=6, max_steps=6, beta=0.2, adam_epsilon=1e-6,
        learning_rate=3e-3 if lora else 1e-4, lr_scheduler_type="constant", logging_steps=1,
        precompute_ref_log_probs=True, use_cpu=True, bf16=False, save_strategy="no", report_to=[],
    )  # fmt: skip
    data = datasets.Dataset.from_list(chats)
    trainer = trl.DPOTrainer(model, args=settings, train_dataset=data, processing_class=words)
    trainer.train()
    theirs, ours = trainer.state.log_history[:6], history("ours")
    assert ours[-1]["loss"] < 0.8 * ours[0]["loss"]
    for key in ("loss", "grad_norm"):
        assert [x[key] for x in ours] == pytest.approx([x[key] for x in theirs], rel=1e-3)


_SHORT = "--seq-len 64 --batch-size 1 --total-batch-size 128 --lr 1e-3 --val-every 3"
_SHORT += " --checkpoint-every 3 --lr-schedule constant --warmup-steps 0"


@pytest.mark.parametrize(
    "flags", ["", "--lora-rank 2", "--model ./first --lora-rank 2 --frozen-dtype int4"]
)
def test_a_run_resumes_bit_for_bit_and_may_be_made_longer(flags):
    saved_llama(), write_records(_pairs())
    if "./first" in flags:
        assert run(f"{_SHORT} --lora-rank 2 --steps 3 --out first", base=_DPO) == 0
    assert run(f"{_SHORT} {flags} --steps 6 --out whole", base=_DPO) == 0
    assert history("whole")[1]["loss"] == pytest.approx(math.log(2), abs=1e-6)
    shutil.copytree("whole", "parts")
    shutil.rmtree("parts/checkpoints/step_00000006")
    assert run("--resume --out parts", base="") == 0
    # This one meets pairs that its first start had no need to score.
    assert run(f"{_SHORT} {flags} --steps 3 --out longer", base=_DPO) == 0
    assert run("--resume --steps 6 --out longer", base="") == 0
    for name in ("parts", "longer"):
        assert history(name) == history("whole")
        np.testing.assert_equal(weights_of(name), weights_of("whole"))


def test_the_starting_model_is_needed_again_only_for_new_pairs(capsys):
    saved_llama(), write_records(_pairs(80))
    assert run(f"{_SHORT} --steps 6 --out run", base=_DPO) == 0
    shutil.rmtree("run/checkpoints/step_00000006")
    shutil.move("model", "elsewhere")
    assert run("--resume --out run", base="") == 0
    assert run("--resume --dpo-beta 0.01 --out run", base="") == 2
    assert "--dpo-beta" in capsys.readouterr().err
    assert run("--resume --steps 9 --out run", base="") == 2
    assert "pairs that its starting model has not scored" in capsys.readouterr().err
    assert run("--resume --steps 9 --base-model ./elsewhere --out run", base="") == 0


@pytest.mark.parametrize(
    "flags", machine.slow_but(["--lora-rank 4 --lr 0.03"], ["--lora-rank 4 --lr 0.03", "--lr 3e-3"])
)
def test_the_export_prefers_the_chosen_answers_in_transformers(flags, capsys):
    import transformers

    before, words = saved_llama()
    write_records(x | {"chosen": "QZX", "rejected": "JK"} for x in _pairs(60))
    assert run(f"{flags} --steps 30 --batch-size 2 --out run", base=_DPO) == 0
    printed = "".join(capsys.readouterr())
    assert "[[JK<|im_end|>]]" in printed.partition("rejected:")[2]
    assert "with an accuracy of 100.0%" in printed
    assert read_metrics(Path("run"), "val_accuracy")[0] == 0.5
    assert re.search(r"gained \d+\.\d+ \+- .* which is more than chance", printed)
    assert json.loads(Path("run/settings.json").read_text())["dpo_beta"] == 0.1
    export("run", "exported")

    def share_preferred(model):
        def log_probability(pair, key):
            question = [{"role": "user", "content": pair["prompt"]}]
            chat = [*question, {"role": "assistant", "content": pair[key]}]
            ids = words.apply_chat_template(chat, return_tensors="pt")["input_ids"][:, :-1]
            return -model(ids, labels=ids).loss.item() * (ids.shape[1] - 1)

        pairs = map(json.loads, Path("data.jsonl").read_text().splitlines())
        return np.mean(
            [log_probability(x, "chosen") > log_probability(x, "rejected") for x in pairs]
        )

    after = transformers.AutoModelForCausalLM.from_pretrained("exported")
    assert share_preferred(before) < 0.2 and share_preferred(after) > 0.8
    scores = evaluate("run", data="data.jsonl", kernels="numpy")
    assert max(x["chosen_is_likelier"] for x in scores.values()) > 0.8


def test_a_model_that_has_not_moved_ties_on_every_pair_and_says_so(capsys):
    saved_llama()
    write_records(_pairs(60))
    assert run("--lr 0 --steps 2 --out run", base=_DPO) == 0
    assert read_metrics(Path("run"), "val_accuracy")[2] == 0.5
    assert "which may be chance" in capsys.readouterr().err
