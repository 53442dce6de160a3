"""The training loop under `--local-steps`, whose arithmetic is in `_parallel/local_steps.py`."""

from gpt2._parallel.local_steps import OuterOptimizer
from gpt2._run.run import Run
from gpt2._run.upkeep import Upkeep
from gpt2._run.watching.network_watch import NetworkWatch


def train_in_rounds(run: Run, outer: OuterOptimizer, upkeep: Upkeep) -> None:
    """Each replica takes a round of steps alone. The ranks meet only between the rounds."""
    length, last = run.settings.local_steps, run.settings.steps
    network = NetworkWatch(run)
    while (done := run.log.steps_done) < last:
        steps = range(done + 1, min((done // length + 1) * length, last) + 1)
        batches = upkeep.batches_for(steps)
        if not batches:
            return
        outer.begin_round()
        for batch in batches:
            run.take_step(batch, run.plan.rows_per_step)
        outer.end_round()
        network.after_round(run.log.read_round(own_rows=len(batches[0])))
        upkeep.after(steps)
