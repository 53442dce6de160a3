"""The real download code, against a server on loopback."""

import gzip
import hashlib
import itertools
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from gpt2 import prepare
from gpt2._data.files.downloads import Downloads
from gpt2._io import http
from gpt2.config import TrainConfig
from gpt2.errors import UserError
from gpt2.monitor import Monitor
from gpt2.trainer import train
from tests import machine
from tests.gpt2.builders import read_metrics, run, weights_of, write_shard
from tests.gpt2.data.builders import as_bytes, both_splits_of, ids_in, opener_of, tokens_of
from tests.gpt2.data.server import FAULTS, Server
from tests.gpt2.tokenizer.builders import open_tokenizer
from tests.internals import datasets

pytestmark = pytest.mark.usefixtures("in_an_empty_folder", "empty_cache")

IDS = np.random.default_rng(0).integers(0, 257, (6, 1500)).tolist()
SHARD_BYTES = 1024 + 2 * 1500
NAMES = [f"s_{n:02d}.bin" for n in range(6)]


@pytest.fixture
def server(hub):
    """Its shards have copies in the working folder."""
    for name, ids in zip(NAMES, IDS, strict=True):
        hub.files[name] = write_shard(Path(name), ids).read_bytes()
    return hub


@pytest.fixture
def gpt2_files():
    """Cached before the server stands in for Hugging Face."""
    open_tokenizer("gpt2").files()


def downloaded(cache):
    return sorted(path.name[17:] for path in cache.glob("downloads/[!.]*"))


_TWO_SHARDS = f"--cache-limit {2.2 * SHARD_BYTES / 1e9}"
_QUICK_FAULTS = [fault for fault in FAULTS if fault not in ("stall", "silence", "throttle")]


@pytest.mark.parametrize(
    ("limit", "faults"),
    [
        pytest.param("", FAULTS, id="all", marks=pytest.mark.slow),
        pytest.param(_TWO_SHARDS, FAULTS, id="two", marks=pytest.mark.slow),
        pytest.param(_TWO_SHARDS, _QUICK_FAULTS, id="two, with no timeouts"),
    ],
)
def test_a_run_fed_by_a_faulty_server_has_the_losses_of_a_local_one(
    server, empty_cache, monkeypatch, limit, faults
):
    monkeypatch.setattr(http, "TIMEOUT_SECONDS", 0.25)
    flags = "--steps 70 --val-every 20 --data {0}s_{{01..05}}.bin --val-data {0}s_00.bin --out"
    assert run(f"{flags.format('')} local") == 0
    server.faults = itertools.cycle([*random.Random(1).sample(faults, len(faults)), None])
    assert run(f"{limit} {flags.format(server.url + '/')} remote") == 0
    for key in ("loss", "grad_norm", "val_loss"):
        assert read_metrics(Path("remote"), key) == read_metrics(Path("local"), key)
    np.testing.assert_equal(weights_of("remote"), weights_of("local"))
    assert {fault for _, _, fault, _ in server.requests} >= set(faults)
    assert len(downloaded(empty_cache)) == (2 if limit else 6)


def test_the_limit_holds_when_a_size_is_learnt_only_on_reconnecting(server, empty_cache):
    server.faults = itertools.cycle(["no length", None])
    flags = f"--steps 70 --data {server.url}/s_{{01..05}}.bin --val-data {server.url}/s_00.bin"
    assert run(f"{_TWO_SHARDS} {flags}") == 0
    assert len(downloaded(empty_cache)) == 2


