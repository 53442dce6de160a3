"""Comparing runs by their results, and by the settings in which they differ."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from gpt2._formats.run_folder import RunFolder
from gpt2._io.files import expanded
from gpt2._settings import Name, as_texts, settings_of
from gpt2.config import TrainConfig
from gpt2.errors import UserError

__all__ = ["RunSummary", "compare"]

_log = logging.getLogger(__name__)

# These settings change no weight, or only follow from the others.
_IDLE_SECTIONS = ("saving", "watching the run")
_IDLE = ("aims", "warmup_steps", "batch_size", "workers", "memory_limit", "timeout", "require_gpu")
_SAME_AMOUNT = 0.01  # validations whose bytes differ by more than this share are on other text


@dataclass(frozen=True, kw_only=True)
class RunSummary:
    """A run's results. The losses are None if it has no validation, or none that gave bits."""

    run: str
    step: int  # that of the model that the run hands over
    val_bits_per_byte: float | None
    val_loss: float | None  # in nats a token
    accuracy: float | None  # a classifier's, or exact match, or DPO's
    val_bytes: int | None  # how much text was scored
    seconds: float  # of all the run's steps
    settings: dict[str, Any]  # only those that differ between the runs, and bear on the result


def compare(runs: Name | Sequence[Name]) -> list[RunSummary]:
    """A summary of each run folder. The best comes first, by accuracy or by bits per byte."""
    summaries = [_summary_of(run) for run in expanded(as_texts(runs))]
    if not summaries:
        raise UserError("there is no run to compare")
    _warn_of_other_text(summaries)
    first = summaries[0].settings
    names = [name for name in first if any(x.settings[name] != first[name] for x in summaries)]
    summaries = [replace(x, settings={name: x.settings[name] for name in names}) for x in summaries]
    summaries.sort(key=lambda each: each.val_bits_per_byte or math.inf)
    if all(each.accuracy is not None for each in summaries):
        summaries.sort(key=lambda each: -(each.accuracy or 0))
    return summaries


def _summary_of(run: str) -> RunSummary:
    folder = RunFolder(Path(run).expanduser())
    if not folder.settings_path.exists():
        raise UserError(f"{run} is not a run folder: it has no settings.json")
    stored = folder.read_settings()
    settings = {
        name: stored.get(name, declared.default)
        for name, declared in settings_of(TrainConfig).items()
        if declared.section not in _IDLE_SECTIONS and name not in _IDLE
    }
    settings = {name: tuple(x) if isinstance(x, list) else x for name, x in settings.items()}

    seconds, step = 0.0, 0
    for record in folder.metrics:
        seconds, step = seconds + record.get("seconds", 0), int(record["step"])
    validations = folder.metrics.validations()
    shown = folder.better_than_newest() or (validations[-1] if validations else {})
    loss, bits = shown.get("val_loss"), shown.get("val_bits_per_byte")
    if bits is not None and not math.isfinite(bits):
        bits = None
    text_bytes = None
    if loss and bits and "val_tokens" in shown:
        text_bytes = round(loss * shown["val_tokens"] / math.log(2) / bits)
    return RunSummary(
        run=run,
        step=int(shown.get("step", step)),
        val_bits_per_byte=bits,
        val_loss=loss,
        accuracy=shown.get("exact_match", shown.get("val_accuracy")),
        val_bytes=text_bytes,
        seconds=seconds,
        settings=settings,
    )


def _warn_of_other_text(summaries: list[RunSummary]) -> None:
    sources = {each.settings["val_data"] or each.settings["data"] for each in summaries}
    amounts = [each.val_bytes for each in summaries if each.val_bytes]
    if len(sources) > 1 or (amounts and max(amounts) > (1 + _SAME_AMOUNT) * min(amounts)):
        _log.warning(
            "These runs were not all validated on the same text, so their losses may differ for "
            "that reason alone. `gpt2 evaluate --model RUN --data FILE` scores each on one text."
        )
