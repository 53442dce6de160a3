"""Resuming a run: its saved settings with the user's changes, and its checkpoint on every rank."""

import contextlib
import dataclasses
import logging
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from gpt2._formats.checkpoint import Checkpoint, read_checkpoint
from gpt2._formats.run_folder import RunFolder
from gpt2._io import files
from gpt2._ranks.world import World
from gpt2._run.checkpoints.saver import sees_folder
from gpt2._settings import OnResume, flag, given_in, settings_of, values_of
from gpt2.config import TrainConfig
from gpt2.errors import UserError

log = logging.getLogger(__name__)


def resumed(
    config: TrainConfig, folder: RunFolder, ranks: int
) -> tuple[TrainConfig, Checkpoint | None]:
    """The settings and the checkpoint with which the run in `folder` goes on."""
    checkpoint = folder.latest(with_optimizer=True)
    if checkpoint is None:
        folder.require_no_lost_checkpoints()
    saved, given = _saved_settings(folder, checkpoint, ranks), _given_settings(config)
    changes = {
        name: value
        for name, value in given.items()
        if not _is_same(name, value, saved[name], checkpoint)
    }
    _refuse_impossible(changes, saved, folder, checkpoint.manifest.step if checkpoint else 0)
    _announce(changes, saved)
    settings = saved | changes
    if settings["aims"] and changes.keys() & {"steps", "epochs"}:  # they set the schedule anew
        settings |= {"aims": (), "decay_steps": changes.get("decay_steps")}
    if settings["epochs"] or settings["minutes"]:  # the data or the time will show the steps
        settings["steps"] = None
    if settings["minutes"] and checkpoint is None:  # no step is saved, so the run starts again
        settings["aims"] = ()
    stated = settings.keys() - {"text_field"} | given.keys()  # stating that one has a meaning
    if checkpoint is not None and checkpoint.manifest.data.is_field_named:
        stated.add("text_field")
    return TrainConfig(**settings, stated=frozenset(stated)), checkpoint


def _with_rule(rule: OnResume) -> set[str]:
    return {name for name, setting in settings_of(TrainConfig).items() if setting.on_resume is rule}


def _saved_settings(folder: RunFolder, checkpoint: Checkpoint | None, ranks: int) -> dict[str, Any]:
    """The run's settings, without those that its machine decided, since this may be another."""
    stored = dict(checkpoint.manifest.settings) if checkpoint else folder.read_settings()
    try:
        dropped = _with_rule(OnResume.FORGET) | set(stored.pop("automatic"))
        if stored["world_size"] != ranks:
            dropped |= {"tensor_parallel", "pipeline_parallel"}
        kept = {name: value for name, value in stored.items() if name not in dropped}
        return values_of(TrainConfig(**kept))
    except (KeyError, TypeError, UserError) as error:
        raise UserError(f"the settings in {folder.path} are damaged: {error}") from error


def _given_settings(config: TrainConfig) -> dict[str, Any]:
    """What the user asks for, in the terms in which a run saves it."""
    given = given_in(config)
    if given.get("batch_size") == "auto":  # free memory varies, and other sizes round differently
        del given["batch_size"]
    # These two did their part at the first start, in `total_batch_size` and in `vocab_size`.
    given.pop("micro_batches", None)
    multiple = given.pop("vocab_multiple", None) or 1
    if given.get("vocab_size"):
        given["vocab_size"] += -given["vocab_size"] % multiple
    return given


def _is_same(name: str, given: Any, saved: Any, checkpoint: Checkpoint | None) -> bool:
    if given == saved:
        return True
    if name == "tokenizer" and checkpoint and given == checkpoint.tokenizer.name:
        return True
    if name in ("model", "tokenizer") and given and saved:  # one path may have two spellings
        are_paths = all("/" in text or "\\" in text for text in (given, saved))
        return (
            are_paths and Path(given).expanduser().resolve() == Path(saved).expanduser().resolve()
        )
    return False


def _refuse_impossible(
    changes: dict[str, Any], saved: dict[str, Any], folder: RunFolder, steps_done: int
) -> None:
    refused = [name for name in changes if name in _with_rule(OnResume.REFUSE)]
    if refused:
        listed = ", ".join(f"{flag(n)} from {saved[n]} to {changes[n]}" for n in refused)
        raise UserError(
            f"a resumed run cannot change {listed}. Leave that out, or start a new run from "
            f"these weights with --model {folder.path} and another --out"
        )
    if changes.get("steps") and changes["steps"] < steps_done:
        raise UserError(f"--steps {changes['steps']} is fewer than the {steps_done} that are done")


def _announce(changes: dict[str, Any], saved: dict[str, Any]) -> None:
    for name, value in changes.items():
        if name not in _with_rule(OnResume.ANNOUNCE):
            continue
        effect = ""
        if name == "steps" and value and not (saved | changes)["decay_steps"]:
            verb = "stretches" if value > (saved[name] or 0) else "shrinks"
            effect = f", so the learning-rate schedule {verb} from here on"
        log.info("%s changes from %s to %s%s.", flag(name), saved[name], value, effect)


def _has_a_copy(checkpoint: Checkpoint) -> bool:
    """Whether this node has the same checkpoint at the same path, as `Copies` arranges."""
    with contextlib.suppress(UserError):
        own = read_checkpoint(checkpoint.folder, with_optimizer=True)
        return own.sha256 == checkpoint.sha256
    return False


def spread(
    world: World, checkpoint: Checkpoint | None, stack: contextlib.ExitStack
) -> Checkpoint | None:
    """Rank 0's checkpoint on every rank. One that cannot see it gets a copy, until `stack` ends."""
    checkpoint = world.broadcast(checkpoint)
    if checkpoint is None:
        return None
    is_shared = sees_folder(world, checkpoint.folder.parent) or _has_a_copy(checkpoint)
    if all(world.gather(is_shared)):
        return checkpoint
    folder = checkpoint.folder if is_shared else Path(stack.enter_context(TemporaryDirectory()))
    for name in checkpoint.files:
        content = world.broadcast((checkpoint.folder / name).read_bytes() if world.leads else b"")
        if not is_shared:
            with files.writing(folder):
                (folder / name).write_bytes(content)
    return dataclasses.replace(checkpoint, folder=folder)