@pytest.mark.parametrize("fault", ["truncate", "stall", "no length"])
def test_a_broken_download_goes_on_from_where_it_was(server, monkeypatch, fault):
    monkeypatch.setattr(http, "TIMEOUT_SECONDS", 1.5)
    server.faults = iter([fault])
    assert tokens_of(f"{server.url}/s_00.bin") == IDS[0]
    assert [start for _, start, *_ in server.requests] == [0, SHARD_BYTES // 3]


@pytest.mark.parametrize("changed", [False, True])
def test_a_later_process_resumes_a_part_unless_the_file_has_changed(server, changed):
    server.faults = itertools.chain(["truncate"], itertools.repeat("500"))
    with pytest.raises(UserError, match=r"s_00.bin: HTTP 500, 16 times in a row"):
        tokens_of(f"{server.url}/s_00.bin")
    server.faults, server.requests = iter(()), []
    server.files["s_00.bin"] = server.files[NAMES[changed]]
    assert tokens_of(f"{server.url}/s_00.bin") == IDS[changed]
    assert max(start for _, start, *_ in server.requests) == (0 if changed else SHARD_BYTES // 3)


def test_waits_double_and_heed_the_server(server, monkeypatch):
    monkeypatch.setattr(http, "FIRST_WAIT_SECONDS", 1)
    answers = iter([http._TransientError("HTTP 500")] * 8 + [http._TransientError("HTTP 429", 200)])
    http._answered.add(server.url[7:])
    waits = []

    def attempt():
        if error := next(answers, None):
            raise error

    http._with_retries(server.url, waits.append, attempt)
    assert waits == pytest.approx(
        [0.875 * w for w in (1, 2, 4, 8, 16, 32, 60, 60)] + [200], rel=0.15
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "HTTP 404. Check the name"),
        (b"<html>Please log in</html>", "is not a token file"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (slice(-2), "tokens in its header need"),
    ],
)
def test_a_wrong_file_is_named_and_not_kept(server, empty_cache, capsys, content, message):
    server.files["x.bin"] = server.files[NAMES[0]][content] if type(content) is slice else content
    assert run(f"--data {server.url}/x.bin?signature=secret --out a") == 2
    error = capsys.readouterr().err
    assert message in error
    assert f"{server.url}/x.bin" in error
    assert "secret" not in error
    assert downloaded(empty_cache) == []
    assert not Path("a").exists()


def test_a_host_that_never_answers_is_given_up_quickly(server):
    with Server() as silent:
        silent.faults = itertools.repeat("drop")
        http._answered.discard(silent.url[7:])
        with pytest.raises(UserError, match="3 times in a row"):
            tokens_of(f"{silent.url}/a.bin")


def test_readers_that_share_a_cache_download_each_shard_once(server, monkeypatch):
    copied, copy = [], Downloads._copy
    monkeypatch.setattr(
        Downloads, "_copy", lambda *args: copied.append(args[1].url[-8:]) or copy(*args)
    )
    server.faults = itertools.repeat("throttle")
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(tokens_of, [f"{server.url}/s_{{00..05}}.bin"] * 3))
    assert results == [sum(IDS, [])] * 3  # noqa: RUF017
    assert sorted(copied) == NAMES


def test_a_limit_below_one_shard_is_refused(server):
    with pytest.raises(UserError, match="leaves no room"):
        tokens_of(f"{server.url}/s_00.bin", cache_limit=1e-6)


def test_a_run_starts_on_one_shard_stops_while_it_waits_and_resumes_without_it(server, empty_cache):
    class Impatient(Monitor):
        progress = None

        def waiting(self, progress):
            self.progress = progress

        def should_stop(self):
            return self.progress is not None and NAMES[3] in server.asked_for() and self.step >= 23

        def stepped(self, record):
            self.step = record["step"]

    server.gates[NAMES[3]] = gate = threading.Event()
    sizes = dict(
        n_layer=1, n_embd=16, seq_len=16, batch_size=12, steps=40, val_every=0, kernels="numpy"
    )
    remote = TrainConfig(data=[f"{server.url}/s_{{00..05}}.bin"], out="a", **sizes)
    assert train(remote, Impatient()).step == 3 * 93 // 12
    gate.set()
    for path in empty_cache.glob("downloads/*s_0[01].bin"):
        path.unlink()
    server.requests.clear()
    losses = train(TrainConfig(out="a", resume=True)).losses
    assert losses == train(TrainConfig(data=["s_*.bin"], out="b", **sizes)).losses
    assert not set(server.asked_for()) & set(NAMES[:2])


def test_text_at_a_url_is_tokenised_as_it_arrives_and_then_cached(server):
    lines = [f"story {n}" for n in range(9000)]
    records = "".join(f'{{"text": "{line}"}}\n' for line in lines)
    server.files["a.jsonl.gz"] = gzip.compress(records.encode())
    server.faults = iter(["truncate", "500", "no ranges"])
    assert tokens_of(f"{server.url}/a.jsonl.gz", shard_tokens=30_000) == as_bytes(*lines)
    server.faults = itertools.repeat("drop")
    assert tokens_of(f"{server.url}/a.jsonl.gz", shard_tokens=30_000) == as_bytes(*lines)


