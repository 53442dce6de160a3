"""`Trainer` for research: weights, losses of one's own, scoring, sampling, and the examples."""

import functools
import re
import runpy
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn import functional

from gpt2._formats.sources import open_model
from gpt2._inference.loaded_model import Writer
from gpt2._model.transformer import specs
from gpt2.config import TrainConfig
from gpt2.errors import UserError
from gpt2.sampling import Sampler
from gpt2.trainer import Trainer
from tests import machine, oracle
from tests.compare import assert_close
from tests.gpt2.builders import ON_CPU, ON_TRITON, SMALL, lively_weights, random_rows, weights_of
from tests.gpt2.inference.builders import saved_llama
from tests.gpt2.peers import their_gradients
from tests.gpt2.run.test_own_loop import some_targets, trainer_with

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")

_DEEP = 4  # a gradient has passed through tens of kernels, each of which rounds
_every_backend = pytest.mark.parametrize("kind", [("numpy", "float32"), *ON_CPU, *ON_TRITON])


@functools.cache
def example(name):
    return SimpleNamespace(**runpy.run_path(machine.ROOT / f"examples/{name}.py"))


def _lively(kind=("numpy", "float32"), config=SMALL, **settings):
    sizes = dict(vocab_size=config.vocab_size, kernels=kind[0], dtype=kind[1])
    trainer = trainer_with(**sizes | settings)
    trainer.set_weights({spec.name: lively_weights(spec) for spec in specs(config)})
    return trainer


def _logits_and_losses(weights, rows, config=SMALL):
    rows = torch.tensor(rows).long()
    logits = oracle.logits(weights, rows[:, :-1], config)
    return logits, functional.cross_entropy(logits.mT, rows[:, 1:], reduction="none")


def _assert_gradients(trainer, loss, weights, dtype="float32"):
    loss.backward()
    for name, gradient in trainer.gradients().items():
        assert_close(gradient, weights[name].grad, dtype, name, slack=_DEEP)


@_every_backend
@pytest.mark.parametrize("scored", [np.ones((5, 7), bool), some_targets(5)], ids=["all", "masked"])
def test_weights_multiply_each_targets_loss(kind, scored):
    rows, factors = random_rows(5, 7), np.random.default_rng(0).integers(-1, 4, (5, 7)) / 4
    with _lively(kind) as trainer:
        weights = oracle.leaves(trainer.weights())
        losses = _logits_and_losses(weights, rows)[1]
        expected = (losses * torch.tensor(factors))[scored].mean()
        assert_close(trainer.logprobs(rows), -losses.detach(), kind[1], slack=_DEEP)
        assert_close(trainer.loss(rows, scored=scored, weights=factors), expected.item(), kind[1])
        found = trainer.step(rows, scored=scored, weights=factors, lr=0)["loss"]
        assert_close(found, expected.item(), kind[1])
        _assert_gradients(trainer, expected, weights, kind[1])
        assert_close(trainer.step(rows)["loss"], losses.mean().item(), kind[1])  # they do not stay


@_every_backend
def test_the_z_loss_has_autograds_gradients(kind):
    rows, scored, z_loss = random_rows(5, 7), some_targets(5), example("z_loss")
    with _lively(kind) as trainer:
        weights = oracle.leaves(trainer.weights())
        logits, losses = _logits_and_losses(weights, rows)
        expected = (losses + z_loss.STRENGTH * logits.logsumexp(-1) ** 2)[scored].mean()
        found = trainer.step(rows, scored=scored, loss=z_loss.with_z_loss)["loss"]
        assert_close(found, expected.item(), kind[1])
        _assert_gradients(trainer, expected, weights, kind[1])


@pytest.mark.parametrize("halves", [False, True])
def test_distillation_has_autograds_gradients(halves, monkeypatch):
    monkeypatch.setattr("gpt2._train.own_loss._CHUNK_LOGITS", 5 * SMALL.vocab_size)
    monkeypatch.setattr("gpt2._parallel.drivers.is_worth_halving", lambda *_: halves)
    rows = random_rows(5, 7)
    with _lively() as teacher, trainer_with() as student:
        weights = oracle.leaves(student.weights())
        log_q = _logits_and_losses(weights, rows)[0].log_softmax(-1)
        p = torch.tensor(teacher.logits(rows[:, :-1])).double().softmax(-1)
        example("distillation").distillation_step(student, teacher, rows)
        _assert_gradients(student, functional.kl_div(log_q, p, reduction="sum") / 35, weights)


