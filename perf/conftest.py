"""`pytest perf/ --benchmark`: its flags, the `race` fixture and the closing table."""

import json
from pathlib import Path

import pytest

from perf import report
from perf.measure import OURS

_RESULTS = pytest.StashKey()


def pytest_addoption(parser):
    group = parser.getgroup("gpt2 benchmarks")
    group.addoption("--benchmark", action="store_true", help="run the benchmarks")
    group.addoption("--save-json", type=Path, help="save the results, hardware and versions")
    group.addoption("--save-chart", type=Path, help="save a chart of the speed-ups")
    group.addoption("--save-curves", type=Path, help="save a chart of loss against seconds")
    group.addoption("--seeds", type=int, default=0, help="compare optimizers over this many seeds")
    group.addoption(
        "--peers", type=lambda names: names.split(","), help="of the step, as in eager,twins"
    )
    group.addoption("--avx2", action="store_true", help="hold a step's two sides to AVX2 and fp32")
    group.addoption("--rehearse", action="store_true", help="toy shapes, to test the suite itself")


def pytest_configure(config):
    config.stash[_RESULTS] = []


class _Clock:
    """pytest-benchmark's timer. It moves by the device's time for one call."""

    now = 0.0

    @classmethod
    def read(cls):
        return cls.now


def pytest_collection_modifyitems(config, items):
    for item in items:
        if "race" in item.fixturenames:
            item.add_marker(pytest.mark.benchmark(timer=_Clock.read))
            if not config.getoption("benchmark", False):
                item.add_marker(pytest.mark.skip(reason="needs --benchmark"))


@pytest.fixture
def rehearsal(request):
    return request.config.getoption("rehearse")


@pytest.fixture
def results(request):
    """What the closing table will show."""
    return request.config.stash[_RESULTS]


@pytest.fixture
def race(benchmark, results, rehearsal):
    """Time the contenders in turns, so that a machine's drift meets them all alike.

    pytest-benchmark records our own rounds, so its --benchmark-save and -compare work as usual.
    """

    def run(result, contenders, rounds):
        def peers():
            for name, one_round in contenders.items():
                if name != OURS:
                    result.time(name, one_round)

        def ours():
            _Clock.now += result.time(OURS, contenders[OURS])

        benchmark.pedantic(ours, setup=peers, rounds=1 if rehearsal else rounds)
        benchmark.extra_info["seconds"] = result.seconds
        results.append(result)

    return run


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter, config):
    if not (results := config.stash[_RESULTS]):
        return
    toy = config.getoption("rehearse")
    terminalreporter.section("a rehearsal on toy shapes" if toy else "side by side")
    for line in report.table(results):
        terminalreporter.write_line(line)
    for flag in ("save_json", "save_chart", "save_curves"):
        if path := config.getoption(flag):
            path.parent.mkdir(parents=True, exist_ok=True)
    if path := config.getoption("save_json"):
        path.write_text(json.dumps(report.as_json(results), indent=1) + "\n")
    if path := config.getoption("save_chart"):
        report.draw_chart(results, path)
    if path := config.getoption("save_curves"):
        report.draw_curves(results, path)
