"""`--model` means the weights that its user thinks it does."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from gpt2 import export as export_command
from gpt2 import sample
from gpt2._formats import sources
from gpt2.config import TrainConfig
from gpt2.errors import UserError
from gpt2.exporting import export
from gpt2.trainer import train
from tests.compare import assert_close
from tests.gpt2.builders import BYTES, SMALL_RUN, run, weights_of, write_huggingface
from tests.gpt2.formats.builders import logits_of_source, open_model
from tests.gpt2.inference.builders import saved_llama

pytestmark = [
    pytest.mark.usefixtures("in_an_empty_folder"),
    pytest.mark.filterwarnings("ignore::UserWarning:peft"),
]
_TUNE = "--kernels numpy --seq-len 16 --steps 1 --sample-every 0 --val-every 0"
_IDS = np.array([[3, 1, 4, 1, 5]], np.int32)


def _assert_same_weights(first, second):
    np.testing.assert_equal(weights_of(first), weights_of(second))


def _adapters_on_a_llama(folder="adapters", **changes):
    """Returns their logits."""
    from peft import LoraConfig, get_peft_model

    model, _ = saved_llama()
    tuned = get_peft_model(model, LoraConfig(init_lora_weights=False, lora_alpha=64)).eval()
    tuned.save_pretrained(folder)
    path = Path(folder, "adapter_config.json")
    named = {"base_model_name_or_path": "./model"} | changes
    path.write_text(json.dumps(json.loads(path.read_text()) | named))
    return tuned(torch.tensor(_IDS).long()).logits.detach()


@pytest.mark.parametrize("beside", ["config.json", "whole weights"])
def test_adapters_are_applied_whatever_lies_beside_them(beside):
    if beside == "config.json":
        expected = _adapters_on_a_llama()
        shutil.copy("model/config.json", "adapters")
    else:
        expected = _adapters_on_a_llama(base_model_name_or_path="/gone")
        shutil.copytree("model", "adapters", dirs_exist_ok=True)
    assert_close(logits_of_source(open_model("./adapters"), _IDS), expected, "float32", slack=4)


@pytest.mark.parametrize(
    ("named", "fetched"),
    [("distilgpt2", "distilgpt2"), ("unsloth/Qwen3-0.6B-unsloth-bnb-4bit", "unsloth/Qwen3-0.6B")],
)
def test_a_base_with_no_owner_or_in_4_bits_is_found_on_the_hub(named, fetched, monkeypatch):
    expected, opens = _adapters_on_a_llama(base_model_name_or_path=named), sources._from_huggingface
    monkeypatch.setattr(
        sources,
        "_from_huggingface",
        lambda x, *more: opens({fetched: Path("model")}.get(x, x), *more),
    )
    assert_close(logits_of_source(open_model("./adapters"), _IDS), expected, "float32", slack=4)


def test_a_flag_names_another_base_for_adapters_and_for_the_runs_on_them(capsys):
    _adapters_on_a_llama(base_model_name_or_path="/gone/base")
    flags = ["--model", "./adapters", "--kernels", "numpy", "--max-tokens", "2"]
    assert sample.main(flags) == 2
    assert "--base-model names another" in capsys.readouterr().err
    assert sample.main([*flags, "--base-model", "./model"]) == 0
    assert run("--model ./adapters --base-model ./model --lora-rank 2 --out run", base=_TUNE) == 0
    assert weights_of("./run")


def test_exported_adapters_refuse_a_base_that_was_made_again():
    assert run("--steps 1 --out book") == 0
    assert run("--model ./book --lora-rank 2 --out lora", base=_TUNE) == 0
    export("./lora", "adapters", format="peft")
    _assert_same_weights("./adapters", "./lora")
    assert run("--steps 1 --seed 1 --overwrite --out book") == 0
    with pytest.raises(UserError, match="checksum differs"):
        open_model("./adapters")


def test_runs_on_runs_open_after_a_move_of_them_all():
    Path("here").mkdir()
    write_huggingface(Path("here/model"), model=BYTES)
    for model, rank in (("model", 4), ("4", 2), ("2", 3)):
        assert run(f"--model here/{model} --lora-rank {rank} --out here/{rank}", base=_TUNE) == 0
    expected = weights_of("here/3")
    Path("deeper").mkdir()
    Path("here").rename("deeper/there")
    np.testing.assert_equal(weights_of("deeper/there/3"), expected)


def test_tensors_that_the_config_has_no_place_for_are_named(caplog):
    weights_of(write_huggingface(Path("whole")))
    assert "no place" not in caplog.text
    weights_of(write_huggingface(Path("cut"), n_layer=2))
    assert "no place for 12 of its tensors, which are left out: h.2.attn" in caplog.text


@pytest.mark.parametrize("flags", ["", "--resume", "--overwrite"])
def test_no_run_begins_in_a_models_folder(flags, capsys):
    write_huggingface(Path("model"), model=BYTES)
    assert run(f"--model ./model --out model {flags}", base=_TUNE) == 2
    assert "model holds a model" in capsys.readouterr().err
    assert sorted(os.listdir("model")) == ["config.json", "model.safetensors"]


def test_a_run_that_is_in_a_models_folder_already_resumes_and_is_pointed_to():
    assert run("--steps 1 --out run") == 0
    write_huggingface(Path("run"), model=BYTES)
    assert run("--resume --steps 2 --out run", base="") == 0
    with pytest.raises(UserError, match=r"pass --model run.checkpoints.step_00000002 for the"):
        open_model("./run")
    assert open_model("run/config.json").config == BYTES


def test_a_killed_export_does_not_block_the_next():
    Path("out/.new.123.tmp").mkdir(parents=True)
    assert export_command.main(["--model", "tiny", "--out", "out"]) == 0
    assert not list(Path("out").glob(".*"))


def test_a_notebooks_cell_may_run_again_and_hears_of_it_in_pythons_words(capsys):
    settings = dict(kernels="numpy", n_layer=1, n_embd=16, context=16, sample_every=0, out="run")
    train(TrainConfig(**settings, steps=3))
    Path("run/notes.txt").write_text("mine")
    with pytest.raises(UserError, match="add resume=True to continue it or overwrite=True"):
        train(TrainConfig(**settings, steps=2))
    assert run("--out run") == 2
    assert "add --resume to continue it or --overwrite" in capsys.readouterr().err
    with pytest.raises(UserError, match="missing"):  # bad input deletes nothing
        train(TrainConfig(**settings, data="missing.txt", overwrite=True))
    assert os.listdir("run/checkpoints") == ["step_00000003"]
    export("./run", "hf")

    result = train(TrainConfig(**settings, steps=2, overwrite=True))
    assert (len(result.losses), os.listdir("run/checkpoints")) == (2, ["step_00000002"])
    assert Path("run/notes.txt").exists()
    with pytest.raises(UserError, match="replace it with overwrite=True"):
        export(result, "hf")
    export(result, "hf", overwrite=True)
    _assert_same_weights("./hf", "./run")


def test_nothing_overwrites_the_weights_that_it_reads(capsys):
    assert run("--steps 1 --context 16 --out run", base=SMALL_RUN) == 0
    assert run("--model ./run --overwrite --out run", base=_TUNE) == 2
    assert "would delete ./run" in capsys.readouterr().err
    export("./run", "hf")
    assert run("--model ./hf --lora-rank 2 --out lora", base=_TUNE) == 0
    for out in ("hf", "run"):
        with pytest.raises(UserError, match=r"needs: export to another|exists: give `out` a new"):
            export("./lora", out, overwrite=True)
    _assert_same_weights("./hf", "./run")


def test_a_projects_own_config_json_makes_no_model():
    Path("project").mkdir()
    Path("project/config.json").write_text('{"note": "mine"}')
    with pytest.raises(UserError, match=r"new or empty folder$"):
        export("tiny", "project", overwrite=True)
    assert run("--steps 1 --out project") == 0
    assert open_model("./project").settings["steps"] == 1


def test_no_export_replaces_a_file_of_its_own_model():
    saved_llama()
    with pytest.raises(UserError, match=r"holds weights that \./model needs"):
        export("./model", "model/model.safetensors", format="gguf", overwrite=True)


def test_a_base_model_that_a_run_was_not_trained_on_is_refused():
    for name in ("base", "same"):
        write_huggingface(Path(name), model=BYTES)
    write_huggingface(Path("other"), model=BYTES, dtype=np.float16)
    assert run(f"{_TUNE} --model ./base --lora-rank 2 --out run", base="") == 0
    export("./run", "merged", base_model="./same")
    with pytest.raises(UserError, match="not trained on the weights of --base-model"):
        export("./run", "wrong", base_model="./other")
