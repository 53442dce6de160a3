"""`python -m tests.released.store` writes format_N/, once, when the format's version has risen.

It holds runs that stopped half way, their data, and in expected/ what they went on to do.
"""

import contextlib
import json
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

from gpt2._formats.checkpoint import FORMAT_VERSION
from gpt2._formats.run_folder import RunFolder
from gpt2._settings import as_flags
from gpt2._tokenizer.tokenizers import ByteTokenizer
from gpt2.config import SampleConfig, TrainConfig
from gpt2.monitor import Monitor
from gpt2.preparing import prepare
from gpt2.sampling import Sampler
from gpt2.trainer import train
from tests.gpt2.builders import history, write_tokenizer
from tests.gpt2.parallel.jobs import run_all

_TEXT = "".join(f"the {n}th step is not the {n * n}th.\n" for n in range(60))
_BOTH = dict(
    n_layer=1, n_head=2, n_embd=8, context=16, seq_len=16, batch_size=2, total_batch_size=64,
    steps=40, lr=0.03, val_every=10, sample_every=0, kernels="numpy",
)  # fmt: skip
RUNS = {
    "gpt2": dict(data="text.txt"),
    "neox": dict(
        data="shards", tokenizer="./words", optimizer="lamb", rotary_fraction=0.5, tied_head=False,
        parallel_residual=True, gelu="erf", skip_loss_z=5.0,
    ),
    "mix": dict(data=["text.txt", "table.csv"], data_weights=[1, 3], text_field="line"),
    "muon": dict(data="text.txt", optimizer="muon", architecture="qwen3", n_kv_head=1),
    "lora": dict(model="./muon", data="pairs.jsonl", lora_rank=2, dropout=0.1, tokenizer="./terse"),
    # Chats of up to three turns, in the plain template, packed several to a row.
    "chats": dict(data="chats.jsonl", context=128, seq_len=128, total_batch_size=256),
    "frozen": dict(model="./chats", data="text.txt", context=128, freeze=["wte", "h.0.mlp"]),
    # It validates on unlike text, so its best checkpoint is older than its newest.
    "best": dict(data="text.txt", val_data="unlike.txt", val_every=4),
    # Its tokenizer has an added token, which gets a row that LoRA trains.
    "grown": dict(model="./gpt2", data="pairs.jsonl", lora_rank=2, tokenizer="./longer"),
    # Its second half is a second epoch, whose rows are cut anew.
    "averaged": dict(data="text.txt", new_tokenizer=260, recut=True, ema=0.8),
    "gemma": dict(data="text.txt", architecture="gemma3", sliding_window=5),
    "narrow": dict(model="./gemma", data="text.txt", lora_rank=2, frozen_dtype="int4"),
    "dpo": dict(model="./gpt2", data="ranked.jsonl", tokenizer="./terse", lr=0.003),
}  # fmt: skip


def sample_of(model):
    return Sampler(model, kernels="numpy").complete("the 1", SampleConfig(max_tokens=10))[0]


class _StopHalfWay(Monitor):
    step = 0

    def stepped(self, record):
        self.step = record["step"]

    def should_stop(self):
        return self.step >= _BOTH["steps"] // 2


def _write_local_steps():
    """Two replicas take the first half, and what is expected is that one takes the rest."""
    settings = _BOTH | dict(data="text.txt", local_steps=4, checkpoint_every=20, out="local")
    relative = "import gpt2._run.plan, pathlib\ngpt2._run.plan.anchored = str\n"
    run_all(
        2, " ".join(as_flags(settings)), prelude=relative + "pathlib.Path.absolute = lambda x: x"
    )
    shutil.rmtree("local/checkpoints/step_00000040")
    RunFolder(Path("local")).metrics.keep_until(20)
    with TemporaryDirectory() as folder:
        train(TrainConfig(out=shutil.copytree("local", f"{folder}/run"), resume=True))
        _write_expected("local", f"{folder}/run")


def _write_expected(name, whole):
    Path(name, ".lock").unlink(missing_ok=True)
    expected = {"sample": sample_of(Path(name)), "metrics": history(whole)}
    Path("expected", f"{name}.json").write_text(json.dumps(expected) + "\n")


def _chat(n):
    """A chat of one to three turns. Some have a system message, or an answer of weight 0."""
    messages = [{"role": "system", "content": "Add."}] if n % 5 == 0 else []
    for turn in range(1 + n % 3):
        messages.append({"role": "user", "content": f"{n}+{turn}"})
        messages.append({"role": "assistant", "content": str(n + turn)})
    if n % 6 == 1:
        messages[-3]["weight"] = 0
    return {"messages": messages}


def _write_run(name):
    settings = _BOTH | RUNS[name]
    train(TrainConfig(**settings, out=name), _StopHalfWay())
    with TemporaryDirectory() as whole:
        train(TrainConfig(**settings, out=whole))
        _write_expected(name, whole)


def _write_data():
    Path("text.txt").write_bytes(_TEXT.encode())
    rows = "".join(f'{n};"{line}"\n' for n, line in enumerate(_TEXT.upper().splitlines()))
    Path("table.csv").write_bytes(f"id;line\n{rows}".encode())
    prepare("text.txt", "shards", tokenizer=write_tokenizer(Path("words")))
    pairs = (json.dumps({"prompt": str(n), "completion": str(n * n)}) for n in range(60))
    Path("pairs.jsonl").write_bytes("\n".join(pairs).encode())
    ranked = (
        json.dumps({"prompt": str(n), "chosen": "the", "rejected": str(n)}) for n in range(60)
    )
    Path("ranked.jsonl").write_bytes("\n".join(ranked).encode())
    Path("chats.jsonl").write_bytes("\n".join(json.dumps(_chat(n)) for n in range(60)).encode())
    Path("unlike.txt").write_bytes(_TEXT[:600].title().encode())
    Path("terse").mkdir()
    template = {"chat_template.jinja": b"{% for m in messages %}{{ m.content }}:{% endfor %}"}
    for name, content in (ByteTokenizer().files() | template).items():
        Path("terse", name).write_bytes(content)
    (shutil.copytree("terse", Path("longer")) / "added_tokens.json").write_text('{"25": 257}')


def _write():
    _write_data()
    Path("expected").mkdir()
    for name in RUNS:
        _write_run(name)
    _write_local_steps()
    shutil.rmtree("words")  # a checkpoint has its own copy
    shutil.rmtree("terse")
    shutil.rmtree("longer")


if __name__ == "__main__":
    (folder := Path(__file__).with_name(f"format_{FORMAT_VERSION}")).mkdir()
    # The data's paths stay relative, so that they hold in any copy of the folder.
    with (
        contextlib.chdir(folder),
        mock.patch("gpt2._run.plan.anchored", str),
        mock.patch.object(Path, "absolute", lambda path: path),
    ):
        _write()
