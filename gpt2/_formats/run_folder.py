"""A run's folder: its settings, its metrics and its checkpoints. See docs/formats.md.

`content_of` is the one place that decides what any folder holds, for all who read or write one.
"""

import contextlib
import itertools
import logging
import math
import os
import re
import shutil
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from gpt2._formats import checkpoint, peft, upgrades
from gpt2._formats.checkpoint import MANIFEST
from gpt2._formats.metrics import Metrics, Record, Validations, beats
from gpt2._io import files
from gpt2._io.files import reading
from gpt2.errors import UserError

log = logging.getLogger(__name__)


_SETTINGS, _METRICS, _CHECKPOINTS, _LOCK = "settings.json", "metrics.jsonl", "checkpoints", ".lock"
_BASE, _EARLIER = "base", "earlier_run"
_PARTS = (_CHECKPOINTS, _BASE, _EARLIER, _METRICS, _SETTINGS)

# A run can go on from a "step". A "best" has only the weights of the model that validated best.
Kind = Literal["step", "best"]


def _unused(stem: Path, suffix: str = "") -> Iterator[Path]:
    """Paths that do not exist yet: the stem, and then the stem with -2, -3 and so on."""
    endings = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
    paths = (stem.with_name(f"{stem.name}{ending}{suffix}") for ending in endings)
    return (path for path in paths if not path.exists())


def _link_weights(source: Path, target: Path) -> None:
    """Copy checkpoints without the optimizer's state. Hard links, where they work, take no room."""

    def link(file: str, to: str) -> None:
        try:
            os.link(file, to)
        except OSError:
            files.write_bytes(Path(to), Path(file).read_bytes())

    ignore = shutil.ignore_patterns("moment*", "outer_momentum*")
    shutil.copytree(source, target, ignore=ignore, copy_function=link, dirs_exist_ok=True)


