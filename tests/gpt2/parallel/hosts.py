"""Several hosts on this machine: network namespaces of our own, joined by a switch in another."""

import contextlib
import os
import signal
import subprocess
import sys
import uuid
from pathlib import Path

import pytest

from tests.gpt2.parallel.jobs import on_loopback

SWITCH = 0  # the number of the host that joins the others


def address_of(host):
    return f"10.77.0.{host + 1}"


class Hosts:
    """Hosts 1 to `count`. Each has a working folder of its own, and sends at most `mbits`."""

    def __init__(self, folder, count, mbits=100):
        self._folder, self._stack = Path(folder), contextlib.ExitStack()
        self._names = [f"gpt2-{uuid.uuid4().hex[:8]}" for _ in range(count + 1)]
        try:
            self._connect(mbits)
        except (OSError, subprocess.CalledProcessError) as error:
            self._stack.close()
            pytest.skip(f"needs iproute2, and the right to make network namespaces: {error}")

    def _run(self, host, command):
        words = ["ip", "netns", "exec", self._names[host], *command.split()]
        subprocess.run(words, check=True, capture_output=True)

    def _connect(self, mbits):
        for host, name in enumerate(self._names):
            subprocess.run(["ip", "netns", "add", name], check=True, capture_output=True)
            self._stack.callback(subprocess.run, ["ip", "netns", "delete", name])
            self.folder(host).mkdir(parents=True, exist_ok=True)
            if host == SWITCH:
                self._run(host, "ip link add name lan type bridge")
            else:
                self._run(
                    SWITCH, f"ip link add name port{host} type veth peer name lan netns {name}"
                )
                self._run(SWITCH, f"ip link set dev port{host} master lan up")
                limit = f"tbf rate {mbits}mbit burst 256kb latency 100ms"
                self._run(host, f"tc qdisc add dev lan root {limit}")
            self._run(host, f"ip address add {address_of(host)}/24 dev lan")
            for device in ("lo", "lan"):
                self._run(host, f"ip link set dev {device} up")

    def folder(self, host):
        return self._folder / f"host{host}"

    def start(self, host, arguments, variables=None):
        """Run Python on a host. It adds what it prints to that host's log."""
        log = self._stack.enter_context((self.folder(host) / "log").open("a"))
        environment = on_loopback() | {"GLOO_SOCKET_IFNAME": "lan"} | (variables or {})
        process = subprocess.Popen(
            ["ip", "netns", "exec", self._names[host], sys.executable, *arguments],
            stdout=log, stderr=log, env=environment, cwd=self.folder(host),
        )  # fmt: skip
        self._stack.callback(process.wait)
        self._stack.callback(self.kill, host)
        return process

    def kill(self, host):
        """End every process of a host at once."""
        listed = subprocess.check_output(["ip", "netns", "pids", self._names[host]])
        for number in listed.split():
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(number), signal.SIGKILL)

    def printed(self, host):
        return (self.folder(host) / "log").read_text(errors="replace")

    def train(self, hosts, flags):
        """A job with a rank on each of these hosts. Returns what rank 0 printed."""
        size, first = str(len(hosts)), address_of(hosts[0])
        job = {"WORLD_SIZE": size, "MASTER_ADDR": first, "MASTER_PORT": "29500"}
        ranks = [
            self.start(host, ["-m", "gpt2.train", *flags.split()], job | {"RANK": str(rank)})
            for rank, host in enumerate(hosts)
        ]
        assert [rank.wait(1200) for rank in ranks] == [0] * len(hosts), self.printed(hosts[0])
        return self.printed(hosts[0])

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stack.close()
