"""What `--model` opens: Hugging Face folders, llm.c's files and run folders, whole or damaged."""

import contextlib
import json
import shutil

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpt2.config import TrainConfig
from gpt2.errors import UserError
from gpt2.exporting import export
from tests.gpt2.builders import (
    BYTES,
    SMALL,
    lively_weights,
    run,
    weights_of,
    write_huggingface,
    write_llmc,
    write_shard,
    write_tokenizer,
)
from tests.gpt2.formats.builders import open_model
from tests.internals import plan_run, specs

EXPECTED = {spec.name: lively_weights(spec) for spec in specs(SMALL)}
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 548105171\n"


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("prefix", ["", "transformer."])
def test_a_hugging_face_folder_opens(tmp_path, prefix, dtype):
    np.testing.assert_equal(weights_of(write_huggingface(tmp_path, prefix, dtype)), EXPECTED)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "mixtral"}, "model_type = mixtral"),
        ({"activation_function": "relu"}, "activation_function = relu"),
        ({"n_inner": 50}, r"needs \(24, 50\)"),
        ({"n_head": "two"}, "describes no model"),
        ({"n_head": None}, "describes no model"),
        ({"n_layer": 4}, "lacks the tensor h.3"),
        ({"vocab_size": 68}, r"has shape \(67, 24\), but the model needs \(68, 24\)"),
    ],
)
def test_a_model_that_we_would_compute_wrongly_is_refused(tmp_path, config, message):
    with pytest.raises(UserError, match=message):
        weights_of(write_huggingface(tmp_path, **config))


def test_trained_weights_cannot_be_resized(tmp_path):
    with pytest.raises(UserError, match="--n-layer cannot resize"):
        plan_run(TrainConfig(model=write_huggingface(tmp_path), n_layer=2, kernels="numpy"))


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_the_shards_that_transformers_saves_open(tmp_path, dtype):
    from transformers import GPT2LMHeadModel

    model = GPT2LMHeadModel.from_pretrained(write_huggingface(tmp_path / "whole"), dtype=dtype)
    model.save_pretrained(tmp_path / "parts", max_shard_size="20KB")
    assert len(list((tmp_path / "parts").glob("model-*.safetensors"))) > 2
    np.testing.assert_equal(weights_of(tmp_path / "parts"), EXPECTED)
    next((tmp_path / "parts").glob("model-00002-*")).unlink()
    with pytest.raises(UserError, match="has no model-00002"):
        weights_of(tmp_path / "parts")


def test_an_index_names_only_files_beside_it(tmp_path):
    write_huggingface(tmp_path / "model")
    (tmp_path / "model/model.safetensors").rename(tmp_path / "outside.safetensors")
    index = {"weight_map": dict.fromkeys(EXPECTED, "../outside.safetensors")}
    (tmp_path / "model/model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(UserError, match="the files beside it"):
        weights_of(tmp_path / "model")


def test_a_pickle_is_never_opened(tmp_path):
    write_huggingface(tmp_path)
    (tmp_path / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(UserError, match="is a pickle"):
        weights_of(tmp_path)


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "llmc.bin"])
def test_a_git_lfs_pointer_is_recognised(tmp_path, name):
    write_huggingface(tmp_path)
    (tmp_path / name).write_bytes(LFS_POINTER)
    with pytest.raises(UserError, match=f"{name} is a Git LFS pointer"):
        weights_of(tmp_path / name)


@pytest.mark.parametrize("version", [1, 3, 5])
def test_an_llmc_model_opens(tmp_path, version):
    np.testing.assert_equal(weights_of(write_llmc(tmp_path / "MODEL.BIN", version)), EXPECTED)


