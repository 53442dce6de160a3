"""Keeping the time of `--minutes`: a run aims anew at its last step as the machine's speed changes.

The clock decides only which step is the last. Each decision goes into the setting `aims`, from
which the learning rate follows, so the stored settings repeat the run bit for bit.
"""

import bisect
import contextlib
import time
from collections.abc import Callable, Iterator

from gpt2.config import TrainConfig

_PYTHON_SECONDS = 0.6  # to start the interpreter, import the modules, and exit
_LEAST_SHARE = 0.25  # of the time goes to the steps, however long the start has taken
_SHARE_BETWEEN_LOOKS = 0.015  # of the time
_LEAST_FALL = 0.03  # of the time is left for the rate to fall in, however late the run is
_TOLERANCE = 0.05  # of the steps that are left: a smaller change is noise


class Pace:
    """The time that a command has left, and what its steps and the work between them take."""

    def __init__(self, seconds: float) -> None:
        self.seconds, self._start = seconds, time.monotonic() - _PYTHON_SECONDS
        self.seconds_compiling: Callable[[], float] = lambda: 0.0  # which happens only once
        self.most_steps = 0  # that the data is good for
        self.aimed_at = 0  # the last step, once that has changed
        self.seconds_to_save = 0.0
        self.last_validation = 1.0  # how many usual validations the last one is worth
        self._deadline, self._next_look = seconds, 0.0
        self._step_seconds: float | None = None
        self._looked_at: tuple[int, float] | None = None  # a step, and the seconds in steps by then
        # These two are held in steps, so that they follow the machine's speed.
        self.costs = {"validation": 0.0, "sample": 0.0}
        self._measured: dict[str, float] = {}  # in seconds, until a step's time is known
        self._between_steps = 0.0

    def _now(self) -> float:
        return time.monotonic() - self._start - self.seconds_compiling()

    def seconds_for_steps(self) -> float:
        """Before the first step: the time that is left, with a fair share if the start was slow."""
        self._deadline = max(self.seconds, self._now() + _LEAST_SHARE * self.seconds)
        return self._deadline - self._now()

    @contextlib.contextmanager
    def timing(self, what: str) -> Iterator[None]:
        """Time some work between the steps, such as a validation."""
        start = self._now()
        yield
        self._measured[what] = self._now() - start
        self._between_steps += self._measured[what]

    def is_due(self) -> bool:
        return self._now() >= self._next_look

    def last_step(self, settings: TrainConfig, done: int, step_seconds: float, left: float) -> int:
        """The latest step with which the run can end in `left` seconds, and at least the next."""

        def steps_worth(last: int) -> float:
            worth = float(last - done)
            for what, every, at_the_end in (
                ("validation", settings.val_every, self.last_validation),
                ("sample", settings.sample_every, 1),
            ):
                if every:
                    worth += self.costs[what] * ((last - 1) // every - done // every + at_the_end)
            return worth

        choices = range(done + 1, self.most_steps + 1)
        in_steps = (left - self._measured.get("save", self.seconds_to_save)) / step_seconds
        return done + max(bisect.bisect(choices, in_steps + 0.5, key=steps_worth), 1)

    def aim(self, settings: TrainConfig, done: int) -> int | None:
        """Look at the clock after `done` steps. Returns a new last step, if one is called for."""
        now, before = self._now(), self._looked_at
        self._looked_at = done, now - self._between_steps
        self._next_look = now + _SHARE_BETWEEN_LOOKS * self.seconds
        if before is None:  # the first step is slower than the others
            return None
        latest = (self._looked_at[1] - before[1]) / (done - before[0])
        self._step_seconds = seconds = (latest + (self._step_seconds or latest)) / 2
        for what in self.costs.keys() & self._measured.keys():
            self.costs[what] = self._measured.pop(what) / seconds
        last, aimed_at = (
            self.last_step(settings, done, seconds, self._deadline - now),
            settings.steps,
        )
        assert aimed_at is not None
        last = max(last, min(done + round(_LEAST_FALL * self.seconds / seconds), aimed_at))
        is_far = abs(last - aimed_at) > _TOLERANCE * (aimed_at - done)
        if not (is_far or aimed_at < last == self.most_steps):
            return None
        self.aimed_at = last
        return last
