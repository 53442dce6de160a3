"""A copy of the run's folder on every node, so that the job can lose any of them.

Under torchrun, whichever node is left may become rank 0. So with `--resume`, one rank of each node
that cannot see rank 0's folder keeps a copy at the same path. At each start, the newest checkpoint
on any node is brought to all the others.
"""

import contextlib
import logging
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from gpt2._formats.run_folder import RunFolder
from gpt2._io import files
from gpt2._ranks.world import World
from gpt2._run.checkpoints.saver import sees_folder
from gpt2.errors import UserError

log = logging.getLogger(__name__)


class Copies:
    """All ranks make one, before rank 0 looks into its folder, and call its methods together."""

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
        """Most folders that have a checkpoint decide which run this is."""
        world, folder, own_id, step = self._world, self._folder, None, 0
        if self._keeps and folder.has_checkpoints:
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
        """A copy that cannot be written does not stop the job. Rank 0's folder is no copy."""
        try:
            yield self._keeps
        except (UserError, OSError) as error:
            if self._world.leads:
                raise
            log.error("Rank %d keeps no more copies of the run: %s.", self._world.rank, error)
            self._keeps = False

    def after_saving(self, checkpoint: Path | None, keep: int, keep_every: int, best: int) -> None:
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
            path = folder.checkpoint_path(0).with_name(
                name
            )  # the nodes' working folders may differ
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
                    arriving.rename(path)
                    files.sync(path.parent)
        world.meet()
