"""The code of the manual, and of each released one, does its job. Its links and flags exist."""

import gzip
import json
import math
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import pytest
from tokenizers import Tokenizer

from gpt2.config import SampleConfig, TrainConfig
from gpt2.sampling import Sampler
from tests import flags_page, machine
from tests.gpt2.builders import read_metrics, run
from tests.released import manuals

PAGES = manuals.pages_in(machine.ROOT)
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)

_NOT_HERE = re.compile(r"\b(pip install|pytest)\b|#.*\b(needs|downloads)\b")
_TRAINS = r"-m gpt2\.train (?!.*--dry-run)"
# Whatever is installed, these names mean this Python and this checkout.
_PRELUDE = f"""
python() {{ {shlex.quote(sys.executable)} "$@"; }}
gpt2() {{ python -m gpt2 "$@"; }}
torchrun() {{ python -m torch.distributed.run "$@"; }}
"""


def lines_of(block):
    return block.replace("\\\n", " ").splitlines()


def blocks_of(page):
    return manuals.blocks_of(page.read_text(encoding="utf-8"))


def offline_commands(blocks):
    for language, block in blocks:
        if language == "python":
            yield f"python -c {shlex.quote(block)}"
        elif language == "sh" and not block.startswith("#!"):  # that is for Slurm
            lines = (line for line in lines_of(block) if not _NOT_HERE.search(line))
            yield from (_shortened(line.partition(" #")[0].strip()) for line in lines)


def _shortened(command):
    if "--minutes" in command:
        return re.sub(r"--minutes \S+", "--minutes 0.02 --sample-tokens 8", command)
    if re.search(_TRAINS, command):
        # A resumed run gets more steps, so that it has some left to take.
        return f"{command} --sample-tokens 8 --steps {300 if '--resume' in command else 3}"
    return f"{command} 3" if command.endswith("pytorch_gpt.py") else command


def _flag(command, name):
    found = re.findall(rf' {name} ("[^"]*"|\S+)', command)
    return found[-1].strip('"') if found else ""


def _opens(model):
    config = SampleConfig(max_tokens=2, stop_at_end=False)
    assert Sampler(Path(model), kernels="numpy").complete("Once", config)[0]


def _trained(command, printed, written):
    logs = [path for path in written if path.name == "metrics.jsonl"]
    (folder,) = (path.parent for path in logs if "earlier_run" not in path.parts)
    assert folder == Path(_flag(command, "--out") or folder)
    steps = json.loads((folder / "settings.json").read_text())["steps"]
    assert "--minutes" in command or steps == int(re.findall(r"steps[ =](\d+)", command)[-1])
    losses = read_metrics(folder, "loss")
    assert list(losses) == list(range(1, steps + 1))
    assert all(0 < loss < math.inf for loss in losses.values())
    # Fine-tuning's rate is too low to show in three steps, and the own loop's rows are noise.
    if "--model runs/" not in command and "randint" not in command:
        validation = read_metrics(folder, "val_loss")
        assert validation[steps] < validation[0] - 0.1
    assert folder / "checkpoints" / f"step_{steps:08}" / "checkpoint.json" in written
    assert any("tfevents" in path.name for path in written) == ("--tensorboard" in command)
    _opens(folder)


def _exported(command, printed, written):
    out = Path(_flag(command, "--out") or "book-hf")  # the API's example has no flags
    assert any(path.is_relative_to(out) for path in written)
    if out.suffix == ".gguf":
        assert "token_embd.weight" in {
            x.name for x in import_module("gguf").GGUFReader(out).tensors
        }
    else:
        _opens(out)


def _sampled(command, printed, written):
    samples, prompt = printed.split("\n---\n"), _flag(command, "--prompt")
    assert len(samples) == int(_flag(command, "--num-samples") or 1)
    assert all(sample.startswith(prompt) and sample[len(prompt) :].strip() for sample in samples)


def _made_a_tokenizer(command, printed, written):
    tokenizer = Tokenizer.from_file(f"{_flag(command, '--out')}/tokenizer.json")
    assert tokenizer.decode(tokenizer.encode("Once upon a time").ids) == "Once upon a time"


def _plotted(command, printed, written):
    (chart,) = written
    assert chart.name == (_flag(command, "--out") or "plot.png")
    assert import_module("matplotlib.image").imread(chart).std() > 0


def _prints(pattern):
    def check(command, printed, written):
        assert re.search(pattern, printed)

    return check


