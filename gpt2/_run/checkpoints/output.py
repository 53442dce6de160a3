"""A run's folder as all its ranks use it. Rank 0 claims it and writes to it.

Under torchrun, whichever node is left may become rank 0. So with `--resume`, one rank of each node
that cannot see rank 0's folder keeps a copy at the same path. At each start, the newest checkpoint
on any node is brought to all the others.
"""

import contextlib
import logging
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gpt2._formats import run_folder
from gpt2._formats.metrics import Record
from gpt2._formats.run_folder import RunFolder
from gpt2._io import files
from gpt2._ranks.launch import may_be_restarted
from gpt2._ranks.world import World
from gpt2._run.checkpoints.saver import sees_folder
from gpt2._settings import as_given
from gpt2.config import TrainConfig
from gpt2.errors import UserError

log = logging.getLogger(__name__)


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
        self.copies = None
        if config.resume and self.folder is not None and may_be_restarted():
            self.copies = Copies(world, self.folder, stack)
        self.is_resumed = False  # only rank 0 knows, as only it needs to see the folder
        self.has_begun = False
        self.is_validated = False  # whether the step that the run begins after has its validation
        self._waiting: list[Record] = []
        self.overwrites = False
        self.begins_again = False  # with a new model, while the run that it holds is kept inside
        if not world.leads or self.folder is None:
            return
        holds_run, content = self.folder.holds_run, run_folder.content_of(self.folder.path)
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
        elif folder is not None and self.begins_again:
            folder.set_aside_run()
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


class Copies:
    """Keeps a copy of the run's folder on each node that cannot see rank 0's.

    All ranks make one, before rank 0 looks into its folder, and call its methods together.
    """

    def __init__(self, world: World, folder: RunFolder, stack: contextlib.ExitStack) -> None:
        self._world, self._folder = world, folder
        self._sent_bytes = 0  # of metrics.jsonl
        self._keeps = False
        with contextlib.ExitStack() as for_now:
            if world.leads:  # `Output` takes this lock for the rest of the run
                for_now.enter_context(folder.locked())
                self._keeps = True
            if not sees_folder(world, folder.path) and world.local_rank == 0:
                with contextlib.suppress(UserError):  # nodes that share a disk need one keeper
                    stack.enter_context(folder.locked())
                    self._keeps = True
            self._agree_on_the_run()
        self._are_needed = world.any(self._keeps and not world.leads)

    def _agree_on_the_run(self) -> None:
        """Find the run that most nodes hold, and bring its newest checkpoint to the others."""
        world, folder, own_id, step = self._world, self._folder, None, 0
        if self._keeps and folder.newest_checkpoint_path():
            # The first step's line has its seconds to many digits, so only a copy has the same.
            first_steps = (record for record in folder.metrics if "loss" in record)
            own_id = str(next(first_steps, f"no metrics on rank {world.rank}"))
            with contextlib.suppress(UserError):  # if all are damaged, another node's will do
                latest = folder.latest(with_optimizer=True)
                step = latest.manifest.step if latest else 0
        found = world.gather((own_id, step))
        ids = Counter(its_id for its_id, _ in found if its_id is not None)
        run_id = ids.most_common(1)[0][0] if ids else None
        if own_id not in (None, run_id):
            problem = f"on rank {world.rank}, {folder.path} holds another run than on other nodes"
            if world.leads:
                raise UserError(f"{problem}: move it away")
            log.error("Leaving it alone, and keeping no copy there: %s.", problem)
            self._keeps = False

        steps = [its_step if its_id == run_id else 0 for its_id, its_step in found]
        newest = steps.index(max(steps))
        with self._as_keeper() as keeps:
            if keeps and own_id is None and (max(steps) or not world.leads):
                folder.set_aside_metrics()
        if world.any(self._keeps and step < max(steps)):
            checkpoints = folder.resumable_checkpoints() if world.rank == newest else []
            self._send(world.broadcast(checkpoints, newest), newest)
        self._sent_bytes = 0  # rank 0 will now rewrite the file

    @contextlib.contextmanager
    def _as_keeper(self) -> Iterator[bool]:
        """Yield whether this rank keeps a copy. A failed write stops the job only on rank 0."""
        try:
            yield self._keeps
        except (UserError, OSError) as error:
            if self._world.leads:
                raise
            log.error("Rank %d keeps no more copies of the run: %s.", self._world.rank, error)
            self._keeps = False

    def after_saving(
        self, checkpoint: Path | None, keep: int, keep_every: int, best: int | None
    ) -> None:
        """Bring the copies up to date. With no `checkpoint`, only their metrics."""
        if not self._are_needed:
            return
        self._send([] if checkpoint is None else [checkpoint], 0)
        if self._keeps and not self._world.leads:
            self._folder.prune(keep, keep_every, best)

    def _send(self, checkpoints: list[Path], source: int) -> None:
        world, folder = self._world, self._folder
        sends = world.rank == source

        def passed(path: Path, start: int = 0) -> bytes:
            content = b""
            if sends and path.exists():
                with files.reading(path), path.open("rb") as file:
                    file.seek(start)
                    content = file.read()
            return world.broadcast(content, source)

        settings, lines = (
            passed(folder.settings_path),
            passed(folder.metrics.path, self._sent_bytes),
        )
        with self._as_keeper() as keeps:
            if keeps and not sends:
                files.write_bytes(folder.settings_path, settings)
                folder.metrics.write_from(self._sent_bytes, lines)
        self._sent_bytes += len(lines)

        for name in (checkpoint.name for checkpoint in checkpoints):
            # The nodes' working folders may differ.
            path = folder.checkpoint_path(0).with_name(name)
            arriving = files.temporary_name(path)
            for part in world.broadcast(
                sorted(x.name for x in path.iterdir()) if sends else [], source
            ):
                content = passed(path / part)
                with self._as_keeper() as keeps:
                    if keeps and not sends:
                        files.write_bytes(arriving / part, content)
            with self._as_keeper() as keeps, files.writing(path):
                if keeps and not sends:
                    files.remove(path)
                    files.move(arriving, path)
                    files.sync(path.parent)
        world.meet()
