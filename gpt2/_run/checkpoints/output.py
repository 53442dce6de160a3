"""A run's folder as all its ranks use it: rank 0 claims it and writes to it."""

import contextlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from gpt2._formats import folders
from gpt2._formats.metrics import Record
from gpt2._formats.run_folder import RunFolder
from gpt2._ranks.world import World
from gpt2._settings import as_given
from gpt2.config import TrainConfig
from gpt2.errors import UserError


class TakenError(UserError):
    def __init__(self, folder: RunFolder) -> None:
        resume, overwrite = (as_given(name, is_switch=True) for name in ("resume", "overwrite"))
        super().__init__(
            f"{folder.path} already holds a run: add {resume} to continue it or {overwrite} to "
            f"replace it, or choose another {as_given('out')}"
        )


class Output:
    """Locks the folder at once if it holds a run, and otherwise creates nothing until `begin`.

    So bad input is refused before any folder exists. The lock lasts as long as `stack`.
    """

    def __init__(self, config: TrainConfig, world: World, stack: contextlib.ExitStack) -> None:
        self._world, self._stack = world, stack
        self.folder = None if config.out is None else RunFolder(Path(config.out).expanduser())
        self.is_resumed = False  # only rank 0 knows, as only it needs to see the folder
        self.has_begun = False
        self.is_validated = False  # whether the step that the run begins after has its validation
        self._waiting: list[Record] = []
        self.overwrites = False
        if not world.leads or self.folder is None:
            return
        holds_run, content = self.folder.holds_run, folders.content_of(self.folder.path)
        if content not in ("run", None) and not (holds_run and config.resume):
            raise UserError(
                f"{self.folder.path} holds a model, and --model would go on meaning that one: "
                f"choose another {as_given('out')}"
            )
        if holds_run:
            self.folder.require_own()
            if config.overwrite:
                self.folder.read_settings()  # which refuses what another program has written
            stack.enter_context(self.folder.locked())
            if not (config.resume or config.overwrite):
                raise TakenError(self.folder)
            self.is_resumed, self.overwrites = config.resume, config.overwrite

    def begin(self, settings: dict[str, Any], step: int) -> RunFolder:
        """Create the folder if need be, and make it ready for the records that follow `step`."""
        self._world.meet()
        folder = self.folder
        if folder is not None and self.overwrites:
            folder.remove_run()
        elif self._world.leads and not self.is_resumed:
            folder = folder or RunFolder.create_new()
            self._stack.enter_context(folder.locked())
            if folder.holds_run:  # another process was quicker
                raise TakenError(folder)
        folder = self._world.broadcast(folder)
        assert folder is not None
        if self._world.leads:
            self.is_validated = folder.begin(settings, step)
        self.folder, self.has_begun = folder, True
        while self._waiting:
            self.write(self._waiting.pop(0))
        return folder

    def write(self, record: Record) -> None:
        """Add a line to metrics.jsonl. One that comes before `begin` waits for it."""
        if not self.has_begun:
            self._waiting.append(record)
        elif self._world.leads and self.folder is not None:
            self.folder.metrics.append(record)

    def records(self) -> Iterable[Record]:
        """The lines of metrics.jsonl, which only rank 0 gets. They are read anew for each use."""
        return self.folder.metrics if self._world.leads and self.folder is not None else ()
