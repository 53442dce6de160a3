"""What commands say before a run, which must be true of that run."""

import re
from pathlib import Path

import pytest

from gpt2.config import TrainConfig
from gpt2.trainer import train
from tests.gpt2.builders import run, write_huggingface
from tests.gpt2.inference.builders import kite_answers
from tests.internals import ModelConfig, plan_run

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")


def test_a_dry_run_on_numpy_plans_the_real_run_and_shows_an_example(capsys):
    settings = dict(data=kite_answers(), kernels="numpy", dtype="bfloat16", memory_limit=4)
    dry, real = (plan_run(TrainConfig(**settings), dry=dry) for dry in (True, False))
    assert (dry.backend.dtype, dry.memory) == ("float32", real.memory)
    assert run("--data data.jsonl --steps 5 --dry-run", base="--kernels numpy") == 0
    assert re.search(r"(?s)\ndata +data.jsonl: .*\[\[blue kite", capsys.readouterr().out)


def test_a_fine_tune_that_does_not_fit_is_advised_to_use_lora(capsys):
    config = ModelConfig(n_layer=4, n_head=4, n_embd=256, vocab_size=257, context=16)
    write_huggingface(Path("model"), model=config)
    flags = "--model ./model --kernels numpy --memory-limit 0.44 --steps 1 --sample-every 0"
    assert run("", base=flags) == 2
    (advice,) = re.findall(r"LoRA needs less: (--lora-rank .*) fits", capsys.readouterr().err)
    assert run(advice, base=flags) == 0


@pytest.mark.parametrize(
    ("flags", "is_told"),
    [
        ("--config fast-cpu --context 256", True),
        ("--context 2048", True),
        ("--config fast-cpu --context 256 --seq-len 128", False),
        ("--config fast-cpu", False),
    ],
)
def test_a_longer_context_says_that_the_rows_stay_as_they_are(flags, is_told, capsys):
    assert run(f"{flags} --dry-run", base="--kernels numpy") == 0
    assert capsys.readouterr().err.count("--seq-len is the flag") == is_told


def test_a_result_stands_for_its_run():
    pytest.importorskip("matplotlib")
    from gpt2.plotting import figure_of

    result = train(TrainConfig(kernels="numpy", n_layer=1, steps=2, sample_every=0))
    for runs in (result, [result]):
        assert figure_of(runs).axes[0].lines[0].get_ydata().tolist() == result.losses