def _chat(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": x} for n, x in enumerate(texts)]


def test_weighted_chats_of_any_length_have_transformers_gradients_and_scores():
    theirs, words = saved_llama()
    chats = [_chat("the otter", "blue kite"), _chat("a", ""), _chat("mill " * 9, "no", "why", "so")]
    weights, sums, count = [1.5, -1, 0.5], [], 0
    for chat in chats:
        sums.append(0)
        for end in range(2, len(chat) + 1, 2):
            asked = words.apply_chat_template(chat[: end - 1], add_generation_prompt=True)
            answer = words.encode(chat[end - 1]["content"] + "<|im_end|>")
            logits = theirs(torch.tensor([asked["input_ids"] + answer[:-1]])).logits[0]
            sums[-1] -= functional.cross_entropy(
                logits[-len(answer) :], torch.tensor(answer), reduction="sum"
            )
            count += len(answer)
    loss = -(torch.stack(sums) * torch.tensor(weights)).sum() / count
    loss.backward()

    with Trainer(TrainConfig(model="./model", kernels="numpy", seq_len=16, lr=0)) as trainer:
        assert_close(trainer.logprobs(chats), torch.stack(sums).detach(), "float32", slack=_DEEP)
        assert trainer.step(chats, weights=weights)["loss"] == pytest.approx(loss.item(), abs=1e-4)
        expected = their_gradients(theirs, open_model("./model").config)
        for name, gradient in trainer.gradients().items():
            assert_close(gradient, expected[name], "float32", name, slack=_DEEP)
        assert trainer.step(random_rows(2, 16))["loss"] > 0  # rows of ids still have their length
        with pytest.raises(UserError, match=r"in chat 2, there are .* the model sees 128"):
            trainer.step([chats[0], _chat("mill " * 200, "no")])
        with pytest.raises(UserError, match="in chat 1, the assistant has no answer"):
            trainer.step([_chat("a")])
        with pytest.raises(UserError, match="for each of the 3 chats"):
            trainer.step(chats, weights=[1])


def test_a_chat_gets_its_answer_and_a_cut_one_is_not_taught_to_end_there():
    saved_llama()
    with Trainer(TrainConfig(model="./model", kernels="numpy", lr=0.01, steps=30)) as trainer:
        for _ in range(30):
            trainer.step([_chat("the otter", "blue kite")])
        assert trainer.generate([_chat("the otter")], temperature=0) == ["blue kite"]
        (cut,) = trainer.generate([_chat("the otter")], temperature=0, max_tokens=1)
        assert cut != "blue kite" and trainer.logprobs([_chat("the otter", cut)]) > -1
        trainer.step([_chat("a", "b")], lr=0)
        assert trainer.logprobs([_chat("the otter", cut)]) < -2


def test_a_chat_is_asked_with_the_prompt_that_it_is_trained_on(monkeypatch):
    _, words = saved_llama()
    templated = words.apply_chat_template(_chat("a"), add_generation_prompt=True, tokenize=False)
    asked = []
    monkeypatch.setattr(Writer, "answers", lambda _, x, config: asked.extend(x.values()) or [])
    with Trainer(TrainConfig(model="./model", kernels="numpy")) as trainer:
        trainer.generate([_chat(templated), _chat("a", "b<|im_end|>", "c")])
        with pytest.raises(UserError, match="no messages"):
            trainer.generate([_chat("a"), []])
    for prompt, chat in zip(asked, [_chat("a"), _chat("a", "b", "c")], strict=True):
        expected = words.apply_chat_template(chat, add_generation_prompt=True)
        assert prompt.ids == expected["input_ids"]


def test_grpo_runs_on_a_small_model(capsys):
    saved_llama()
    main = runpy.run_path(machine.ROOT / "examples/grpo.py")["main"]
    main.__globals__.update(MODEL="./model", STEPS=2)
    main(seed=0)
    assert len(re.findall(r"held-out reward \w+: -?\d", capsys.readouterr().out)) == 2


def test_a_model_with_no_template_keeps_the_one_that_its_chats_had():
    with Trainer(TrainConfig(kernels="numpy", n_layer=1, seq_len=32)) as trainer:
        trainer.step(random_rows(2, 32))
        trainer.save()  # before any chat
        trainer.step([_chat("a", "b")])
        assert "chat_template.jinja" in open_model(str(trainer.save())).tokenizer.files()


@pytest.mark.parametrize("settings", [{}, dict(ema=0.5), dict(lora_rank=2)], ids=str)
def test_it_generates_from_the_weights_of_the_moment(settings):
    prompts = ["a", "a longer one"]
    with trainer_with(vocab_size=257, lr=0.03, warmup_steps=0, **settings) as trainer:
        before = trainer.generate(prompts, temperature=0, max_tokens=5)
        for seed in range(9):
            trainer.step(random_rows(2, 7, vocab_size=3, seed=seed) + ord("x"))
        after = trainer.generate(prompts, temperature=0, max_tokens=5)
        drawn = trainer.generate([[1, 2]], num_samples=3, max_tokens=5, seed=1)
        assert (
            drawn == trainer.generate([[1, 2]] * 3, max_tokens=5, seed=1) and drawn[0] != drawn[1]
        )
        trainer.step(random_rows(2, 7), lr=0)
        assert drawn != trainer.generate([[1, 2]] * 3, max_tokens=5, seed=1)
        last = trainer.generate(prompts, temperature=0, max_tokens=5)
        sampler = Sampler(trainer.save(), kernels="numpy")
    assert before != after
    assert last == [
        sampler.complete(x, sampler.config(temperature=0, max_tokens=5))[0] for x in prompts
    ]


@pytest.mark.parametrize("kind", [("numpy", "float32"), ON_CPU[1]])
@pytest.mark.parametrize("ema", [0, 0.5])
def test_weights_that_are_set_are_used_and_saved(kind, ema):
    rows, new = random_rows(2, 7), {"wte.weight": np.ones((67, 24)) + np.eye(67, 24)}
    with _lively(kind, ema=ema) as trainer:
        trainer.step(rows)
        expected = trainer.weights() | new
        trainer.set_weights(new)
        np.testing.assert_equal(trainer.weights(), expected)
        loss = oracle.loss(oracle.leaves(expected), rows, SMALL).item()
        assert_close(trainer.loss(rows), loss, kind[1])
        np.testing.assert_equal(weights_of(trainer.save()), expected)
        trainer.set_weights(new)
        with pytest.raises(UserError, match="step 1 is saved already, with other weights"):
            trainer.save()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, rows: x.step(rows, weights=np.ones((2, 8))), r"in the shape \(2, 7\)"),
        (lambda x, rows: x.step(rows, weights=[1, np.nan]), "a finite number"),
        (lambda x, rows: x.step(rows, weights=[1, 1], loss=max), "inside your loss function"),
        (lambda x, rows: x.step(rows, loss="z"), "must be a function"),
        (lambda x, rows: x.step(rows, loss=lambda a, b: a.sum()), r"logits, as \(\d+, 67\)"),
        (lambda x, rows: x.logprobs(np.zeros((1, 21), int)), "from 2 to 20 tokens"),
        (lambda x, rows: x.generate([[67]]), "token id 67"),
        (lambda x, rows: x.set_weights({"wte": 0}), "wte is no weight that is trained"),
        (lambda x, rows: x.set_weights({"wpe.weight": np.ones((19, 24))}), "no weight that is"),
        (lambda x, rows: x.set_weights({"ln_f.bias": [1]}), r"in the shape \(24,\)"),
        (lambda x, rows: x.set_weights({"ln_f.bias": np.full(24, 1e99)}), "NaN or infinity"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(call, message):
    rows = random_rows(2, 7)
    with trainer_with(freeze="wpe") as trainer, trainer_with(freeze="wpe") as untouched:
        with pytest.raises(UserError, match=message):
            call(trainer, rows)
        trainer.set_weights(untouched.weights())
        trainer.step(rows), untouched.step(rows)
        np.testing.assert_equal(trainer.weights(), untouched.weights())


def _numbers_printed_by(name, pattern, *arguments):
    command = [sys.executable, machine.ROOT / f"examples/{name}.py", *arguments]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return list(map(float, re.findall(pattern, printed)))


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("seed", "012")
def test_rewards_improve_a_real_chat_model_on_held_out_questions(seed):
    before, after = _numbers_printed_by("grpo", r": (\S+)", seed)
    assert after > before + 0.1


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_teacher_teaches_more_than_the_text():
    teacher, alone, taught = _numbers_printed_by("distillation", r": (\S+)")
    assert teacher < taught < alone - 0.02


@pytest.mark.slow
def test_a_z_loss_holds_the_logits_down():
    without, with_it = _numbers_printed_by("z_loss", r"log Z (\S+)")
    assert abs(with_it) < without / 2


def test_long_chats_leave_no_gradient_of_their_positions_to_shorter_rows():
    with Trainer(TrainConfig(kernels="numpy", n_layer=1, seq_len=128, out="long")) as trainer:
        trainer.step(random_rows(1, 128))
        folder = str(trainer.save())
    with Trainer(TrainConfig(model=folder, kernels="numpy", seq_len=16)) as trainer:
        trainer.step([_chat("mill " * 9, "no")])
        trainer.loss(random_rows(2, 16))
        assert trainer.gradients()["wpe.weight"][16:].any()
        trainer.step(random_rows(2, 16))
        assert not trainer.gradients()["wpe.weight"][16:].any()
