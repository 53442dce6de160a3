"""Which process of a job this is, by what torchrun, srun or mpirun put in its environment."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from gpt2.errors import UserError


@dataclass(frozen=True)
class Launch:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    address: str = ""  # of rank 0's machine
    port: int = 0


class _MpiVariables(NamedTuple):
    rank: str
    size: str
    local_rank: str
    local_size: str


_MPI_VARIABLES = (  # Open MPI's, and those of MPICH and Intel MPI
    _MpiVariables(*(f"OMPI_COMM_WORLD_{x}" for x in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"))),
    _MpiVariables("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
)


def may_be_restarted(environment: Mapping[str, str] = os.environ) -> bool:
    """Whether torchrun has started this process, and so may start the job again on other nodes."""
    return "TORCHELASTIC_RUN_ID" in environment


def first_host(hosts: str) -> str:
    """The first name of a list in Slurm's short form, such as "node[07-09,12],login1"."""
    return re.sub(r"\[([^\],-]+)[^\]]*\]", r"\1", hosts).partition(",")[0]


def detect(environment: Mapping[str, str] = os.environ) -> Launch:
    """This process's place in its job.

    A batch script has Slurm's variables too, but only a task of srun has those of a step.
    """

    def number(name: str, default: int | None = None) -> int:
        if name not in environment and default is not None:
            return default
        if not environment.get(name, "").isdecimal():
            raise UserError(f"one of several processes needs a number in {name}: use torchrun")
        return int(environment[name])

    mpi = next((names for names in _MPI_VARIABLES if names.local_size in environment), None)
    # The shell of `srun --pty` has the variables of a step with many tasks, but runs alone.
    is_srun_task = number("SLURM_STEP_NUM_TASKS", 1) > 1 and "SLURM_PTY_PORT" not in environment

    if number("WORLD_SIZE", 1) > 1 and ("RANK" in environment or "SLURM_PROCID" not in environment):
        if not (address := environment.get("MASTER_ADDR")):
            raise UserError("one of several processes needs MASTER_ADDR: use torchrun")
        launch = Launch(
            number("RANK"), number("WORLD_SIZE"), number("LOCAL_RANK", 0), address,
            number("MASTER_PORT"),
        )  # fmt: skip
    elif "RANK" not in environment and mpi is not None and number(mpi.size) > 1:
        is_one_machine = number(mpi.local_size) == number(mpi.size)
        if not is_one_machine and not environment.get("MASTER_ADDR"):
            raise UserError("mpirun over several machines needs rank 0's machine in MASTER_ADDR")
        launch = Launch(
            number(mpi.rank), number(mpi.size), number(mpi.local_rank, 0),
            environment.get("MASTER_ADDR") or "127.0.0.1", number("MASTER_PORT", 29500),
        )  # fmt: skip
    elif "RANK" not in environment and is_srun_task:
        port = 20000 + (number("SLURM_JOB_ID") * 16 + number("SLURM_STEP_ID", 0)) % 10000
        hosts = environment.get("SLURM_STEP_NODELIST", "")
        launch = Launch(
            number("SLURM_PROCID"), number("SLURM_STEP_NUM_TASKS"), number("SLURM_LOCALID", 0),
            environment.get("MASTER_ADDR") or first_host(hosts), number("MASTER_PORT", port),
        )  # fmt: skip
    else:
        return Launch()
    if launch.rank >= launch.size:
        raise UserError(f"rank {launch.rank} is not one of {launch.size} processes")
    return launch
