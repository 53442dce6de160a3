"""When a run is saved, and how its weights and optimizer get into a checkpoint and back."""

import contextlib
import functools
import itertools
import logging
import os
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from gpt2._formats import checkpoint
from gpt2._formats.checkpoint import Checkpoint, Manifest, Tensors
from gpt2._formats.run_folder import Kind, RunFolder
from gpt2._io import files
from gpt2._model.lora import is_frozen
from gpt2._model.model import Model
from gpt2._model.narrow_matrix import bits_for
from gpt2._model.spec import random_weights
from gpt2._parallel.local_steps import OuterOptimizer
from gpt2._ranks.world import World
from gpt2._run.plan import RunPlan
from gpt2._tokenizer.tokenizers import ByteTokenizer, Tokenizer
from gpt2._train.optimizer import Optimizer
from gpt2.errors import UserError

log = logging.getLogger(__name__)

_SECONDS_BETWEEN = 600  # between checkpoints, unless --checkpoint-every counts steps


def sees_folder(world: World, folder: Path) -> bool:
    """Whether this rank sees rank 0's `folder`, as on a shared disk. All ranks call it together."""
    if world.size == 1:
        return True
    probe = files.temporary_name(folder / uuid.uuid4().hex)
    if world.leads:
        with files.writing(probe):
            probe.touch()
    is_seen = os.path.exists(world.broadcast(probe))  # noqa: PTH110  (Path.exists can raise)
    world.meet()
    if world.leads:
        files.remove(probe)
    return is_seen


def _files_of(tokenizer: Tokenizer) -> Mapping[str, bytes]:
    if isinstance(tokenizer, ByteTokenizer):
        return tokenizer.side_files
    with contextlib.suppress(UserError):
        return tokenizer.files()
    log.warning("The tokenizer's files cannot be fetched, so the checkpoints go without them.")
    return {}


