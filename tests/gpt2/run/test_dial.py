"""`--minutes`. How good its models are, and how punctual, is measured in perf/test_learning.py."""

import dataclasses
import json
import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpt2 import export, trainer
from gpt2._cli.parser import parse_training
from gpt2._data.tokens.opener import Opener
from gpt2._run import dial_rule as rule
from gpt2._run import duration, pace
from gpt2._run.dial import plan_with_dial
from gpt2._run.kinds import OnText
from gpt2._run.run import Run
from gpt2.config import TrainConfig
from gpt2.monitor import Monitor
from tests.gpt2.builders import history, run, weights_of, write_shard
from tests.gpt2.parallel.jobs import run_all
from tests.internals import plan_run

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")

_DIAL = "--kernels numpy --sample-tokens 8"


@pytest.fixture(autouse=True)
def _a_book(in_an_empty_folder):
    numbers = np.random.default_rng(0).integers(0, 10**4, 2000)
    Path("book.txt").write_text("".join(f"There were {n} bears.\n" for n in numbers))


@pytest.fixture
def step_takes(monkeypatch):
    """Makes believe that a step takes so many seconds, and that nothing else takes any time.

    The plan expects that many. What a step really takes is `clock.slowness(now)` times as much.
    """
    clock = SimpleNamespace(now=0.0, slowness=lambda now: 1, monotonic=lambda: clock.now)
    take_step, validate = Run.take_step, OnText.validate

    def set_seconds(seconds, to_validate=0.0, flops=1e9):
        def taking(function, its_seconds):
            def timed(*args):
                clock.now += its_seconds(*args) * clock.slowness(clock.now)
                return function(*args)

            return timed

        monkeypatch.setattr(Run, "take_step", taking(take_step, lambda *_: seconds))
        timed = taking(validate, lambda *args: to_validate * len(args[3]))  # for each batch
        monkeypatch.setattr(OnText, "validate", timed)
        monkeypatch.setattr(pace, "time", clock)
        monkeypatch.setattr(duration, "seconds_of_a_step", lambda plan: seconds)
        monkeypatch.setattr(duration, "work_per_second", lambda *_: flops)
        return clock

    return set_seconds


def _settings(folder):
    return json.loads(Path(folder, "settings.json").read_text())


def _rates(folder):
    return [record["lr"] for record in history(folder) if "lr" in record]


def _assert_same(first, second):
    assert history(first) == history(second)
    np.testing.assert_equal(weights_of(first), weights_of(second))


_TINY = "--n-layer 1 --n-embd 32 --total-batch-size 64 --seq-len 32"


@pytest.mark.parametrize("factor", [1, 2, 0.5])
@pytest.mark.parametrize("since", [0, 20, 45, 56])
def test_a_run_ends_on_time_and_fully_decayed_when_the_speed_changes(step_takes, since, factor):
    clock = step_takes(0.4, to_validate=0.15)
    clock.slowness = lambda now: factor if now >= since else 1
    assert run(f"--data book.txt --minutes 1 {_TINY} --out run", _DIAL) == 0
    assert clock.now == pytest.approx(60, rel=0.05)
    rates = _rates("run")
    assert len(rates) == _settings("run")["steps"] and rates[-1] < 0.1 * max(rates)
    assert rates[10:] == sorted(rates[10:], reverse=True)


class _KilledAt(Monitor):
    def __init__(self, step):
        self.step = step

    def stepped(self, record):
        if record["step"] == self.step:
            raise SystemExit  # which saves nothing


def test_a_run_that_aimed_again_is_killed_resumed_and_repeated(step_takes):
    step_takes(0.5).slowness = lambda now: 2 if 10 < now < 25 else 1
    config = parse_training(f"{_DIAL} --data book.txt --minutes 1 --checkpoint-every 20".split())[0]
    with pytest.raises(SystemExit):
        trainer.train(dataclasses.replace(config, out="a"), _KilledAt(70))
    assert len(_settings("a")["aims"]) > 6
    assert run("--resume --out a", base="") == 0
    assert _rates("a")[-1] < 0.1 * max(_rates("a"))
    assert run("--config a --out again", base="") == 0
    _assert_same("again", "a")

    assert export.main(["--model", "a", "--out", "hf"]) == 0
    assert json.loads(Path("hf/config.json").read_text())["architectures"] == ["Qwen3ForCausalLM"]


