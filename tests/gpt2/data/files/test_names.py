"""A URL and a model's id mean what their server has today, and their secrets go nowhere."""

import dataclasses
import itertools
import shutil
import traceback
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpt2 import compare
from gpt2._io import http
from gpt2.config import TrainConfig
from gpt2.errors import UserError, without_secrets
from gpt2.trainer import train
from tests.gpt2.builders import BYTES, history, run, weights_of, write_huggingface, write_shard
from tests.gpt2.data.builders import opener_of, tokens_of
from tests.gpt2.inference.builders import chat_model
from tests.gpt2.tokenizer.builders import trained_bpe
from tests.internals import open_model

pytestmark = pytest.mark.usefixtures("in_an_empty_folder", "empty_cache")
_NUMBERS = itertools.count()


@pytest.fixture
def server(hub, monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    return hub


def _content(suffix, version):
    text = f"version {version} " * 99
    if suffix == "bin":
        return write_shard(Path("a.bin"), list(text.encode())).read_bytes()
    if suffix == "jsonl":
        return f'{{"prompt": "a", "completion": "version {version}"}}'.encode()
    return text.encode()


def _go_offline(server, is_offline):
    server.faults = itertools.repeat("drop") if is_offline else iter(())
    http._silent_until.clear()


@pytest.mark.parametrize("suffix", ["txt", "bin", "jsonl"])
@given(
    events=st.lists(st.sampled_from(["change", "offline", "online"]), max_size=6),
    tagged=st.booleans(),
)
def test_a_new_run_reads_what_a_url_has_now_or_offline_the_last_copy(
    server, suffix, events, tagged
):
    name, on_server, expected = f"{next(_NUMBERS)}.{suffix}", 0, 0
    server.sends_etag = tagged
    for event in ["online", *events]:
        on_server += event == "change"
        server.files[name] = _content(suffix, on_server)
        if event == "change":
            continue
        _go_offline(server, event == "offline")
        expected = on_server if event == "online" else expected
        if suffix == "jsonl":
            with opener_of() as opener:
                read = opener.download(f"{server.url}/{name}").read_bytes()
        else:
            read = bytes(tokens_of(f"{server.url}/{name}"))
        assert f"version {expected}".encode() in read


@pytest.mark.parametrize("suffix", ["txt", "bin", "jsonl"])
def test_a_resumed_run_keeps_what_it_began_with(server, suffix):
    server.files[f"a.{suffix}"] = _content(suffix, 0)
    flags = f"--data {server.url}/a.{suffix} --seq-len 64 --steps 2 --checkpoint-every 1"
    assert run(f"{flags} --out whole") == 0
    shutil.rmtree(shutil.copytree("whole", "run") + "/checkpoints/step_00000002")
    server.files[f"a.{suffix}"] = _content(suffix, 1)
    assert run("--resume --out run", base="") == 0
    assert history("run") == history("whole")


@pytest.mark.parametrize("suffix", ["txt", "bin", "jsonl"])
def test_a_urls_secrets_are_in_no_file_message_or_traceback(server, suffix, capsys, empty_cache):
    server.files[f"a.{suffix}"] = _content(suffix, 0)
    url = server.url.replace("//", "//ann:SECRET@") + f"/a.{suffix}?sig=SECRET"
    assert run(f"--data {url} --seq-len 64 --steps 1 --out run") == 0
    assert run("--resume --steps 2 --out run", base="") == 2
    assert run(f"--resume --steps 2 --data {url} --out run", base="") == 0
    assert run("--steps 1 --out other") == compare.main(["run", "other"]) == 0
    assert run(f"--data {url} --minutes 1 --dry-run --tokenizer byte", base="--kernels numpy") == 0
    for flags in (f"--data {url.replace('/a.', '/*.')}", f"--model {url}", url):
        assert run(flags) == 2
    printed = "".join(capsys.readouterr())
    assert "again in full" in printed and "SECRET" not in printed
    stored = [*Path("run").rglob("*"), *empty_cache.rglob("*")]
    assert not [
        x for x in stored if "SECRET" in x.name or (x.is_file() and b"SECRET" in x.read_bytes())
    ]
    server.faults = itertools.repeat("drop")
    with pytest.raises(UserError) as caught:
        train(TrainConfig(data=url.replace("/a.", "/b."), kernels="numpy"))
    assert "SECRET" not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("https://ann:a/b@c@host:8/a.txt", "https://***@host:8/a.txt"),
        ("see s3://token@host/a?b=c#d now", "see s3://***@host/a?*** now"),
        ("https://host:8/@ann/a.txt?download=true", None),
        ("hf://datasets/ann/notes@main/a.txt", None),
        ("C:/data/a@b/c?.txt", None),
    ],
)
def test_only_passwords_and_queries_are_hidden(text, shown):
    assert without_secrets(text) == (shown or text)


def _publish(server, folder):
    for path in Path(folder).iterdir():
        server.files[f"ann/model/resolve/main/{path.name}"] = path.read_bytes()


def test_an_id_means_the_newest_commit_or_offline_the_cached_one(server):
    for layers, is_offline, expected in ((2, False, 2), (1, False, 1), (2, True, 1)):
        folder = write_huggingface(Path("model"), model=dataclasses.replace(BYTES, n_layer=layers))
        _publish(server, folder)
        _go_offline(server, is_offline)
        assert len({name[:3] for name in weights_of("ann/model") if name[0] == "h"}) == expected


def test_what_another_program_has_cached_does_not_choose_the_tokenizer(server):
    from huggingface_hub import hf_hub_download

    _publish(server, chat_model())
    whole = trained_bpe()
    server.files["ann/model/resolve/main/tokenizer.json"] = whole.to_str().encode()
    for name in ("config.json", "vocab.json", "merges.txt"):
        hf_hub_download("ann/model", name)
    _go_offline(server, True)
    with pytest.raises(UserError, match=r"tokenizer\.json .* out of reach"):
        open_model("ann/model").tokenizer.encode("the otter")
    _go_offline(server, False)
    ids = open_model("ann/model").tokenizer.encode("the otter")
    assert ids.tolist() == whole.encode("the otter").ids


@pytest.mark.parametrize(
    ("status", "words"),
    [(500, r"chat_template\.jinja"), (401, "refused.*HF_TOKEN"), (403, "refused")],
)
def test_a_file_that_the_hub_does_not_give_is_an_error_that_says_why(server, status, words):
    _publish(server, chat_model())
    server.failing["ann/model/resolve/main/chat_template.jinja"] = status
    with pytest.raises(UserError, match=words):
        open_model("ann/model").tokenizer.files()