def _set(slot, value):
    return lambda raw: raw[: 4 * slot] + np.int32(value).tobytes() + raw[4 * slot + 4 :]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda raw: b"", "cut off inside its header"),
        (lambda raw: raw[:500], "cut off inside its header"),
        (lambda raw: raw[:-1], "is cut off: it has 102,015 bytes, .* calls for 102,016"),
        (lambda raw: raw + b"\0", "is too long"),
        (lambda raw: raw[:1024] + b"\xff" * (len(raw) - 1024), "wte.weight in .* holds NaN"),
        (_set(0, 7), "its magic number is 7, not 20240326"),
        (_set(0, 20240327), "is an llm.c debug state, not a model"),
        (_set(1, 2), "version 2 model, .* export it again"),
        (_set(1, 4), "version 4 model, .* export it again"),
        (_set(1, 6), "version 6 model; only 1, 3 and 5"),
        (_set(4, 2**31 - 1), "impossible dimensions: 2147483647 layers"),
        (_set(5, 0), "impossible dimensions"),
        (_set(5, 5), "impossible dimensions"),
        (_set(6, -24), "impossible dimensions"),
        (_set(7, 66), "impossible dimensions.* 67 padded to 66"),
        (_set(6, 2**17), "is cut off"),
    ],
)
def test_each_fault_of_an_llmc_model_has_its_message(tmp_path, change, message):
    path = write_llmc(tmp_path / "model.bin")
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(UserError, match=message):
        weights_of(path)


def test_a_token_shard_is_not_taken_for_a_model(tmp_path):
    with pytest.raises(UserError, match=r"is an llm.c token shard, not a model"):
        open_model(str(write_shard(tmp_path / "ids.bin", [1, 2])))


def test_a_known_name_wins_over_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_huggingface(tmp_path / "tiny")
    assert open_model("tiny").weights is None
    assert open_model("./tiny").config == SMALL


def test_a_model_without_a_tokenizer_gets_the_likely_one(tmp_path):
    assert open_model(write_huggingface(tmp_path, model=BYTES)).tokenizer.name == "byte"
    assert open_model(str(write_llmc(tmp_path / "model.bin"))).tokenizer.name == "gpt2"


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    """A folder with a model of each kind, and their weights."""
    folder = tmp_path_factory.mktemp("originals")
    words = write_tokenizer(tmp_path_factory.mktemp("words"))
    assert run(f"--steps 1 --n-layer 1 --n-embd 8 --tokenizer {words} --out {folder / 'run'}") == 0
    export(str(folder / "run"), folder / "hf")
    export(str(folder / "run"), folder / "llmc/model.bin", format="llmc", tokenizer="none")
    return folder, weights_of(folder / "run")


@pytest.mark.slow
@pytest.mark.parametrize("model", ["run", "hf", "llmc/model.bin"])
@settings(max_examples=120)
@given(data=st.data())
def test_damaged_files_give_only_clean_errors(originals, tmp_path_factory, model, data):
    original, expected = originals
    folder = tmp_path_factory.mktemp("damaged") / "copy"
    shutil.copytree(original / model.partition("/")[0], folder)
    paths = sorted(p for p in folder.rglob("*") if p.is_file() and p.stat().st_size)
    path = data.draw(st.sampled_from(paths))
    raw = path.read_bytes()
    at = data.draw(st.integers(0, min(len(raw) - 1, 40)) | st.integers(0, len(raw) - 1))
    junk = data.draw(st.binary(min_size=1, max_size=8) | st.sampled_from([b"9", b"-", b'"', b"e9"]))
    path.write_bytes(
        data.draw(st.sampled_from([raw[:at], raw[:at] + junk + raw[at + len(junk) :]]))
    )
    with contextlib.suppress(UserError):
        target = folder / model.partition("/")[2]
        weights = weights_of(target)
        assert all(np.isfinite(values).all() for values in weights.values())
        if model == "run":  # whose checksums let no change through
            np.testing.assert_equal(weights, expected)
        if "llmc" not in model:
            tokenizer = open_model(str(target)).tokenizer
            assert tokenizer.decode(tokenizer.encode("the é").tolist()) == "the é"