@pytest.mark.parametrize("first", ["--minutes 1", "--steps 100 --lr-schedule linear"])
def test_a_finished_run_goes_on_for_more_minutes_and_can_be_repeated(step_takes, first):
    clock = step_takes(0.5)
    assert run(f"--data book.txt {first} {_TINY} --out run", _DIAL) == 0
    before, start = _rates("run"), clock.now
    assert run("--resume --minutes 1 --out run", base="") == 0
    assert clock.now - start == pytest.approx(60, rel=0.05)
    more = _rates("run")[len(before) :]
    assert _rates("run")[: len(before)] == before
    assert more[0] == pytest.approx(0.55 * max(before), rel=0.2) and more[-1] < 0.11 * max(before)
    assert run("--config run --out again", base="") == 0
    assert _rates("again") == _rates("run")
    np.testing.assert_equal(weights_of("again"), weights_of("run"))


def _held_out(folder):
    newest = max(Path(folder, "checkpoints").glob("step_*"))
    return json.loads((newest / "checkpoint.json").read_text())["data"]["feeds"][0]["held_out"]


@pytest.mark.parametrize("more", ["in the file", "in another file"])
def test_more_text_keeps_what_was_held_out(step_takes, capsys, more):
    step_takes(2.0)
    assert run(f"--data book.txt --minutes 1 {_TINY} --out run", _DIAL) == 0
    (piece,), text = _held_out("run"), "The wolves came after 12 bears.\n" * 900
    with Path("book.txt" if more == "in the file" else "a.txt").open("a") as file:
        file.write(text)
    data = "" if more == "in the file" else "--data a.txt book.txt"
    assert run(f"--resume {data} --out run", base="") == 2
    assert "pass --minutes or" in capsys.readouterr().err
    assert run(f"--resume --minutes 1 {data} --out run", base="") == 0
    assert _held_out("run")[-1][2] == piece[2] and len(_held_out("run")) == 1 + bool(data)
    assert len(_rates("run")) > 50

    Path("book.txt").write_text(text + Path("book.txt").read_text())
    assert run("--resume --minutes 1 --out run", base="") == 2


@pytest.mark.parametrize("how", ["--resume --out run", "--model run --kernels numpy --out more"])
def test_much_more_time_begins_again_with_a_larger_model(step_takes, capsys, how):
    step_takes(3.0, flops=1e8)
    assert run("--data book.txt --minutes 1 --seed 5 --out run", _DIAL) == 0
    small, weights, out = _settings("run"), weights_of("run"), how.split()[-1]
    step_takes(4.0, flops=5e9)
    config = parse_training(f"--minutes 3 --checkpoint-every 2 {how}".split())[0]
    with pytest.raises(SystemExit):
        trainer.train(config, _KilledAt(5))
    np.testing.assert_equal(
        weights_of("run"), weights
    )  # the old model serves until the new is done

    assert run(f"--resume --out {out}", base="") == 0
    large = _settings(out)
    assert large["n_embd"] > small["n_embd"] and (large["seed"], large["kernels"]) == (5, "numpy")
    assert weights_of(out)["ln_f.weight"].shape == (large["n_embd"],)


def test_a_run_that_began_again_and_ended_worse_hands_over_the_earlier_model(step_takes, capsys):
    step_takes(3.0, flops=1e8)
    assert run("--data book.txt --minutes 1 --out run", _DIAL) == 0
    weights = weights_of("run")
    step_takes(40.0, flops=5e9)
    assert run("--resume --minutes 3 --lr 1e-9 --out run", base="") == 0
    assert "begins again" in capsys.readouterr().err
    np.testing.assert_equal(weights_of("run"), weights)


