"""Each setting is declared once, and all that reads settings follows that declaration."""

import dataclasses
import re
from pathlib import Path
from typing import get_args

import numpy as np
import pytest

from gpt2 import train
from gpt2._formats import llmc_files
from gpt2._formats.hf_families import require_expressible
from gpt2._settings import OnResume, flag, setting, settings_of
from gpt2._train.optimizer import RULES
from gpt2.config import SampleConfig, TrainConfig
from gpt2.errors import UserError
from tests.gpt2.builders import SMALL, run
from tests.internals import ARCHITECTURES, PRESETS, ModelConfig, datasets


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (dict(tf32="no"), "--tf32 must be true or false, not 'no'"),
        (dict(steps=True), "--steps must be a whole number, not True"),
        (dict(steps=2.5), "--steps must be a whole number"),
        (dict(steps=float("inf")), "--steps must be a whole number"),
        (dict(lr=True), "--lr must be a number"),
        (dict(lr="1e-3"), "--lr must be a number"),
        (dict(seed=None), "--seed must be a whole number, not None"),
        (dict(batch_size="most"), "--batch-size must be a whole number or auto"),
        (dict(kernels="cuda"), "--kernels must be one of auto, triton, cpu, numpy"),
        (dict(encoding=Path("utf-8")), "--encoding must be text"),
        (dict(data=["a", None]), "--data must be a path or a list of paths"),
    ],
)
def test_a_value_of_another_type_is_refused(given, message):
    with pytest.raises(UserError, match=message):
        TrainConfig(**given)


@pytest.mark.parametrize("config_class", [TrainConfig, SampleConfig])
def test_no_setting_takes_an_arbitrary_object(config_class):
    for name in settings_of(config_class):
        with pytest.raises(UserError, match=f"{flag(name)} must be"):
            config_class(**{name: object()})


def test_values_as_programs_hold_them_become_plain():
    given = dict(steps=np.int64(5), lr=np.float32(0.5), tf32=1, resume=None, zero=True, split=949)
    assert TrainConfig(sample_every=False).sample_every is not False
    config = TrainConfig(**given, seq_len=1e2, data=Path("gpt2"))
    values = [getattr(config, name) for name in (*given, "seq_len", "data")]
    assert list(map(repr, values)) == "5 0.5 True False True 949 100 ('./gpt2',)".split()


def test_a_resume_may_not_change_a_setting_unless_it_says_so():
    assert setting(0, "help").metadata["setting"].on_resume is OnResume.REFUSE
    for field in dataclasses.fields(ModelConfig):
        assert settings_of(TrainConfig)[field.name].on_resume is OnResume.REFUSE


def test_help_opens_on_a_dozen_flags_and_names_all_there_is(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "1000")
    train.main(["--help"])
    shown = capsys.readouterr().out
    first = re.search(r"(?s)most runs need:\n(.*?)\n\n", shown)[1]
    assert "--n-layer" not in shown and len(re.findall(r"(?m)^  -", shown)) < 20
    train.main(["--help-all"])
    everything = capsys.readouterr().out
    assert all(f"  {flag(name)}" in everything for name in settings_of(TrainConfig))
    assert 10 <= len(re.findall(r"(?m)^  --", first)) <= 14
    assert all(name in first for name in (*PRESETS, *datasets.NAMES))
    assert set(RULES) == set(get_args(TrainConfig.__annotations__["optimizer"]))


def test_the_report_names_the_tokenizer_and_the_loss_of_guessing(in_an_empty_folder, capsys):
    assert run("--steps 2 --batch-size 2 --total-batch-size 96 --dry-run") == 0
    report = capsys.readouterr().out
    assert "tokenizer  byte" in report and "guessing among 257 tokens would give 5.55" in report
    assert "2 steps of 96 tokens each (6 rows of 16)" in report
    assert "3 micro-batches of 2 rows" in report and "tiny, resized: 41.9K parameters" in report


@dataclasses.dataclass(frozen=True, kw_only=True)
class _WithNewOption(ModelConfig):
    sparkle: bool = False

    def __post_init__(self):
        """No setting declares the option."""


@pytest.mark.parametrize("others", [{}, dict(rotary_fraction=0.5), ARCHITECTURES["qwen3"]])
def test_no_exporter_writes_an_option_that_it_has_not_learnt(others):
    fields = dataclasses.asdict(SMALL) | others
    require_expressible(_WithNewOption(**fields))
    with pytest.raises(UserError, match="--sparkle"):
        require_expressible(_WithNewOption(**fields, sparkle=True))
    with pytest.raises(UserError, match="--rotary-fraction|--norm" if others else "--sparkle"):
        llmc_files.require_expressible(_WithNewOption(**fields, sparkle=True), "float32")
