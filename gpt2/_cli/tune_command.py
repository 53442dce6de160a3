"""Find the fastest tiles for this GPU, and store them for later runs.

Give the model and the micro-batch that you will train with. Each tile must
match the NumPy reference before it is timed. Delete the stored file to go
back to the defaults.

examples:
  python -m gpt2.tune
  python -m gpt2.tune --model d24 --batch-size 16 --only attention
"""

import sys
from collections.abc import Sequence

from gpt2._backend import tile_store
from gpt2._backend.tuning import tune
from gpt2._cli.parser import Parser
from gpt2._train.plan import plan_run
from gpt2.config import TrainConfig
from gpt2.errors import UserError


def run(argv: Sequence[str]) -> int:
    parser = Parser("tune", __doc__)
    parser.add_argument("--model", default="d12", help="the model to tune for (default: d12)")
    parser.add_training_flags("n_head", "n_embd", "vocab_size", "context", "seq_len", "batch_size")
    parser.add_training_flags("dtype")
    parser.add_argument(
        "--only", default="", metavar="NAME", help="tune only the kernels whose names start so"
    )
    given = vars(parser.parse_args(argv))
    only = given.pop("only")
    plan = plan_run(TrainConfig(**given, require_gpu=True))
    if plan.shortfall:
        raise UserError(plan.shortfall)

    faults = 0
    print(f"{'kernel':48} {'before':>10} {'after':>10}  tile")
    model, settings = plan.architecture, plan.settings
    outcomes = tune(
        plan.backend, batch_size=settings.batch_size, seq_len=settings.seq_len, heads=model.n_head,
        head_size=model.head_size, vocab_size=model.vocab_size, only=only,
    )  # fmt: skip
    for outcome in outcomes:
        times = (f"{trial.seconds * 1e6:7.0f} us" for trial in (outcome.present, outcome.winner))
        tile = " ".join(f"{name}={value}" for name, value in outcome.winner.tile.items())
        print(f"{outcome.key:48}", *times, f" {tile}", flush=True)
        for trial in (outcome.present, *outcome.trials):
            if trial.problem and trial.problem.startswith("wrong"):
                print(f"  rejected, {trial.problem}: {trial.tile}", file=sys.stderr)
        if outcome.winner.problem is not None:
            faults += 1
    path = tile_store.path_for(plan.backend.device)
    print(f"Later runs use {path}." if path.exists() else "The default tiles are the fastest.")
    return 1 if faults else 0
