"""Jobs over a slow network, on hosts that come and go and share no folder."""

import time
from pathlib import Path

import pytest

from tests.gpt2.builders import SMALL_RUN, assert_same_history, history, run
from tests.gpt2.parallel.hosts import SWITCH, Hosts, address_of
from tests.gpt2.parallel.jobs import as_torchrun, run_all

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("in_an_empty_folder")]

# Three ranks do not divide the four rows.
_RUN = f"{SMALL_RUN} --total-batch-size 64 --steps 40 --checkpoint-every 5 --val-every 10"
_RUN += " --sample-every 0 --eps 1e-4 --lr 1e-3 --resume"

_MEETING_PLACE = """
import time, torch.distributed
store = torch.distributed.TCPStore("{}", 29400, is_master=True)
time.sleep(1000)
"""
# The job idles at these steps until the test lets it go on, so that it cannot finish too soon.
_PACED = """
import pathlib, sys, time
from gpt2._cli import foreground
from gpt2._cli.parser import parse_training
from gpt2.monitor import Monitor
class Paced(Monitor):
    def stepped(self, record):
        if record["step"] in (12, 22):
            pathlib.Path(f"../at{record['step']}").touch()
            for _ in range(1200):
                time.sleep(0 if pathlib.Path(f"../past{record['step']}").exists() else 0.1)
sys.exit(foreground.run_training(*parse_training(sys.argv[1:]), Paced()))
"""


def _wait_until(condition, hosts):
    deadline = time.monotonic() + 240
    while not condition():
        assert time.monotonic() < deadline, "\n".join(map(hosts.printed, (2, 3, 4)))
        time.sleep(0.05)


def test_a_job_finishes_after_its_first_host_is_killed_and_another_joins(tmp_path):
    Path("paced.py").write_text(_PACED)
    with Hosts(tmp_path, 4) as hosts:
        hosts.start(SWITCH, ["-c", _MEETING_PLACE.format(address_of(SWITCH))])

        def join(host):
            flags = (
                f"--nnodes 2:3 --max-restarts 9 --rdzv-backend c10d --local-addr {address_of(host)}"
            )
            flags += f" --rdzv-endpoint {address_of(SWITCH)}:29400 --rdzv-id test --rdzv-conf"
            flags += " is_host=0,last_call_timeout=8,keep_alive_interval=2"
            flags += f" ../paced.py {_RUN} --timeout 60 --out run"
            unshared = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}  # see docs/cluster.md
            return hosts.start(host, ["-m", "torch.distributed.run", *flags.split()], unshared)

        # torchrun ranks the hosts by address. So the one that joins is rank 0, with no folder.
        agents = [join(host) for host in (2, 3, 4)]
        _wait_until(Path("at12").exists, hosts)
        assert "ranks      3" in hosts.printed(2)
        hosts.kill(2)
        Path("past12").touch()
        _wait_until(Path("at22").exists, hosts)
        assert "ranks      2" in hosts.printed(3) and "resumed after step 10" in hosts.printed(3)
        agents[0] = join(1)
        _wait_until(lambda: "closing signal" in hosts.printed(3).rpartition("resumed")[2], hosts)
        Path("past22").touch()
        assert [agent.wait(240) for agent in agents] == [0] * 3, hosts.printed(1)
        assert "ranks      3" in hosts.printed(1) and "resumed after step 2" in hosts.printed(1)

    assert run(f"{_RUN} --out alone", base="") == 0
    assert_same_history("host1/run", "alone")
    assert history("host3/run") == history("host4/run") == history("host1/run")


def test_another_run_of_the_same_name_is_left_alone():
    def under_torchrun(*place):
        return as_torchrun(*place) | {"TORCHELASTIC_RUN_ID": "test", "LOCAL_RANK": "0"}

    homes = [Path(name) for name in ("first", "second")]
    for home in homes:
        home.mkdir()
    options = dict(folders=homes, variables=under_torchrun)
    assert run(f"{_RUN} --steps 5 --out first/run", base="") == 0
    assert run(f"{_RUN} --steps 9 --out second/run", base="") == 0
    before = history("second/run")
    printed = run_all(2, f"{_RUN} --steps 7 --out run", **options)
    assert "resumed after step 5" in printed[0] and "holds another run" in printed[1]
    assert history("second/run") == before


def test_a_run_that_mostly_waits_for_the_network_says_so(tmp_path):
    with Hosts(tmp_path, 2, mbits=50) as hosts:
        flags = (
            "--kernels numpy --seq-len 16 --batch-size 1 --steps 9 --val-every 0 --sample-every 0"
        )
        assert "waiting for the network, or for a slower rank. --local-steps" in hosts.train(
            [1, 2], flags
        )
