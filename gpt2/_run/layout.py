"""Laying out a run: how its ranks divide the model, their kernels, and their batch size."""

import bisect
import dataclasses
import logging
import math
import socket
from typing import Any

from gpt2._backend import integers
from gpt2._backend.choice import Backend, select_backend
from gpt2._model.architecture import ModelConfig
from gpt2._ranks.mesh import Mesh, divisors
from gpt2._ranks.world import World
from gpt2._run.memory import MemoryPlanner
from gpt2.config import TrainConfig
from gpt2.errors import UserError

log = logging.getLogger(__name__)


def mesh_for(config: TrainConfig, architecture: ModelConfig, world: World, dry: bool) -> Mesh:
    """Rank 0's mesh, not yet connected. A `dry` run may plan for ranks that do not exist."""
    ranks, tensor, pipeline = world.size, config.tensor_parallel, config.pipeline_parallel
    if dry:
        ranks = config.world_size or (ranks if ranks > 1 else tensor * pipeline)
    elif config.world_size not in (None, ranks):
        raise UserError(
            f"--world-size {config.world_size} only plans, with --dry-run: torchrun or srun starts "
            f"the processes, and there are {ranks}"
        )
    _check_division(architecture, ranks, tensor, pipeline)
    return Mesh.planned(ranks, tensor, pipeline)


def _check_division(model: ModelConfig, ranks: int, tensor: int, pipeline: int) -> None:
    """Refuse degrees that do not divide the ranks or the model, and name the nearest that do."""

    def problem(tensor: int, pipeline: int) -> str | None:
        if ranks % (tensor * pipeline):
            return f"their product does not divide the {ranks} {'rank' if ranks == 1 else 'ranks'}"
        for size, what in (
            (model.n_head, f"the model's {model.n_head} heads"),
            (model.kv_heads, f"the model's {model.kv_heads} heads of keys and values"),
            (model.mlp_dim, f"the MLP's width of {model.mlp_dim}"),
        ):
            if size % tensor:
                return f"{tensor} does not divide {what}"
        if (tensor - 1) * math.ceil(model.vocab_size / tensor) >= model.vocab_size:
            return f"a vocabulary of {model.vocab_size} leaves one rank no token"
        if pipeline > model.n_layer:
            return f"the model has {model.n_layer} layers"
        return None

    def distance(degrees: tuple[int, int]) -> float:
        return abs(math.log(degrees[0] / tensor)) + abs(math.log(degrees[1] / pipeline))

    cause = problem(tensor, pipeline)
    if cause is None:
        return
    possible = [(t, p) for t in divisors(ranks) for p in divisors(ranks // t) if not problem(t, p)]
    remedy = "Try --tensor-parallel {} --pipeline-parallel {}".format(*min(possible, key=distance))
    if ranks == 1:
        remedy += f", or start {tensor * pipeline} processes with torchrun"
    raise UserError(
        f"--tensor-parallel {tensor} --pipeline-parallel {pipeline} cannot work: {cause}. {remedy}"
    )


def backend_for(
    config: TrainConfig, world: World, dry: bool, earlier: dict[str, Any] | None
) -> Backend:
    """This rank's kernels, of the same kind on every rank. A resumed run has `earlier` settings."""
    on_a_cpu = None
    if earlier is not None and earlier["kernels"] in ("cpu", "numpy"):
        on_a_cpu = earlier["kernels"], earlier["dtype"]
    may_plan_for_a_gpu = dry and config.kernels in ("auto", "triton") and config.dtype != "float32"
    backend = select_backend(
        config.kernels,
        dtype=None if may_plan_for_a_gpu else config.dtype,
        tf32=config.tf32,
        require_gpu=config.require_gpu,
        local_rank=world.local_rank if world.size > 1 else None,
        trains=True,
        on_a_cpu=on_a_cpu,
    )
    kinds = world.gather((backend.name, backend.dtype))
    if len(set(kinds)) > 1 and all(name != "triton" for name, _ in kinds):
        has_numba = all(name == "cpu" for name, _ in kinds)
        backend = select_backend("cpu" if has_numba else "numpy", dtype="float32")
        kinds = world.gather((backend.name, backend.dtype))
        log.info("The ranks' machines differ, so all take the %s kernels in %s.", *kinds[0])
    for rank, kind in enumerate(kinds):
        if kind != kinds[0]:
            raise UserError(
                f"rank 0 would run {' in '.join(kinds[0])}, and rank {rank} {' in '.join(kind)}: "
                "make them agree with --kernels and --dtype, or pass --require-gpu to see the cause"
            )
    gpus = world.gather((socket.gethostname(), backend.gpu))
    if backend.gpu is not None and len(set(gpus)) < len(gpus):
        raise UserError("two ranks would share one GPU: start at most one for each")
    if may_plan_for_a_gpu and config.dtype not in (None, backend.dtype):
        log.info(
            "This plan is for a GPU in %s. With --kernels %s it is for this machine.",
            config.dtype, backend.name,
        )  # fmt: skip
        backend = dataclasses.replace(backend, dtype=config.dtype, is_on_host=False)
    return dataclasses.replace(backend, uses_graphs=config.graphs)


def products_for(
    config: TrainConfig,
    backend: Backend,
    world: World,
    earlier: dict[str, Any] | None,
    width: int,
) -> Backend:
    """The backend with its `--products`, which are the same on every rank."""
    products: str = config.products
    if products == "auto" and earlier is not None:
        products = earlier["products"]
    elif products == "auto":
        fast = [] if config.dtype else integers.fast_products(backend, width)
        on_every_rank = set(fast).intersection(*world.gather(fast))
        products = next((each for each in fast if each in on_every_rank), "float")
    with_them = integers.with_products(backend, products)
    return with_them if len(set(world.gather(with_them.products))) == 1 else backend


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
