"""`--minutes`. How good its models are, and how punctual, is measured in perf/test_learning.py."""

import json
import re
import shlex
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpt2 import export, train
from gpt2._cli.parser import parse_training
from gpt2._run import dial as planning
from gpt2._run import dial_rule as rule
from gpt2._run import duration
from gpt2.config import TrainConfig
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
    """Makes believe that a step takes so many seconds, on a slow machine whose clock stands."""

    def set_seconds(seconds):
        monkeypatch.setattr(planning, "time_a_step", lambda *_: seconds)
        monkeypatch.setattr(planning, "time", SimpleNamespace(monotonic=lambda: 0.0))
        monkeypatch.setattr(duration, "work_per_second", lambda *_: 1e9)

    return set_seconds


def _settings(folder):
    return json.loads(Path(folder, "settings.json").read_text())


def test_the_printed_flags_and_a_resume_repeat_the_run_which_is_a_stock_qwen3(capsys):
    assert (
        run("--data book.txt --minutes 0.04 --checkpoint-every 2 --keep-every 2 --out a", _DIAL)
        == 0
    )
    (flags,) = re.findall(r"exactly: python -m gpt2.train (.*)", capsys.readouterr().err)
    assert "--minutes" not in flags and _settings("a")["minutes"] is None
    assert train.main([*shlex.split(flags), "--out", "again"]) == 0

    shutil.copytree("a", "resumed")
    for checkpoint in sorted(Path("resumed/checkpoints").glob("step_*"))[1:]:
        shutil.rmtree(checkpoint)
    assert run("--data book.txt --minutes 0.04 --resume --out resumed", _DIAL) == 0
    for other in ("again", "resumed"):
        assert history(other) == history("a")
        np.testing.assert_equal(weights_of(other), weights_of("a"))

    assert export.main(["--model", "a", "--out", "hf"]) == 0
    assert json.loads(Path("hf/config.json").read_text())["architectures"] == ["Qwen3ForCausalLM"]


@pytest.mark.parametrize(("minutes", "steps"), [(1, 12), (2, 24)])
def test_the_steps_fill_the_time(step_takes, minutes, steps):
    step_takes(5.0)
    assert run(f"--data book.txt --minutes {minutes} --val-every 0 --out run", _DIAL) == 0
    assert _settings("run")["steps"] == steps


def test_validations_take_their_time_from_the_steps(step_takes):
    step_takes(5.0)
    assert run("--data book.txt --minutes 2 --val-every 1 --out run", _DIAL) == 0
    assert _settings("run")["steps"] < 16
    assert _settings("run")["val_tokens"] == 3 * _settings("run")["total_batch_size"]


def test_a_small_text_ends_the_run_early(step_takes, capsys):
    step_takes(0.01)
    Path("note.txt").write_text(Path("book.txt").read_text()[:4000])
    assert run("--data note.txt --minutes 60 --out run", _DIAL) == 0
    printed = capsys.readouterr().err
    assert "too small to use the time" in printed
    (epochs,) = re.findall(r"takes ([\d.]+) epochs", printed)
    assert float(epochs) == pytest.approx(rule.MOST_EPOCHS, rel=0.15)


def test_a_trained_model_gets_only_its_steps(step_takes):
    assert run("--data book.txt --steps 1 --out base") == 0
    step_takes(5.0)
    flags = "--model base --data book.txt --val-every 0"
    assert run(f"{flags} --minutes 1 --out timed", _DIAL) == 0
    assert run(f"{flags} --steps 12 --out counted", _DIAL) == 0
    assert history("timed") == history("counted")


def test_examples_get_at_most_three_epochs_and_advice(step_takes, capsys):
    step_takes(0.01)
    Path("pairs.csv").write_text("prompt,completion\n" + "".join(f"{n},{n}\n" for n in range(60)))
    assert run("--data pairs.csv --minutes 5 --out run", _DIAL) == 0
    printed = capsys.readouterr().err
    assert "after 3 epochs" in printed and "SmolLM2-135M-Instruct" in printed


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
        r"(?s)a step should take.*\nduration +about.*\nduration +about .* days", printed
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
