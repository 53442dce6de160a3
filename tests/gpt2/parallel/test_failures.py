"""A job whose ranks die, hang, get signals or meet bad input."""

import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

from tests.gpt2.builders import SMALL_RUN, history, write_shard
from tests.gpt2.parallel.jobs import Job, as_torchrun, on_loopback, run_all

pytestmark = [
    pytest.mark.slow,
    pytest.mark.usefixtures("in_an_empty_folder"),
    pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals"),
]

FLAGS = f"{SMALL_RUN} --batch-size 2 --zero 1 --val-every 0 --sample-every 0 --lr-schedule constant"


def _start(flags):
    return Job(2, ["-m", "gpt2.train", *f"{FLAGS} {flags}".split()])


def _wait_for(pattern, alive):
    deadline = time.monotonic() + 120
    while not any(Path().glob(pattern)):
        assert alive.poll() is None and time.monotonic() < deadline
        time.sleep(0.01)


def _saved_step(name):
    return int(max(Path(name, "checkpoints").glob("step_*")).name[5:])


def test_a_killed_rank_ends_the_job_and_loses_only_the_steps_since_the_last_checkpoint():
    with _start("--steps 99999 --checkpoint-every 5 --keep-checkpoints 0 --out a") as job:
        _wait_for("a/checkpoints/step_00000010", job.ranks[0])
        job.ranks[1].kill()
        assert job.statuses() == [1, -signal.SIGKILL]
        assert "error: rank 0 lost contact" in job.printed() and "Traceback" not in job.printed()
    done, saved = history("a")[-1]["step"], _saved_step("a")
    assert done - 5 <= saved <= done
    printed = run_all(
        2, f"--resume --steps {done + 3} --out a", f"{FLAGS} --steps {done + 3} --out b"
    )
    assert f"resumed after step {saved}" in printed[0] and history("a") == history("b")


def test_a_hung_rank_ends_the_job_at_the_timeout():
    with _start("--steps 99999 --checkpoint-every 5 --timeout 15 --out a") as job:
        _wait_for("a/checkpoints/step_*", job.ranks[0])
        job.ranks[1].send_signal(signal.SIGSTOP)
        assert job.ranks[0].wait(60) == 1 and "within --timeout" in job.printed()


def test_a_signal_to_one_rank_saves_on_all():
    with _start("--steps 99999 --out a") as job:
        while "step 1/" not in job.printed():
            assert job.ranks[0].poll() is None
        job.ranks[1].terminate()
        assert job.statuses() == [128 + signal.SIGTERM] * 2
    assert _saved_step("a") == history("a")[-1]["step"]


def test_under_torchrun_a_job_carries_on_after_a_rank_is_killed():
    flags = f"{FLAGS} --steps 150 --checkpoint-every 10 --resume --out".split()
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--max-restarts",
        "1",
    ]
    torchrun += ["--local-addr", "127.0.0.1", "--nproc-per-node", "2", "-m", "gpt2.train"]
    with (
        Path("log").open("w") as log,
        subprocess.Popen([*torchrun, *flags, "a"], env=on_loopback(), stderr=log) as process,
    ):
        try:
            _wait_for("a/checkpoints/step_*", process)
            psutil.Process(process.pid).children()[-1].kill()
            assert process.wait(180) == 0, Path("log").read_text()
        finally:
            process.terminate()
    assert "resumed after step" in Path("log").read_text()
    run_all(2, " ".join([*flags, "b"]))
    assert history("a") == history("b")


def test_errors_reach_every_rank_and_are_printed_once():
    ids = np.ones(4000, int)
    ids[2999] = 999  # past the first scan, and in the rows of one rank alone
    write_shard(Path("ids.bin"), ids)
    commands = [
        f"{FLAGS} --tensor-parallel 4",
        f"{FLAGS} --total-batch-size 90",
        f"{FLAGS} --lr 1e30 --steps 20 --out diverges",
        f"{FLAGS} --steps 1 --out diverges",
        f"{FLAGS} --data ids.bin --steps 99 --out late",
    ]
    code = "import gpt2._data.tokens.opener as o; o._SCANNED_TOKENS = 9\n"
    first, second = run_all(2, *commands, prelude=code)
    for output in (first, second):
        assert re.findall(r"status (\d)", output) == ["2", "2", "1", "2", "2"]
    messages = (
        "Try --tensor-parallel 2.*multiple of --seq-len.*diverged.*already holds.*token id 999"
    )
    assert re.search(f"(?s){messages}", first) and "error" not in second
    assert 0 < _saved_step("late") == history("late")[-1]["step"]