def test_parquet_at_a_url_is_read_by_ranges(server, empty_cache, monkeypatch):
    import pyarrow.parquet

    noise = random.Random(0).randbytes
    columns = {"before": [noise(10**6)] * 2, "text": ["one", "two"], "after": [noise(10**6)] * 2}
    pyarrow.parquet.write_table(pyarrow.table(columns), "a.parquet", write_statistics=False)
    server.files["a.parquet"] = content = Path("a.parquet").read_bytes()
    column = pyarrow.parquet.read_metadata("a.parquet").row_group(0).column(1)
    counts, readinto = [], http.RemoteFile.readinto

    def counted(remote, buffer):
        counts.append(readinto(remote, buffer))
        return counts[-1]

    monkeypatch.setattr(http.RemoteFile, "readinto", counted)
    assert tokens_of(f"{server.url}/a.parquet") == as_bytes("one", "two")
    _, *later_starts = [start for _, start, *_ in server.requests]
    assert column.dictionary_page_offset in later_starts
    assert max(later_starts) > len(content) - 10**5  # the footer
    assert sum(counts) < len(content) / 4  # and so neither of the other columns
    assert downloaded(empty_cache) == []


def _publish(server, repository, files):
    server.files |= {f"datasets/{repository}/resolve/main/{n}": raw for n, raw in files.items()}


@pytest.mark.parametrize(
    "pattern", ["ids/s_*.bin", "ids", "**/s_0{0..5}.bin", "ids/s_{00..05}.bin"]
)
def test_hugging_face_patterns_are_listed_and_then_work_offline(server, pattern):
    shards = {f"ids/{name}": server.files[name] for name in NAMES[::-1]}
    _publish(server, "me/data", shards | {"README.md": b"about", "ids/.hidden.bin": b""})
    server.faults = iter(["429", None, "500"])
    assert tokens_of(f"hf://datasets/me/data/{pattern}") == sum(IDS, [])  # noqa: RUF017
    server.faults = itertools.repeat("drop")
    assert len(tokens_of(f"hf://datasets/me/data/{pattern}")) == 9000


