"""What a release stored opens whole. The folders format_N/ are never changed.

format_1_tables/ has a run of format 1 on files that are now read in another way: a CSV that was
plain text then, a special token that was spelled out, and a small file that was all held out.
format_2_chats/ has more runs of format 2, written by commit 744d07f: on packed chats of several
turns, with --freeze, and with --keep-best. format_2_edges/ has runs by that commit on records that
are now read in another way: with tools, reasoning, labels, their own end tokens, and so on.
"""

import contextlib
import json
import shutil
from pathlib import Path

import pytest

from gpt2._data.tokens.opener import Opener
from gpt2._formats.checkpoint import FORMAT_VERSION
from gpt2._formats.run_folder import RunFolder
from gpt2._run.checkpoints.resume import resumed
from gpt2._run.plan import open_batches, plan_run
from gpt2.config import TrainConfig
from gpt2.errors import UserError
from gpt2.exporting import export
from gpt2.trainer import train
from tests.gpt2.builders import history
from tests.gpt2.data.builders import ids_in
from tests.released.store import sample_of

_HERE = Path(__file__).parent
_RUNS = sorted(_HERE.glob("format_*/expected/*.json"))
every_run = pytest.mark.parametrize(
    ("stored", "name"),
    [pytest.param(x.parent.parent, x.stem, id=f"{x.parent.parent.name}-{x.stem}") for x in _RUNS],
)

# Today's rules read these runs' data into other tokens, so their later losses differ.
_READ_OTHERWISE = ("table", "examples", "rows")
_LATER_KEYS = (
    "val_margin",
    "val_margin_stderr",
    "val_tokens",
    "val_bits_per_byte",
    "exact_match",
    "val_examples",
)
_LATER_KEYS += ("usual_val_loss", "usual_val_tokens")


@pytest.fixture
def expected(stored, name, tmp_path, monkeypatch):
    """Leaves the test in a copy of that version's folder."""
    monkeypatch.chdir(shutil.copytree(stored, tmp_path / "copy"))
    return json.loads(Path("expected", f"{name}.json").read_text())


def test_every_format_has_stored_runs():
    folders = {path.parent.parent.name for path in _RUNS}
    assert folders >= {f"format_{version}" for version in range(1, FORMAT_VERSION + 1)}


def _resume(name, **changes):
    return train(TrainConfig(out=name, resume=True, kernels="numpy", **changes))


def _steps(records):
    return [record for record in records if "loss" in record]


@every_run
def test_a_run_goes_on_as_it_would_have_or_says_why_not(name, expected, caplog):
    before, wanted = history(name), expected["metrics"]
    assert 0 < len(before) < len(wanted)
    assert _resume(name).finished
    records = history(name)
    assert ("now gives other tokens" in caplog.text) == (name in _READ_OTHERWISE)
    if name in _READ_OTHERWISE:
        assert records[: len(before)] == before
        assert [x["step"] for x in records if "new_validation" in x] == [20]
        assert [x["lr"] for x in _steps(records)] == [x["lr"] for x in _steps(wanted)]
        # The weights are those of step 20, and not new ones.
        assert _steps(records)[20]["loss"] < _steps(before)[0]["loss"] - 1
        return
    records = [
        {key: x for key, x in record.items() if key in old or key not in _LATER_KEYS}
        for record, old in zip(records, wanted, strict=True)
    ]
    # Another CPU's BLAS rounds differently.
    assert records == [pytest.approx(record, rel=1e-3) for record in wanted]


@every_run
def test_a_run_can_stop_again_on_its_way(name, expected, caplog):
    wanted = expected["metrics"]
    if name in _READ_OTHERWISE:
        wanted = history(_resume(shutil.copytree(name, "at-once")))
        caplog.clear()
    for steps in (32, 40):
        _resume(name, steps=steps, decay_steps=40)
    assert caplog.text.count("now gives other tokens") == (name in _READ_OTHERWISE)
    assert _steps(history(name)) == [pytest.approx(r, rel=1e-3) for r in _steps(wanted)]


@contextlib.contextmanager
def _batches_after_an_upgrade(name, saves):
    if saves:
        _resume(name, steps=21, decay_steps=40)
    config, checkpoint = resumed(TrainConfig(kernels="numpy"), RunFolder(Path(name)), 1)
    with Opener(config, saved=checkpoint.manifest.data) as opener:
        yield open_batches(plan_run(config, opener, checkpoint), opener, checkpoint.manifest.step)


# What each run's own release held out, to its very end.
@pytest.mark.parametrize("saves", [False, True])
@pytest.mark.parametrize(
    ("stored", "name", "held_out"),
    [
        (_HERE / "format_1", "gpt2", [f"the {n}th step" for n in range(7)]),
        (_HERE / "format_1_tables", "table", ["listed", *(f"the {n}th," for n in range(5))]),
        (_HERE / "format_2", "gpt2", [f"the {n}th step" for n in range(7)]),
        (_HERE / "format_2_edges", "rows", ["the 0th s", "the 3th s", "row 0", "row 5<"]),
    ],
)
def test_held_out_text_stays_held_out(name, expected, held_out, saves):
    with _batches_after_an_upgrade(name, saves) as (plan, batches):
        (feed,) = batches._feeds
        training, validation = (
            "".join(plan.tokenizer.decode(ids_in(part)) for part in parts)
            for parts in ([feed.training], feed.validation())
        )
    assert len(training) > len(validation)
    for text in held_out:
        assert text in validation and text not in training


@pytest.mark.parametrize("saves", [False, True])
@pytest.mark.parametrize(
    ("stored", "name", "lines"),
    [
        (_HERE / "format_2", "lora", [24, 25, 31, 38, 40, 52]),
        (_HERE / "format_2_chats", "chats", [7, 14, 20, 36, 38, 55]),
        # Lines 21, 38 and 39 were held out too. Today's rules leave them out altogether.
        (_HERE / "format_2_edges", "examples", [4, 34, 5, 6]),
    ],
)
def test_held_out_examples_stay_held_out(name, expected, lines, saves):
    with _batches_after_an_upgrade(name, saves) as (plan, _):
        validation, (found,) = plan.examples.validation, plan.examples.inputs
    assert [int(example.where.split()[1]) for example in validation] == lines
    trained = {example.where for example in found.training}
    assert not trained & {example.where for example in validation}
    if name == "examples":
        assert not [x for x in trained if x.split()[1] in ("21", "38", "39") and "chats" in x]


def test_an_upgraded_run_refuses_changed_examples_once_it_has_saved(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(_HERE / "format_2", tmp_path / "copy"))
    _resume("lora", steps=21)
    with Path("pairs.jsonl").open("a") as file:
        file.write('\n{"prompt": "1", "completion": "2"}')
    with pytest.raises(UserError, match="examples have changed"):
        _resume("lora", steps=22)


@every_run
def test_a_run_and_its_export_write_what_they_did(name, expected):
    export(Path(name), "exported")
    written = expected["sample"].partition("<e>")[0]  # format 2 wrote on past the end of a turn
    assert sample_of(Path(name)) == sample_of(Path("exported")) == written


@pytest.mark.parametrize(("stored", "name"), [(Path(__file__).with_name("format_2_chats"), "best")])
def test_the_best_checkpoint_outlasts_a_resume(name, expected):
    train(TrainConfig(out=name, resume=True, kernels="numpy", keep_checkpoints=1))
    best = Path(name, "checkpoints", "best_00000008")
    assert sample_of(Path(name)) == sample_of(best) == expected["sample"]