@pytest.mark.parametrize("reading", [0, 2], ids=["for its checksum", "at step 2"])
def test_one_ranks_bad_validation_data_stops_a_shared_layer_cleanly(reading):
    fault = f"""
import os
from gpt2._data.tokens.loader import Loader
from gpt2.errors import UserError
batches, calls = Loader.batches, iter(range(99))
def failing(*args):
    yield from batches(*args)
    if next(calls) == {reading} and os.environ["RANK"] == "1":
        raise UserError("the disk is gone")
    yield from batches(*args)
Loader.batches = failing
"""
    flags = f"{FLAGS} --tensor-parallel 2 --steps 9 --val-every 2 --timeout 60 --out a"
    assert "error: on rank 1, the disk is gone" in run_all(2, flags, prelude=fault)[0]
    saved = [path.name for path in Path("a/checkpoints").glob("step_*")]
    assert saved == (["step_00000002"] if reading else [])


def test_an_error_inside_one_ranks_step_stops_all_at_once():
    fault = """
import os, sys, kernels_ref
from gpt2 import train
def fail(*args, **kwargs):
    raise OSError(28, "No space left on device")
if os.environ["RANK"] == "1":
    kernels_ref.attention_backward = fail
sys.exit(train.main(sys.argv[1:]))
"""
    with Job(2, ["-c", fault, *f"{FLAGS} --out a".split()]) as job:
        assert job.statuses() == [1, 1]  # which waits far less than --timeout
        assert "rank 1 failed inside a step: [Errno 28] No space" in job.printed(1)
        assert "lost contact" in job.printed(0)


def test_a_long_wait_for_the_other_ranks_is_announced():
    code = "import gpt2._ranks.world as w; w._SECONDS_UNTIL_NOTICE = 0.1; w.join(2)"
    with Job(1, ["-c", code], variables=lambda rank, _, port: as_torchrun(rank, 2, port)) as job:
        assert job.statuses() == [1] and "still waiting for the others" in job.printed()


_BAD_EMBEDDING_GRADIENT = """
import kernels_ref
backward = kernels_ref.embedding_backward
def poisoned(dwte_VC, *args, **kwargs):
    backward(dwte_VC, *args, **kwargs)
    poison(dwte_VC)
kernels_ref.embedding_backward = poisoned
"""
# With a tied head, data-parallel ranks swap their tokens' gradients in place of the embedding's.
_BAD_TOKEN_GRADIENT = """
from gpt2._parallel.reducing import _TokenGradients
put = _TokenGradients.put
def poisoned(self, dout_NC, tokens_BT):
    poison(dout_NC)
    put(self, dout_NC, tokens_BT)
_TokenGradients.put = poisoned
"""


@pytest.mark.parametrize(
    ("fault", "layouts"),
    [
        (_BAD_EMBEDDING_GRADIENT, ["--zero 1 --no-tied-head", "--tensor-parallel 2"]),
        (_BAD_TOKEN_GRADIENT, ["--zero 1", "--zero 0"]),
    ],
    ids=["embedding", "tokens"],
)
def test_all_ranks_skip_a_gradient_that_is_bad_on_one(fault, layouts):
    every_third_step = """
import os
calls = iter(range(1, 99))
def poison(gradient):
    gradient[0, 0] += float("nan") if next(calls) % 3 == 0 and os.environ["RANK"] == "1" else 0
"""
    run_all(
        2,
        *(f"{FLAGS} {x} --steps 3 --checkpoint-every 1 --out {n}" for n, x in enumerate(layouts)),
        prelude=every_third_step + fault,
    )
    for name in "01":
        assert [record["grad_norm"] is None for record in history(name)] == [False, False, True]
        for path in Path(name, "checkpoints/step_00000002").glob("*.safetensors"):
            assert (
                path.read_bytes()
                == (path.parent.with_name("step_00000003") / path.name).read_bytes()
            )