def test_only_hugging_face_itself_gets_the_token(server, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_made_up")
    with Server() as other:
        other.files = server.files
        server.redirects["datasets/me/data/resolve/main/a.bin"] = f"{other.url}/s_00.bin"
        assert tokens_of("hf://datasets/me/data/a.bin", f"{other.url}/s_01.bin") == IDS[0] + IDS[1]
    assert {request[3] for request in server.requests} == {"Bearer hf_made_up"}
    assert [request[3] for request in other.requests] == [None, None]


@pytest.mark.parametrize(
    ("name", "repository", "stem", "length"),
    [
        ("fineweb10b", "kjj0/fineweb10B-gpt2", "fineweb", 103),
        ("fineweb-edu100b", "karpathy/fineweb-edu-100B-gpt2-token-shards", "edu_fineweb", 2),
    ],
)
def test_named_shards_come_from_their_repositories(server, name, repository, stem, length):
    names = [f"{stem}_{part}.bin" for part in ("val_000000", "train_000001", "train_000002")]
    _publish(server, repository, dict(zip(names, server.files.values(), strict=False)))
    Path(name).write_text("a known name wins over a path")
    with opener_of(open_tokenizer("gpt2"), 50257) as opener:
        training, validation = opener.open([name])
        assert (ids_in(validation), training.length()) == (IDS[0], length)
        assert [training.shard(index).open().tolist() for index in (0, 1)] == IDS[1:3]
    with pytest.raises(UserError, match="pass --tokenizer gpt2"):
        tokens_of(name)


def test_tinystories_is_split_into_stories(server):
    texts = {"train": b"one<|endoftext|>two", "valid": b"three"}
    files = {f"TinyStoriesV2-GPT4-{part}.txt": raw for part, raw in texts.items()}
    _publish(server, "roneneldan/TinyStories", files)
    assert both_splits_of("tinystories") == [as_bytes("one", "two"), as_bytes("three")]


@pytest.mark.slow
def test_tinyshakespeare_has_llmcs_checksums(gpt2_files, server, monkeypatch):
    server.files["input.txt"] = machine.real_file("tinyshakespeare.txt").read_bytes()
    monkeypatch.setattr(datasets, "SHAKESPEARE_URL", f"{server.url}/input.txt")
    assert prepare.main(["tinyshakespeare", "--out", "out"]) == 0
    assert {p.name: hashlib.sha256(p.read_bytes()).hexdigest() for p in Path("out").iterdir()} == {
        "tinyshakespeare_val_000000.bin": (
            "fe99db720dc7c83e694806d4e047a952909411da1daccde4ccc2e55f40882a62"
        ),
        "tinyshakespeare_train_000001.bin": (
            "8a70606be574040c26d225694f5f9759973b419852d22f7fe5c118e1b359dcc8"
        ),
    }


def test_another_text_is_not_taken_for_tinyshakespeare(server, monkeypatch):
    server.files["input.txt"] = b"First Citizen:"
    monkeypatch.setattr(datasets, "SHAKESPEARE_URL", f"{server.url}/input.txt")
    with pytest.raises(UserError, match="did not give the known text"):
        tokens_of("tinyshakespeare")


def test_the_token_is_kept_back_if_the_user_says_so(server, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_made_up")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    _publish(server, "me/data", {"a.bin": server.files[NAMES[0]]})
    assert tokens_of("hf://datasets/me/data") == IDS[0]
    assert {request[3] for request in server.requests} == {None}


def test_the_certificates_that_hugging_faces_client_trusts_are_trusted(server, monkeypatch):
    import requests

    asked, get = [], requests.get
    monkeypatch.setattr(requests, "get", lambda *a, **k: asked.append(k["verify"]) or get(*a, **k))
    for name in ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("SSL_CERT_FILE", NAMES[0])
    tokens_of(f"{server.url}/s_00.bin")
    assert asked == [NAMES[0]]


@pytest.mark.parametrize(
    "address",
    [
        "@refs/convert/parquet/20231101.en/",
        "@refs%2Fconvert%2Fparquet/20231101.en",
        "@refs/convert/parquet/20231101.en/a.md",
        "@refs/convert/parquet/*/*.md",
    ],
)
def test_revisions_and_folders_are_read_as_the_hub_reads_them(server, address):
    server.files["datasets/me/data/resolve/refs/convert/parquet/20231101.en/a.md"] = b"words"
    assert tokens_of(f"hf://datasets/me/data{address}") == as_bytes("words")


def test_a_folder_on_the_hub_is_read_as_a_local_one(server):
    splits = {f"data/{x}-00000.txt": x.encode() for x in ("train", "validation", "test")}
    _publish(server, "me/data", splits | {"data/chart.png": b"\x89PNG\0"})
    assert both_splits_of("hf://datasets/me/data") == [as_bytes("train"), as_bytes("validation")]


@pytest.mark.parametrize("faults", [[], ["truncate", "500"]])
def test_a_shard_that_the_server_compresses_arrives_whole(server, faults):
    server.encoded.add(NAMES[0])
    server.faults = iter(faults)
    assert tokens_of(f"{server.url}/s_00.bin") == IDS[0]


def test_a_page_to_sign_in_is_not_taken_for_the_text(server):
    server.files["book.txt"] = server.files["a.html"] = page = b"\n<!DOCTYPE html><p>Sign in"
    with pytest.raises(UserError, match="answered with a web page"):
        tokens_of(f"{server.url}/book.txt")
    assert tokens_of(f"{server.url}/a.html") == as_bytes(page.decode())


def test_epochs_are_counted_from_the_shards_headers(server, empty_cache, capsys):
    assert run(f"--data {server.url}/s_{{00..05}}.bin --epochs 8 --val-every 0 --dry-run") == 0
    assert f"{8 * 6 * 93 // 16} steps" in capsys.readouterr().out
    assert downloaded(empty_cache) in ([], NAMES[:1])


def test_training_goes_on_where_hellaswag_cannot_be_had(server, monkeypatch, capsys):
    monkeypatch.setattr("gpt2._evals.hellaswag.URL", f"{server.url}/gone.jsonl")
    assert run("--hellaswag --steps 1 --val-tokens 64") == 0
    assert (
        "bring your own copy of hellaswag_val.jsonl with --hellaswag-data"
        in capsys.readouterr().err
    )