@dataclass(frozen=True)
class RunFolder:
    """The folder of one run, which may not exist yet."""

    path: Path

    @staticmethod
    def create_new() -> "RunFolder":
        """Create a new folder under runs/, named after the time."""
        for path in _unused(Path("runs", time.strftime("%Y%m%d-%H%M%S"))):
            with files.writing(path):
                path.parent.mkdir(exist_ok=True)
                with contextlib.suppress(FileExistsError):
                    path.mkdir()
                    break
        return RunFolder(path)

    @property
    def holds_run(self) -> bool:
        with files.reading(self.path):
            return any((self.path / name).exists() for name in (_SETTINGS, _METRICS, _CHECKPOINTS))

    @property
    def settings_path(self) -> Path:
        return self.path / _SETTINGS

    @property
    def metrics(self) -> Metrics:
        return Metrics(self.path / _METRICS)

    def locked(self) -> contextlib.AbstractContextManager[None]:
        """Create the folder, and keep other processes out."""
        return files.locked(
            self.path / _LOCK, f"another process is training in {self.path}: stop it"
        )

    def read_settings(self) -> dict[str, Any]:
        settings = files.read_json(self.settings_path)
        checkpoint.require_known_version(self.settings_path, settings)
        version = settings.pop("format_version")
        return upgrades.upgrade_settings(settings) if version == 1 else settings

    def write_settings(self, settings: dict[str, Any]) -> None:
        content = {"format_version": checkpoint.FORMAT_VERSION, **settings}
        files.write_bytes(self.settings_path, files.json_bytes(content))

    def require_own(self) -> None:
        """Refuse a folder in which another program has put a settings.json."""
        if self.settings_path.exists() and not self.metrics.path.exists():
            self.read_settings()

    def require_no_lost_checkpoints(self) -> None:
        """Refuse to restart a run whose folder of checkpoints, made at its start, has gone."""
        if not (self.path / _CHECKPOINTS).is_dir() and self._has_steps():
            raise UserError(
                f"{self.path / _CHECKPOINTS} is missing, though the run has taken steps. Put it "
                "back; or to start again from step 0, make an empty folder of that name"
            )

    def _has_steps(self) -> bool:
        return any("loss" in record for record in self.metrics)

    def begin(self, settings: dict[str, Any], step: int) -> bool:
        """Make the folder ready for the run to resume after `step`. The caller holds the lock.

        Returns whether the metrics already hold a validation of that step.
        """
        for folder in (self.path, self.path / _CHECKPOINTS):
            files.remove_temporaries(folder)
        for later in (path for saved, path in self._checkpoints() if saved > step):
            with files.writing(later):  # it is damaged, and its name will be needed again
                files.move(later, next(_unused(later.with_name(f"damaged_{later.name}"))))
        for later in (path for saved, path in self._checkpoints("best") if saved > step):
            files.remove(later)
        if step == 0 and (kept := self.set_aside_metrics()):
            log.warning(
                "The run has no checkpoint, so it starts again. Its metrics are kept in %s.", kept
            )
        self.write_settings(settings)
        with files.writing(self.path):
            (self.path / _CHECKPOINTS).mkdir(exist_ok=True)
        return self.metrics.keep_until(step)

    def set_aside_metrics(self) -> Path | None:
        """Rename metrics.jsonl if it has steps, before a restart. Returns its new path."""
        if not self._has_steps():
            return None
        kept = next(_unused(self.path / "metrics-before-restart", ".jsonl"))
        with files.writing(kept):
            files.move(self.metrics.path, kept)
        return kept

    def set_aside_run(self) -> None:
        """Move the whole run into a folder of its own, so that a new one can begin here."""
        kept = next(_unused(self.path / f"{_EARLIER}.new"))
        with files.writing(kept):
            kept.mkdir()
            for name in _PARTS:
                if (self.path / name).exists():
                    files.move(self.path / name, kept / name)
            files.move(kept, self.path / _EARLIER)

    def keep_base(self, base: Path) -> Path:
        """The path of this run's base model.

        A base that is a checkpoint is hard-linked into this folder, since its own run may prune it.
        """
        if not (base / checkpoint.MANIFEST).exists():
            return base
        kept = self.path / _BASE / _CHECKPOINTS / base.name
        if not kept.exists():
            with files.writing(kept):
                its_own_base = base.parent.parent / _BASE
                if base.parent.name == _CHECKPOINTS and its_own_base.is_dir():
                    _link_weights(its_own_base, self.path / _BASE / _BASE)
                _link_weights(base, arriving := files.temporary_name(kept))
                files.move(arriving, kept)
        return kept

    def checkpoint_path(self, step: int, kind: Kind = "step") -> Path:
        return self.path / _CHECKPOINTS / f"{kind}_{step:08d}"

    def _checkpoints(self, kind: Kind = "step") -> list[tuple[int, Path]]:
        """Each checkpoint's step and folder, the newest first."""
        paths = (self.path / _CHECKPOINTS).glob(f"{kind}_*")
        named = [(re.fullmatch(rf"{kind}_([0-9]+)", path.name), path) for path in paths]
        return sorted(((int(match[1]), path) for match, path in named if match), reverse=True)

    def newest_checkpoint_path(self) -> Path | None:
        return next((path for _, path in self._checkpoints()), None)

    def remove_run(self) -> None:
        """Delete what a run has written, and nothing else. The caller holds the lock."""
        for name in _PARTS:
            if (self.path / name).exists():
                with files.writing(self.path / name):
                    files.remove(
                        files.move(self.path / name, files.temporary_name(self.path / name))
                    )

    def latest(self, *, with_optimizer: bool) -> checkpoint.Checkpoint | None:
        """The newest whole checkpoint, or None if none was saved."""
        problems: list[checkpoint.DamagedError] = []
        for _, path in self._checkpoints():
            try:
                found = checkpoint.read_checkpoint(path, with_optimizer=with_optimizer)
            except checkpoint.DamagedError as error:
                problems.append(error)
                continue
            for problem in problems:
                log.warning("%s. Using %s instead.", problem, path.name)
            return found
        if problems:
            raise UserError(
                f"no checkpoint in {self.path} is whole: {problems[0]}. Restore it from a copy"
            )
        return None

    def saved_models(self) -> dict[float, Path]:
        """The folder of each step whose weights are stored."""
        return dict(self._checkpoints("best") + self._checkpoints())

    def better_than_newest(self) -> Record | None:
        """The validation of a stored model that clearly beats the newest checkpoint, if any."""
        validations = Validations(self.metrics.validations())
        best = validations.best(self.saved_models())
        newest = max(dict(self._checkpoints()), default=0)
        until_newest = [record for record in validations.comparable() if record["step"] <= newest]
        if newest and best and until_newest and beats(best, until_newest[-1]):
            return best
        return None

    def trails_earlier_run(self) -> bool:
        """Whether a run that has begun again is unfinished, or has ended worse on the same text."""
        earlier = RunFolder(self.path / _EARLIER)
        if (before := earlier.latest(with_optimizer=False)) is None:
            return False
        own = self.latest(with_optimizer=False)
        if own is None or own.manifest.step < own.manifest.settings["steps"]:
            return True
        ours, theirs = ([{}, *x.metrics.validations()][-1] for x in (self, earlier))
        is_worse = ours.get("val_bits_per_byte", 0) > theirs.get("val_bits_per_byte", math.inf)
        return is_worse and own.manifest.data.files == before.manifest.data.files

    def for_use(self) -> checkpoint.Checkpoint | None:
        """The checkpoint that `--model` means: the newest, unless another validated better."""
        if self.trails_earlier_run():
            log.info("Using the model of %s, which is still the better.", self.path / _EARLIER)
            return RunFolder(self.path / _EARLIER).for_use()
        if best := self.better_than_newest():
            path = self.saved_models()[best["step"]]
            log.info("Using the model of step %d, which validated best.", best["step"])
            try:
                return checkpoint.read_checkpoint(path, with_optimizer=False)
            except checkpoint.DamagedError as error:
                raise UserError(
                    f"{error}. Restore it from a copy, or pass {self.newest_checkpoint_path()}"
                ) from error
        return self.latest(with_optimizer=False)

    def resumable_checkpoints(self) -> list[Path]:
        """The checkpoints that a copy of the run needs: the newest whole one, and any best."""
        saved, newest = self.saved_models(), self.latest(with_optimizer=True)
        best = Validations(self.metrics.validations()).best(saved)
        return sorted(
            {*([newest.folder] if newest else []), *([saved[best["step"]]] if best else [])}
        )

    def prune(self, keep: int, keep_every: int, best_step: int | None) -> None:
        """Keep the last `keep` (all, for 0), multiples of `keep_every`, and the best weights."""
        files.sync(self.path)  # the new checkpoints must be durable before old ones go
        for step, path in self._checkpoints("best"):
            if step != best_step or self.checkpoint_path(step).exists():
                _discard(path)
        for step, path in self._checkpoints()[keep:] if keep else ():
            if keep_every and step % keep_every == 0:
                continue
            if step != best_step:
                _discard(path)
                continue
            with contextlib.suppress(OSError):
                for part in path.rename(self.checkpoint_path(step, "best")).glob("*.safetensors"):
                    if not part.name.startswith(checkpoint.WEIGHTS):
                        part.unlink()


