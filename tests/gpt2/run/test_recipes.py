"""The packaged recipes. Their speeds and losses are measured in perf/test_learning.py."""

import json
from pathlib import Path

import pytest

from gpt2 import export
from gpt2._cli.parser import parse_training
from gpt2.config import TrainConfig
from tests.gpt2.builders import run, weights_of

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")


@pytest.mark.parametrize(
    ("recipe", "smaller", "model_class"),
    [
        ("nanogpt-cpu", "", "GPT2LMHeadModel"),
        ("fast-cpu", "", "Qwen3ForCausalLM"),
        (
            "fast-124m",
            "--n-layer 1 --n-head 2 --n-embd 32 --tokenizer byte --seq-len 32 --batch-size 4 "
            "--total-batch-size 128 --val-tokens 128 --no-hellaswag",
            "Qwen3ForCausalLM",
        ),
    ],
)
def test_a_recipe_trains_on_other_data_and_exports_as_a_stock_model(recipe, smaller, model_class):
    Path("book.txt").write_text("".join(f"There were {n} bears.\n" for n in range(900)))
    flags = f"--config {recipe} --data book.txt --steps 2 --sample-every 0 --out run {smaller}"
    assert run(flags, "--kernels numpy") == 0
    assert export.main(["--model", "run", "--out", "hf"]) == 0
    assert json.loads(Path("hf/config.json").read_text())["architectures"] == [model_class]


def test_recipes_and_files_open_from_python_as_on_the_command_line():
    Path("mine.toml").write_text("n-layer = 2\nlr = 0.5")
    config = TrainConfig.from_files("fast-cpu", Path("mine.toml"), data="book.txt", lr=0.25)
    flags = "--config fast-cpu mine.toml --data book.txt --lr 0.25"
    assert config == parse_training(flags.split())[0]
    assert (config.architecture, config.n_layer, config.lr) == ("qwen3", 2, 0.25)
    assert TrainConfig.from_files("fast-cpu", minutes=1).steps is None


def test_the_embedding_alone_starts_at_its_own_size():
    assert run("--no-tied-head --embedding-std 0.5 --lr 0 --steps 1 --out run") == 0
    weights = weights_of("run")
    assert weights["wte.weight"].std() == pytest.approx(0.5, rel=0.05)
    assert weights["lm_head.weight"].std() == pytest.approx(0.02, rel=0.05)