class Saver:
    """Writes and restores checkpoints. All ranks call `save` and `restore` together."""

    def __init__(
        self, plan: RunPlan, model: Model, optimizer: Optimizer, outer: OuterOptimizer | None
    ) -> None:
        self._plan, self._model, self._optimizer, self._outer = plan, model, optimizer, outer
        # Under local steps each replica has an optimizer of its own, and they are numbered.
        self._replica = plan.mesh.data.rank if outer else 0
        self._world = model.mesh.world
        self.saved_step, self._saved_at = 0, time.monotonic()
        self.best_step: int | None = None  # the step whose weights are never pruned
        self.others: dict[str, Tensors] = {}  # further arrays to store, by their kind
        self.has_failed = False  # whether the last attempt to save ended in an error
        # The cache keeps a failed download from being tried again at each save.
        self._files_of: Callable[[Any], Mapping[str, bytes]] = functools.cache(_files_of)

    def is_due(self, step: int) -> bool:
        """Whether to save after `step`. Where that goes by the clock, the ranks may disagree."""
        every = self._plan.settings.checkpoint_every
        if every is None:
            return time.monotonic() - self._saved_at >= _SECONDS_BETWEEN
        return every > 0 and step // every > self.saved_step // every

    def save(self, folder: RunFolder, manifest: Manifest, kind: Kind) -> Path:
        """Each rank writes some of the files, and rank 0 completes the checkpoint."""
        world, path = self._world, folder.checkpoint_path(manifest.step, kind)
        self.has_failed = True
        is_shared = sees_folder(world, folder.path)
        with files.writing(path), contextlib.ExitStack() as stack:
            temporary = path
            if world.leads:
                files.sync(folder.metrics.path)
                files.remove(path)  # a best model that an interrupted start has left
                temporary = stack.enter_context(files.replacing(path))
                temporary.mkdir()
            temporary = world.broadcast(temporary)
            own_folder = temporary if is_shared else Path(stack.enter_context(TemporaryDirectory()))
            written = checkpoint.write_parts(own_folder, self._own_parts(kind == "best"))
            checksums = self._collect(own_folder, written, is_shared)
            if world.leads:
                for name, content in self._files_of(self._plan.tokenizer).items():
                    checksums[name] = checkpoint.write_file(own_folder / name, content)
                checkpoint.write_manifest(
                    own_folder, manifest, self._plan.tokenizer.name, checksums
                )
        world.meet()  # no rank may exit, and so end the job, before the checkpoint counts
        self.has_failed = False
        if kind == "step":
            self.saved_step, self._saved_at = manifest.step, time.monotonic()
        return path

    def _own_parts(self, only_weights: bool) -> Iterator[tuple[str, int, Tensors]]:
        """The kind, number and tensors of each file that it is this rank's turn to write.

        A file holds one module's weights, or one kind of the optimizer's state for them. Only a few
        are in host memory at a time.
        """
        if self._world.leads and not only_weights:
            yield from ((kind, 0, arrays) for kind, arrays in self.others.items())
        parameters = self._model.parameters
        stored = parameters.trained if self._plan.has_base else parameters.buckets
        weights = {bucket: bucket.master for bucket in stored}
        writers = itertools.cycle(range(self._model.mesh.data.size))
        modules = list(self._model.layout)
        if self._world.leads and not self._plan.has_base:
            yield from self._narrow_parts()
        kinds = {checkpoint.WEIGHTS: weights} if self._replica == 0 else {}
        if not only_weights:
            kinds |= self._optimizer_state(self._replica)
            if self._outer is not None and self._replica == 0:
                kinds |= self._outer.state
        for kind, arrays in kinds.items():
            originals = [b for b in parameters.buckets if b in arrays and not b.is_copy]
            for module, buckets in itertools.groupby(originals, lambda bucket: bucket.module):
                writer, tensors = next(writers), {}
                for bucket in buckets:
                    if kind == checkpoint.WEIGHTS:
                        tensors.update(parameters.weights_of(bucket, writer))
                    else:
                        tensors.update(parameters.assemble(bucket, arrays[bucket], writer))
                if tensors:
                    yield kind, modules.index(module) + 1, tensors

    def _optimizer_state(self, replica: int) -> dict[str, Any]:
        """The optimizer's arrays, by the names that this replica's have in a checkpoint."""
        suffix = f".{replica}" if replica else ""
        return {kind + suffix: arrays for kind, arrays in self._optimizer.state().items()}

    def _narrow_parts(self) -> Iterator[tuple[str, int, Tensors]]:
        """A preset's quantised matrices in full precision, drawn again from the run's seed."""
        settings, layout = self._plan.settings, self._model.layout
        read = random_weights(settings.seed)
        for number, spec in enumerate(itertools.chain(*layout.values()), len(layout) + 1):
            is_narrow = bits_for(spec, settings.frozen_dtype, self._model.backend) is not None
            if is_narrow and is_frozen(settings, spec):
                yield checkpoint.WEIGHTS, number, {spec.name: read(spec)}

    def _collect(
        self, own_folder: Path, written: dict[str, str], is_shared: bool
    ) -> dict[str, str]:
        """All ranks' checksums. Files that were written out of rank 0's sight are sent to it."""
        world = self._world
        checksums: dict[str, str] = {}
        for rank, (theirs, they_share) in enumerate(world.gather((written, is_shared))):
            checksums |= theirs
            if they_share:
                continue
            for name in theirs:
                content = (own_folder / name).read_bytes() if rank == world.rank else b""
                content = world.broadcast(content, rank)
                if world.leads:
                    checkpoint.write_file(own_folder / name, content)
        return checksums

    def counters(self) -> list[dict[str, Any]]:
        """Each replica's `Optimizer.counters`. Without local steps, all have the same one."""
        own = self._optimizer.counters()
        if self._outer is None:
            return [own]
        is_first = self._plan.mesh.replica.rank == 0
        return [each for each in self._world.gather(own if is_first else None) if each is not None]

    def restore(self, saved: Checkpoint) -> None:
        """Load the optimizer's state. The weights come from the plan's source, as for any model.

        If there are now more replicas than were saved, some start from the same state.
        """
        counters = [saved.manifest.optimizer, *saved.manifest.replicas]
        replica = self._replica % len(counters)
        kinds = self._optimizer_state(replica)
        if self._outer is not None:  # a run may take up local steps when it resumes
            kinds |= {x: arrays for x, arrays in self._outer.state.items() if saved.holds(x)}
        for kind, arrays in kinds.items():
            read = saved.tensors(kind, [spec for bucket in arrays for spec in bucket.wholes])
            self._model.parameters.fill({bucket: [x] for bucket, x in arrays.items()}, read)
        self._optimizer.set_counters(counters[replica])
        self.saved_step = saved.manifest.step
