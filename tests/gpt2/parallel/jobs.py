"""Real processes on loopback."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from tests import machine

# One start serves several runs, since importing torch takes longer than any of them.
_SEVERAL_RUNS = """
import sys
from gpt2 import train
for flags in sys.argv[1:]:
    print("status", train.main(flags.split()), file=sys.stderr)
"""


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def on_loopback():
    interface = next(name for name in psutil.net_if_addrs() if name.lower().startswith("lo"))
    paths = [str(machine.ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
    return os.environ | {
        "GLOO_SOCKET_IFNAME": interface,
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": os.pathsep.join(paths),
    }


def as_torchrun(rank, size, port):
    names = dict(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, MASTER_PORT=port)
    return {name: str(value) for name, value in names.items()} | {"MASTER_ADDR": "127.0.0.1"}


class Job:
    """`folders` gives each rank a working folder of its own."""

    def __init__(self, size, arguments, folders=None, variables=as_torchrun):
        pytest.importorskip("torch")
        self._stack, port = contextlib.ExitStack(), free_port()
        logs = Path(self._stack.enter_context(tempfile.TemporaryDirectory()))
        self._logs = [logs / str(rank) for rank in range(size)]
        self.ranks = []
        for rank, log in enumerate(self._logs):
            output = self._stack.enter_context(log.open("w"))
            process = subprocess.Popen(
                [sys.executable, *arguments], stdout=output, stderr=output,
                env=on_loopback() | variables(rank, size, port), cwd=folders and folders[rank],
            )  # fmt: skip
            self.ranks.append(self._stack.enter_context(process))
            self._stack.callback(process.kill)

    def printed(self, rank=0):
        return self._logs[rank].read_text(errors="replace")

    def statuses(self, seconds=240):
        return [process.wait(seconds) for process in self.ranks]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stack.close()


def run_all(size, *commands, prelude="", **options):
    """Run `python -m gpt2.train` with each string of flags. Returns what each rank printed."""
    with Job(size, ["-c", prelude + _SEVERAL_RUNS, *commands], **options) as job:
        statuses = job.statuses(seconds=240 + 30 * len(commands))
        assert statuses == [0] * size, [job.printed(rank) for rank in range(size)]
        return [job.printed(rank) for rank in range(size)]
