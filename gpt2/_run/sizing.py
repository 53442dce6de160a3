"""Choosing how many rows a rank takes in a step, and how many of them at once."""

import bisect
import math

from gpt2._backend.choice import Backend
from gpt2._ranks.mesh import divisors
from gpt2._ranks.world import World
from gpt2._run.memory import MemoryPlanner
from gpt2.config import TrainConfig
from gpt2.errors import UserError

MAX_STEP_TOKENS = 2**30  # the kernels count a batch's rows in 32 bits
_MOST_AUTO_ROWS = 64  # for `--batch-size auto`: more rows would be no faster
_MOST_AUTO_TOKENS = 65_536  # the same for short rows, where the total leaves the choice free


def memory_budget(config: TrainConfig, backend: Backend, world: World, dry: bool) -> int:
    """The bytes that every rank may use."""
    sharing = 1 if backend.gpu else world.local_size  # a machine's ranks share its main memory
    free = min(world.gather(backend.free_bytes() // sharing))
    if config.memory_limit is None:
        return free
    limit = int(config.memory_limit * 1e9)
    return limit if dry else min(limit, free)  # a dry run may plan for a larger card


def rows_of_a_rank(config: TrainConfig, seq_len: int, data_ranks: int) -> int | None:
    """The most rows that a data-parallel rank has in a step, if --total-batch-size is given.

    The number of ranks may change while a run goes on, so it need not divide anything.
    """
    total, size = config.total_batch_size, config.batch_size
    rows = size if isinstance(size, int) else 1
    if (total or seq_len * data_ranks * rows * (config.micro_batches or 1)) > MAX_STEP_TOKENS:
        raise UserError(
            f"a step takes at most {MAX_STEP_TOKENS:,} tokens: lower --batch-size or "
            "--total-batch-size"
        )
    if total is None:
        return None
    unit, factors = seq_len, "--seq-len"
    if isinstance(size, int) and data_ranks == 1 and not config.resume:
        unit, factors = size * seq_len, "--batch-size times --seq-len"
    if total % unit:
        raise UserError(
            f"--total-batch-size counts tokens, and {total} is not a multiple of {factors}, which "
            f"is {unit}: try {max(round(total / unit), 1) * unit}"
        )
    return math.ceil(total // seq_len / data_ranks)


def micro_batch_size(config: TrainConfig, default: int, planner: MemoryPlanner, budget: int) -> int:
    """The user's size, or the recipe's `default`, or the largest that fits in `budget` bytes."""
    if isinstance(config.batch_size, int):  # it shrinks if the micro-batches are then more even
        rows = planner.rows or config.batch_size
        return math.ceil(rows / math.ceil(rows / config.batch_size))
    if planner.rows is None and config.batch_size is None:
        return default
    choices = list(range(1, _MOST_AUTO_ROWS + 1))
    if planner.rows:  # the choices end at the first that fills a GPU
        enough = max(_MOST_AUTO_ROWS, _MOST_AUTO_TOKENS // planner.seq_len)
        choices = divisors(planner.rows)
        choices = choices[: bisect.bisect_left(choices, enough) + 1]
    stages = planner.mesh.pipeline.size
    if planner.rows and stages > 1:  # with few micro-batches, the stages would mostly be idle
        choices = [size for size in choices if size == 1 or planner.rows // size >= 4 * stages]
    return planner.largest_batch(choices, config.recompute, budget) or 1