# What a command must leave or print, by a pattern in it. Every command must match at least one.
_CHECKS = {
    _TRAINS + r"|TrainConfig\(.*steps=": _trained,
    r"weights=rewards": _prints(r"(9\d|100)% of the tokens are even"),
    r"gpt2\.export": _exported,
    r"-m gpt2\.sample": _sampled,
    r"-m gpt2\.generate": _prints(r"answers.jsonl has all 2 answers"),
    r"orders\.py": _prints(r"300 orders to orders.csv"),
    r"tickets\.py": _prints(r"324 tickets to tickets.csv"),
    r"-m gpt2\.tokenizer": _made_a_tokenizer,
    r"-m gpt2\.plot": _plotted,
    r"-m gpt2\.evaluate": _prints(r"loss +\d\.\d+ .*\n.*perplexity +\d"),
    r"-m gpt2\.compare": _prints(r"bits per byte.*\nruns/\w+ +\d\.\d+ .*--lr"),
    r"--dry-run": _prints(r"(?s)[\d,]+ parameters.*\nmemory +[\d.]+ GB"),
    r"gpt2 --help": _prints(r"(?s)usage: gpt2 .*\n  train "),
    r"hf\.patch": _prints(r"Replaced attention \(2\), norms \(9\), activation \(2\), head"),
    r"pytorch_gpt\.py": _prints(r"\n +3 +\d\.\d+ +\d\.\d+\n"),
    # These define a class, set variables, or keep their results in memory.
    r"class WandB|^export |optimizer\.step\(\)": _prints(r"\A\Z"),
}


def _files():
    return {(path, path.stat().st_mtime_ns) for path in Path().rglob("*") if path.is_file()}


@pytest.fixture
def a_users_folder(in_an_empty_folder, empty_cache):
    """With the files that the manual takes for granted."""
    text = "".join(f"Once upon a time there were {n} bears.\n" for n in range(1000))
    for name in ("book.txt", "other-book.txt", "books/a.txt", "books/b.txt"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(f"{name}\n{text}")
    Path("questions.txt").write_text("Once upon\nThere were\n")
    Path("crawl").mkdir()
    Path("crawl/a.jsonl.gz").write_bytes(gzip.compress(json.dumps({"content": text}).encode()))
    shutil.copytree(machine.ROOT / "examples", "examples")
    assert run("--data book.txt --steps 2 --out runs/book") == 0


def _sessions():
    """Each page's commands. A released page runs as far as it has any that no later manual has."""
    pages = {page.stem: blocks_of(page) for page in PAGES}
    for release, manual in manuals.released().items():
        pages |= {f"{release}-{name}": blocks for name, blocks in manual["blocks"].items()}
    seen = set()
    for name, blocks in pages.items():
        commands = list(offline_commands(blocks))
        if new := [index for index, command in enumerate(commands) if command not in seen]:
            yield pytest.param(commands[: new[-1] + 1], id=name)
        seen.update(commands)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="the commands are for a POSIX shell")
@pytest.mark.parametrize("commands", list(_sessions()))
def test_offline_commands_do_their_job(commands, a_users_folder, tmp_path):
    if missing := [name for name in ("gguf", "matplotlib", "tensorboard") if not find_spec(name)]:
        pytest.skip(f"needs {missing[0]}")
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "hub")}
    environment |= {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""}
    for command in commands:
        print(command)  # a failure's report ends with the command that failed
        checks = [check for pattern, check in _CHECKS.items() if re.search(pattern, command)]
        assert checks, "add this kind of command to _CHECKS"
        before = _files()
        done = subprocess.run(
            ["bash", "-c", _PRELUDE + command], env=environment, capture_output=True, timeout=300
        )
        assert done.returncode == 0, done.stderr.decode(errors="replace")
        written = {path for path, _ in _files() - before}
        for check in checks:
            check(command, done.stdout.decode(errors="replace"), written)


def _assert_real_flags(blocks):
    for language, block in blocks:
        if language == "toml":
            TrainConfig(**{key.replace("-", "_"): x for key, x in tomllib.loads(block).items()})
        for name, rest in re.findall(r"-m gpt2\.(\w+)([^#\n]*)", "\n".join(lines_of(block))):
            used = {word for word in rest.split() if word.startswith("-")}
            assert used <= flags_page.flags_of(name), name + rest


@every_page
def test_commands_and_settings_have_real_flags(page):
    _assert_real_flags(blocks_of(page))


@pytest.mark.parametrize("release", manuals.released())
def test_the_flags_of_a_released_manual_are_still_taken(release):
    manual = manuals.released()[release]
    for blocks in manual["blocks"].values():
        _assert_real_flags(blocks)
    assert set(manual["flags"]) <= flags_page.all_flags()


def test_the_page_of_flags_is_current():
    written = flags_page.PATH.read_text(encoding="utf-8")
    assert written == flags_page.page(), "run `python -m tests.flags_page`"


def _anchors(page):
    prose = re.sub(r"(?ms)^```.*?^```", "", page.read_text(encoding="utf-8"))
    titles = re.findall(r"(?m)^#+ (.*)", prose)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@every_page
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https:)(.*?)\)", page.read_text(encoding="utf-8")):
        name, _, anchor = link.partition("#")
        assert (target := page.parent / name if name else page).exists(), link
        assert not anchor or anchor in _anchors(target), link
    assert page == PAGES[0] or f"(docs/{page.name})" in PAGES[0].read_text(encoding="utf-8")