def test_a_run_that_starts_from_another_learns_as_that_did(step_takes):
    step_takes(0.5)
    assert run(f"--data book.txt --minutes 1 {_TINY} --out run", _DIAL) == 0
    assert run("--model run --minutes 1 --out more", _DIAL) == 0
    before, after = _settings("run"), _settings("more")
    for name in ("optimizer", "weight_decay", "total_batch_size", "seq_len", "data", "beta1"):
        assert after[name] == before[name], name
    assert after["optimizer"] == "muon" and 0.1 * before["lr"] < after["lr"] < before["lr"]
    assert _held_out("more") == _held_out("run")
    losses = [record["val_loss"] for record in history("more") if "val_loss" in record]
    assert losses[-1] < losses[0]


def test_the_first_screen_is_short_and_the_last_says_what_to_try(step_takes, capsys):
    step_takes(5.0)
    assert run("--data book.txt --minutes 1 --out run", _DIAL) == 0
    printed = capsys.readouterr()
    assert len(printed.err.partition("step 1/")[0].splitlines()) < 10
    assert printed.err.endswith("Try it: python -m gpt2.sample --model run\n")
    assert re.search(r"held-out data went from [\d.]+ to [\d.]+, which is [\d.]+ bits", printed.out)


def test_a_small_text_ends_the_run_early(step_takes, capsys):
    step_takes(0.01)
    Path("note.txt").write_text(Path("book.txt").read_text()[:4000])
    assert run("--data note.txt --minutes 60 --out run", _DIAL) == 0
    printed = capsys.readouterr().err
    assert "too small to use the time" in printed
    (epochs,) = re.findall(r"takes ([\d.]+) epochs", printed)
    assert float(epochs) == pytest.approx(rule.MOST_EPOCHS, rel=0.15)
    assert run("--resume --minutes 1 --out run", base="") == 2
    assert "More text is what it needs" in capsys.readouterr().err


def test_examples_get_at_most_three_epochs_and_advice(step_takes, capsys):
    step_takes(0.01)
    Path("pairs.csv").write_text("prompt,completion\n" + "".join(f"{n},{n}\n" for n in range(60)))
    assert run("--data pairs.csv --minutes 5 --out run", _DIAL) == 0
    printed = capsys.readouterr().err
    assert "too small to use the time" in printed and "SmolLM2-135M-Instruct" in printed


@pytest.mark.parametrize(
    "flags",
    [
        "--n-embd 40 --lr 0.002 --ema 0.5",
        "--n-head 3 --context 48 --batch-size 5",
        "--tokenizer byte --optimizer adamw --weight-decay 0.01",
        "--architecture gpt2 --tied-head --seq-len 20 --micro-batches 2",
        "--vocab-size 300 --n-kv-head 2 --muon-lr 0.01",
        "--model tiny --lora-rank 2",
    ],
)
def test_what_the_user_gives_is_kept(step_takes, capsys, flags):
    step_takes(20.0)
    assert run(f"--data book.txt --minutes 1 {flags} --out run", _DIAL) == 0
    assert "has no effect" not in capsys.readouterr().err
    stored, wanted = _settings("run"), parse_training(flags.split())[0]
    stored["micro_batches"] = stored["total_batch_size"] / stored["batch_size"] / stored["seq_len"]
    for name in wanted.stated:
        assert stored[name] == getattr(wanted, name), name


def test_a_dry_run_gives_the_plan_and_its_duration_and_writes_nothing(capsys):
    assert run("--data book.txt --minutes 5 --dry-run", _DIAL) == 0
    assert run("--model d12 --steps 100000 --dry-run", _DIAL) == 0
    printed = capsys.readouterr().out
    assert re.search(
        r"(?s)FLOPs that this machine.*\nduration +about.*\nduration +about .* days", printed
    )
    assert [path.name for path in Path().iterdir()] == ["book.txt"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--minutes 1 --steps 5", "--steps and --minutes both"),
        ("--minutes 0", "--minutes must be"),
        ("--minutes 1 --data ids.bin", "name the one that made these ids with --tokenizer"),
        ("--new-tokenizer 300 --tokenizer byte", "both set the tokenizer"),
    ],
)
def test_mistakes_are_named(capsys, flags, message):
    write_shard(Path("ids.bin"), np.arange(5000) % 200)
    assert run(flags, _DIAL) == 2
    assert message in capsys.readouterr().err


