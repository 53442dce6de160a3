"""A warning for a run that spends most of its time waiting for the network."""

import logging
import statistics

from gpt2._parallel.reducing import WATCHED_STEPS
from gpt2._run.run import Run

log = logging.getLogger(__name__)


class NetworkWatch:
    """Warns once, after a few steps or rounds, since the first ones also compile and connect."""

    def __init__(self, run: Run) -> None:
        self._run, self._seen = run, 0

    def after_step(self) -> None:
        self._seen += 1
        if self._seen == WATCHED_STEPS and (waited := self._run.step.reducer.seconds_waited()):
            share = statistics.median(waited) / statistics.median(self._run.log.latest_seconds)
            self._judge(share, "--local-steps 50 would send a hundredth as much")

    def after_round(self, share: float) -> None:
        self._seen += 1
        if self._seen == 2 and self._run.plan.mesh.data.size > 1:
            self._judge(share, "A larger --local-steps would send less")

    def _judge(self, share: float, remedy: str) -> None:
        if share > 0.5:
            log.warning(
                "This run spends %.0f%% of its time waiting for the network, or for a slower rank. "
                "%s.", 100 * min(share, 1), remedy,
            )  # fmt: skip
