"""Training as a command runs it: shown on the console, and stopped cleanly by signals."""

import dataclasses
import logging
import signal
import sys
import time
from pathlib import Path

from gpt2._cli.console import ConsoleMonitor, DataDisplay
from gpt2._cli.parser import as_typed
from gpt2._cli.running import harmless
from gpt2._data.files.locations import name_of_pattern
from gpt2._data.tokens.opener import Opener
from gpt2._formats.run_folder import RunFolder
from gpt2._ranks.launch import detect
from gpt2._ranks.world import is_joined
from gpt2._run.checkpoints.resume import resumed
from gpt2._run.dial import plan_with_dial
from gpt2._run.plan import open_batches
from gpt2._run.watching.idle_flags import warn_of_idle_flags
from gpt2._run.watching.monitors import Signals
from gpt2._run.watching.report import describe_costs, describe_plan, line
from gpt2._settings import for_a_shell
from gpt2.config import TrainConfig
from gpt2.errors import DivergedError, UserError
from gpt2.monitor import Monitor
from gpt2.trainer import TrainResult, train

log = logging.getLogger(__name__)

_WITH_OWN_TEXT = """Then train on a text of yours:
  python -m gpt2.train --data YOUR.txt --minutes 5    the best new model in that time
  python -m gpt2.train --data YOUR.txt --model gpt2   fine-tune OpenAI's GPT-2 (550 MB)"""


def _status(result: TrainResult, signals: Signals) -> int:
    """The exit status. If the run stopped with no signal here, another rank received one."""
    return 0 if result.finished else 128 + (signals.number or signal.SIGTERM)


def _train_silently(config: TrainConfig, signals: Signals) -> int:
    """Train as a rank other than 0, which prints nothing."""
    try:
        return _status(train(config, signals), signals)
    except (UserError, DivergedError) as error:
        if not is_joined():
            raise
        time.sleep(1)  # rank 0 has the message, and a launcher would kill it once we are gone
        return 2 if isinstance(error, UserError) else 1


def _print_plan(config: TrainConfig, launched: int) -> None:
    """Print what `train` would do, without allocating anything or making a run."""
    ranks = config.world_size or (launched if launched > 1 else None)
    config, checkpoint = dataclasses.replace(config, world_size=ranks), None
    if config.resume and config.out is not None:
        folder = RunFolder(Path(config.out).expanduser())
        if folder.holds_run:
            config, checkpoint = resumed(config, folder, ranks or 1)
    saved, data = checkpoint.manifest if checkpoint else None, list[str]()
    with Opener(config, DataDisplay(), saved.data if saved else None) as opener:
        plan = plan_with_dial(config, opener, checkpoint, dry=True)
        # Only the data can say how many steps an epoch is. Text is not downloaded just to be named.
        if plan.settings.epochs is not None or plan.examples is not None:
            plan, batches = open_batches(plan, opener, saved.step if saved else 0)
            data = batches.describe().split("\n")
        elif plan.settings.data:
            data = [f"{', '.join(map(name_of_pattern, plan.settings.data))}, as text or token ids"]
    if checkpoint is None:
        warn_of_idle_flags(plan)
    data = [line("" if index else "data", text) for index, text in enumerate(data)]
    print(harmless("\n".join([*describe_plan(plan), *data, *describe_costs(plan)])), flush=True)
    if plan.shortfall:
        print(f"It does not fit: {plan.shortfall}.")


def run_training(config: TrainConfig, dry_run: bool, *monitors: Monitor) -> int:
    """Train, and return the exit status. Only rank 0 prints, and is watched by `monitors`."""
    launch, signals = detect(), Signals("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK")
    if launch.rank:
        return 0 if dry_run else _train_silently(config, signals)
    if dry_run:
        _print_plan(config, launch.size)
        return 0

    result = train(config, signals, *monitors, console := ConsoleMonitor())
    folder = for_a_shell([result.folder.as_posix()])
    if result.finished and (outcome := _outcome(RunFolder(result.folder))):
        print(outcome)
    if result.step:
        saved = f"The run is saved after step {result.step:,} in {result.folder}"
        print(harmless(saved), flush=True)
    if status := _status(result, signals):
        log.info("To continue: %s --resume --out %s", as_typed("python -m gpt2.train"), folder)
        return status
    command = "sample" if console.plan.examples is None else "chat"
    log.info("Try it: %s --model %s", as_typed(f"python -m gpt2.{command}"), folder)
    if config.model == "tiny" and not config.data and not config.resume and launch.size == 1:
        print(as_typed(_WITH_OWN_TEXT), file=sys.stderr)
    return 0


def _outcome(folder: RunFolder) -> str | None:
    """The result of the model that the run hands over, in a sentence."""
    if not (validations := folder.metrics.validations()):
        return None
    first, kept = validations[0], folder.better_than_newest() or validations[-1]
    text = f"The loss on held-out data went from {first['val_loss']:.2f} to {kept['val_loss']:.2f}"
    if "val_bits_per_byte" in kept:
        text += f", which is {kept['val_bits_per_byte']:.2f} bits for each byte of text"
    return f"{text}."