def _discard(path: Path) -> None:
    with contextlib.suppress(OSError):  # the next save tries again
        files.remove(path.rename(files.temporary_name(path)))


Content = Literal["checkpoint", "adapters", "model", "run"]

# The first of these files that is there decides. Axolotl puts a config.json beside its adapters.
_MARKS: dict[str, Content] = {
    MANIFEST: "checkpoint",
    peft.CONFIG: "adapters",
    "config.json": "model",
}
_WEIGHTS = ("*.safetensors", "*.bin", "*.index.json")


def content_of(folder: Path) -> Content | None:
    """What `--model` means by this folder, or None if it holds none of these."""
    with reading(folder):
        marked = next((kind for name, kind in _MARKS.items() if (folder / name).exists()), None)
        if marked == "model" and not any(path for x in _WEIGHTS for path in folder.glob(x)):
            marked = None  # many a project has a config.json of its own
    return marked or ("run" if RunFolder(folder).holds_run else None)


def refuse_hidden_run(folder: Path) -> None:
    """Refuse a folder that holds both Hugging Face's weights and a run, as either may be meant."""
    content, newest = content_of(folder), RunFolder(folder).newest_checkpoint_path()
    if newest and content in ("model", "adapters"):
        mark = next(name for name, kind in _MARKS.items() if kind == content)
        raise UserError(
            f"{folder} holds both a model and a run: pass --model {newest} for the trained "
            f"weights, or --model {folder / mark} for the others"
        )
