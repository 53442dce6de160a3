"""Use every dependency of the base install, at the version that a new user gets.

The tests cannot do this, because transformers and torch hold some of those libraries at older
versions. `.ci/installed` runs this script in a clean environment and an empty folder. It needs no
network: a server on loopback stands in for Hugging Face and for a host of data.
"""

import functools
import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from importlib import metadata
from pathlib import Path

import numpy as np

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

SERVED = Path("served")
SMALL_RUN = "--steps 3 --seq-len 16 --batch-size 4 --sample-tokens 8"

# A tokenizer of four tokens, in which "abba" is ab, b, a.
TOKENIZER = {
    "version": "1.0",
    "added_tokens": [],
    "model": {
        "type": "BPE",
        "vocab": {"<|endoftext|>": 0, "a": 1, "b": 2, "ab": 3},
        "merges": [["a", "b"]],
    },
}
NEOX_YAML = """
num_layers: 1
hidden_size: 16
num_attention_heads: 2
max_position_embeddings: 16
hidden_dropout: 0
attention_dropout: 0
lr_decay_style: cosine
train_iters: 7
optimizer: {type: adam, params: {lr: 0.001}}
"""

# As sitecustomize.py, this lists what every process imports, also the one that runs chat templates.
LIST_IMPORTS = """
import sys
def note(event, arguments):
    if event == "import":
        with open("imported.txt", "a") as file:
            print(arguments[0].partition(".")[0], file=file)
sys.addaudithook(note)
"""


class HubHandler(SimpleHTTPRequestHandler):
    """Serves files, with the two headers by which Hugging Face's client caches them."""

    def end_headers(self):
        self.send_header("X-Repo-Commit", "0" * 40)
        self.send_header("ETag", hashlib.sha256(self.path.encode()).hexdigest())
        super().end_headers()

    def log_message(self, *_):
        pass


def gpt2(arguments, **streams):
    command = [sys.executable, "-m", "gpt2", *arguments.split()]
    done = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **streams)
    return done.stdout


def ids_in(folder):
    (shard,) = Path(folder).glob("*.bin")
    return np.fromfile(shard, np.uint16, offset=1024).tolist()


def use_a_tokenizer_json_on_a_compressed_download(url):
    Path("tokenizer.json").write_text(json.dumps(TOKENIZER))
    (SERVED / "text.jsonl.zst").write_bytes(zstd.compress(b'{"text": "abba"}\n' * 200))
    gpt2(f"prepare {url}/text.jsonl.zst --tokenizer tokenizer.json --val-fraction 0 --out ids")
    assert ids_in("ids") == ([3, 2, 1, 0] * 200)[:-1]


def use_a_model_on_the_hub(url):
    """It is trained on a downloaded shard, and stored in bfloat16 with its tokenizer.json."""
    shutil.copy(next(Path("ids").glob("*.bin")), SERVED / "shard.bin")
    gpt2(f"train {SMALL_RUN} --data {url}/shard.bin --tokenizer tokenizer.json --out small")
    folder = SERVED / "owner/model/resolve/main"
    gpt2(f"export --model small --dtype bfloat16 --out {folder}")
    from_folder = gpt2(f"sample --model {folder} --prompt ab --no-stop-at-end")
    assert len(from_folder) > 100
    assert gpt2("sample --model owner/model --prompt ab --no-stop-at-end") == from_folder


def use_a_vocabulary_with_merges():
    """An export of the byte tokenizer is a vocab.json and merges.txt, which tiktoken reads."""
    gpt2("export --model tiny --out bytes")
    Path("hello.txt").write_text("hello")
    gpt2("prepare hello.txt --tokenizer bytes --val-fraction 0 --out hello")
    assert ids_in("hello") == list(b"hello")
    assert gpt2("chat --model bytes --max-tokens 9", input="Hello\nAgain\n").count("\n") >= 2


def use_a_spreadsheet_with_lora():
    rows = "".join(f"{n};{n * n}\r\n" for n in range(30))
    Path("pairs.csv").write_bytes(f"Prompt;Completion\r\n{rows}".encode("utf-8-sig"))
    gpt2("train --model bytes --data pairs.csv --lora-rank 2 --dropout 0.1 --keep-best --out tuned")
    gpt2("export --model tuned --format peft --out adapters")
    scores = [gpt2(f"evaluate --model {name} --data pairs.csv") for name in ("tuned", "adapters")]
    assert scores[0] == scores[1] != gpt2("evaluate --model bytes --data pairs.csv")


def use_preferences_on_a_narrow_model():
    rows = "".join(f"{n},{n * n},no\n" for n in range(30))
    Path("ranked.csv").write_text(f"prompt,chosen,rejected\n{rows}")
    gpt2("train --model bytes --data ranked.csv --lora-rank 2 --frozen-dtype int4 --out ranked")
    gpt2("generate --model ranked --data pairs.csv --max-tokens 3 --out answers.jsonl")
    assert Path("answers.jsonl").read_bytes().count(b'"generated"') == 30


def use_yaml_and_a_terminal():
    Path("neox.yml").write_text(NEOX_YAML)
    assert "16" in gpt2("train --config neox.yml --dry-run")
    screen, terminal = os.openpty()
    gpt2(f"train {SMALL_RUN} --out shown", stderr=terminal)
    assert b"step 3/3" in os.read(screen, 1 << 16)


def check_that_every_dependency_was_used():
    def normalised(name):
        return re.sub(r"[-_.]", "-", name.lower())

    distributions = metadata.packages_distributions()
    used = {
        normalised(distribution)
        for module in Path("imported.txt").read_text().split()
        for distribution in distributions.get(module, ())
    }
    installed = {normalised(distribution.name) for distribution in metadata.distributions()}
    required = {
        normalised(re.match(r"[\w.-]+", requirement)[0])
        for requirement in metadata.requires("gpt2-triton")
        if "extra ==" not in requirement
    }
    unused = (required & installed) - used
    assert not unused, f"nothing here uses {', '.join(sorted(unused))}: add a command that does"


def main():
    SERVED.mkdir()
    Path("hooks").mkdir()
    Path("hooks/sitecustomize.py").write_text(LIST_IMPORTS)
    os.environ["PYTHONPATH"] = str(Path("hooks").absolute())
    handler = functools.partial(HubHandler, directory=SERVED)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        os.environ.update(HF_ENDPOINT=url, HF_HOME=str(Path("hub").absolute()), TERM="xterm")
        os.environ.pop("HF_HUB_CACHE", None)
        use_a_tokenizer_json_on_a_compressed_download(url)
        use_a_model_on_the_hub(url)
        use_a_vocabulary_with_merges()
        use_a_spreadsheet_with_lora()
        use_preferences_on_a_narrow_model()
        use_yaml_and_a_terminal()
        server.shutdown()
    check_that_every_dependency_was_used()


if __name__ == "__main__":
    main()