def test_a_new_tokenizer_never_sees_the_text_that_validates_it():
    training = Path("book.txt").read_text()
    Path("book.txt").write_text(" zyzzyva" * (len(training) // 8 // 12) + training)
    assert run("--data book.txt --new-tokenizer 300 --steps 1 --out run") == 0
    vocabulary = json.loads(next(Path("run").rglob("vocab.json")).read_text())
    assert len(vocabulary) == 300 and "Ġbears" in vocabulary
    assert [token for token in vocabulary if "z" in token] == ["z"]


def test_each_common_character_of_a_large_script_adds_a_token(step_takes):
    step_takes(20)
    common = "".join(chr(0x4E00 + n) for n in range(1024)) * 12
    rare = "".join(chr(0x6000 + n) for n in range(1024))
    Path("chinese.txt").write_text(common + rare, encoding="utf-8")
    Path("english.txt").write_text(Path("book.txt").read_text()[: 3 * len(common + rare)])
    for name in ("chinese", "english"):
        assert run(f"--data {name}.txt --minutes 1 --out {name}", _DIAL) == 0
    assert _settings("english")["new_tokenizer"] == 384
    assert _settings("chinese")["new_tokenizer"] == 1152  # 1,024 and the formula's 140, rounded


@pytest.mark.slow
def test_ranks_agree_on_the_choices():
    outputs = run_all(2, f"{_DIAL} --data book.txt --minutes 0.1 --out run")
    assert all("status 0" in output for output in outputs), outputs
    assert history("run")[-1]["step"] == _settings("run")["steps"]


def _all_choices(work, text_bytes, steps=2480, epochs=0.5):
    budget = rule.Budget(work, text_bytes)
    chosen = rule.sizes(budget, {})
    sizes = chosen["n_embd"], chosen["total_batch_size"]
    return chosen | rule.rates(budget, chosen, *sizes, steps, epochs)


@settings(max_examples=60)
@given(st.floats(8, 21), st.floats(2, 13), st.integers(1, 10**6), st.floats(0, rule.MOST_EPOCHS))
def test_any_budget_gives_a_valid_run_and_more_time_no_smaller_model(work, text, steps, epochs):
    chosen = _all_choices(10**work, 10**text, steps, epochs)
    assert _all_choices(10 ** (work + 0.5), 10**text)["n_layer"] >= chosen["n_layer"]
    chosen["vocab_size"] = chosen.pop("new_tokenizer")
    plan = plan_run(TrainConfig(**chosen, kernels="numpy", steps=steps), dry=True)
    assert plan.architecture.head_dim in (32, 64, 128)


def test_a_gpus_budget_gives_nanochats_model_of_12_layers():
    chosen = _all_choices(1.8e18, 4e10)
    expected = {"n_layer": 12, "n_embd": 768, "n_head": 6, "new_tokenizer": 32768, "seq_len": 2048}
    expected |= {"total_batch_size": 2**19, "lr": 0.008, "lr_schedule": "trapezoid"}
    assert {name: chosen[name] for name in expected} == expected


def test_a_fine_tune_takes_what_it_needs_to_fit_and_leaves_the_users_choices():
    Path("base").mkdir()
    sizes = dict(n_layer=24, n_head=16, n_embd=2048, vocab_size=257)  # 1.2B parameters
    Path("base/config.json").write_text(json.dumps({"model_type": "gpt2", **sizes}))
    Path("some.txt").write_text("the otter and the mill " * 999)

    def chosen(gigabytes, **given):
        config = TrainConfig(
            model="./base",
            data="some.txt",
            minutes=3,
            kernels="numpy",
            memory_limit=gigabytes,
            **given,
        )
        with Opener(config) as opener:
            plan = plan_with_dial(config, opener, dry=True)
        assert not plan.shortfall
        return plan.settings.lora_rank, plan.settings.recompute, plan.settings.frozen_dtype

    assert chosen(100) == (8, "none", None)  # the time is too short for all the weights
    assert chosen(6.5) == (8, "block", None)
    assert chosen(3) == (8, "block", "int8")
    assert chosen(100, lr=1e-5) == (0, "none", None)
    assert chosen(3, lora_rank=2) == (2, "block", "int8")
