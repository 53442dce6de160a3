"""Training. `train()` does a whole run, and `Trainer` takes its batches from a loop of your own.

Under torchrun or srun, every rank makes the same calls. Only rank 0 needs to see the run's folder.
"""

import contextlib
import dataclasses
import itertools
import signal
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from gpt2._data.batch import IGNORED, Batch
from gpt2._data.source import DataState
from gpt2._evals.scorer import SCORED_TOKENS
from gpt2._formats.metrics import Record
from gpt2._inference.loaded_model import Answer
from gpt2._model.layers import grad_of
from gpt2._model.lora import is_frozen
from gpt2._model.predictions import evaluate_loss, logits_of, target_scores
from gpt2._model.spec import reader_of
from gpt2._run import own_loop
from gpt2._run.loop import run_training
from gpt2._run.run import Run, find_start
from gpt2._run.watching.monitors import Monitors, Signals
from gpt2._settings import checked, settings_of
from gpt2._train.own_loss import LossFunction, OwnLoss
from gpt2.config import SampleConfig, TrainConfig
from gpt2.errors import UserError
from gpt2.monitor import Monitor, Start

__all__ = ["TrainResult", "Trainer", "train"]


Chats = Sequence[Sequence[Mapping[str, Any]]]

_AS_THE_MODEL_IS = SampleConfig(temperature=1.0)


@dataclass
class TrainResult:
    """How a run went. On rank 0 it includes the steps from before the run was resumed."""

    folder: Path
    step: int = 0  # the last one taken
    finished: bool = False
    losses: list[float] = field(default_factory=list)  # each step's, before its update
    val_losses: dict[int, float] = field(default_factory=dict)  # by step

    def __fspath__(self) -> str:
        """A result stands for its folder, wherever a model or a run is asked for."""
        return str(self.folder)


def train(config: TrainConfig, *monitors: Monitor) -> TrainResult:
    """Train, and save checkpoints. Raises UserError for bad input, or DivergedError.

    Ctrl-C, or a notebook's stop button, saves the run before it raises KeyboardInterrupt.
    """
    is_unhandled = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    recorder, ctrl_c = _Recorder(), Signals("SIGINT") if is_unhandled else Signals()
    with contextlib.ExitStack() as stack:
        is_finished = run_training(config, Monitors([recorder, ctrl_c, *monitors], stack), stack)
    if ctrl_c.number:
        raise KeyboardInterrupt
    return dataclasses.replace(recorder.result, finished=is_finished)


class _Recorder(Monitor):
    """Collects what `train` returns."""

    def started(self, start: Start) -> None:
        self.result = TrainResult(start.folder)
        self.replay(start._metrics)
        self.result.step = start.step

    def stepped(self, record: Record) -> None:
        self.result.step = int(record["step"])
        self.result.losses.append(record["loss"])

    def validated(self, step: int, loss: float) -> None:
        self.result.val_losses[step] = loss


class Trainer:
    """A model and its optimizer, for a training loop of your own. It opens no data, and it
    validates, samples and saves only when you ask.

        with Trainer(TrainConfig(seq_len=64, steps=100)) as trainer:
            for rows in my_batches:
                print(trainer.step(rows)["loss"])
            trainer.save()

    With several ranks, each passes the same rows and gets the same results.
    """

    def __init__(self, config: TrainConfig) -> None:
        if config.epochs is not None:
            raise UserError("a Trainer opens no data, so it cannot count epochs: give steps")
        if config.minutes or config.new_tokenizer or config.dpo_beta:
            raise UserError(
                "a Trainer opens no data, which minutes, new_tokenizer and dpo_beta need: use "
                "train()"
            )
        self._stack = contextlib.ExitStack()
        with contextlib.ExitStack() as on_failure:
            on_failure.enter_context(self._stack)
            start = find_start(config, self._stack, opens_data=False)
            if start.plan.settings.local_steps:
                raise UserError(
                    "a Trainer gives all ranks one result for each step: set local_steps=0"
                )
            if start.checkpoint is not None and start.checkpoint.manifest.data.is_known:
                raise UserError(
                    "train() began this run, and could not go on from what a Trainer saves: pass "
                    "its folder as model, and give another out"
                )
            with start.plan.explaining_lack_of_memory():
                run = own_loop.OwnRun(start)
            if config.out is not None:
                run.begin(run.log.steps_done)
            on_failure.pop_all()
        self._run: own_loop.OwnRun | None = run
        self._settings = run.plan.stored_settings()
        self._gradient_scale: float | None = None  # None while the buckets hold no gradients
        self._drawn = 0  # how many continuations have been drawn since the last step
        self._weights_were_set = False  # since the last step

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._steps_when_closed: int = self.steps_done
        self._run = None  # this frees the model's memory
        self._stack.__exit__(kind, error, traceback)

    def close(self) -> None:
        """Release the run's folder. This does not save."""
        self.__exit__(None, None, None)

    @property
    def steps_done(self) -> int:
        """How many steps have been taken, including those before the run was resumed."""
        return self._steps_when_closed if self._run is None else self._run.log.steps_done

    @property
    def settings(self) -> dict[str, Any]:
        """Every setting, as in settings.json, with no choice left open."""
        return dict(self._settings)

    def step(
        self,
        rows: ArrayLike | Chats,
        *,
        scored: ArrayLike | None = None,
        lr: float | None = None,
        weights: ArrayLike | None = None,
        loss: LossFunction | None = None,
    ) -> Record:
        """Update the weights once, and return the step's record as in metrics.jsonl.

        `rows` holds token ids in the shape (any number of rows, seq_len + 1). Each token but the
        first is the target of the one before it. `scored`, of the shape (rows, seq_len), may say
        which targets count towards the loss. `lr` takes the place of the schedule's rate.

        `rows` may be chats instead, each a list of messages. Their answers are then scored.

        The loss is the mean over the scored targets. Any `weights`, one for each target or for each
        row or chat, multiply their cross-entropies first. A `loss` takes the place of
        cross-entropy. It is given the logits (N, vocab_size) and the ids (N) of some scored
        targets, and if it takes a third argument, their places in `rows[:, 1:].ravel()`. It returns
        their losses (N), and the gradient of the sum of those by the logits.
        """
        run = self._open_run()
        run.fit_step_to(batch := run.batch_from(rows, scored, weights))
        if weights is not None and loss is not None:
            raise UserError("weights are for cross-entropy: apply them inside your loss function")
        own_rows = run.plan.mesh.data.own(len(batch))
        own_loss = None if loss is None else OwnLoss(loss, own_rows.start)
        lr = checked(settings_of(TrainConfig)["lr"], lr)
        run.notice_documents(batch)
        loss_scale = run.model.kernels.download(run.optimizer.status.loss_scale_1).item()
        self._gradient_scale = None  # a loss function may fail half way
        # Rows overwrite only their own positions' gradients, and earlier chats may have had more.
        if (dwpe_SC := grad_of(run.model.parameters.get("wpe.weight"))) is not None:
            run.model.kernels.clear(dwpe_SC)

        records: list[Record] = []
        run.log.on_step = records.append
        run.world.meet()
        run.log.restart_clock()
        with run.plan.explaining_lack_of_memory():
            run.take_step(batch[own_rows], len(batch), None if lr is None else float(lr), own_loss)
        self._gradient_scale, self._weights_were_set, self._drawn = loss_scale, False, 0
        run.cut.clear()
        run.log.read()
        return records[0]

    def loss(
        self,
        rows: ArrayLike | Chats,
        *,
        scored: ArrayLike | None = None,
        weights: ArrayLike | None = None,
    ) -> float:
        """The mean loss on rows such as `step` takes. Nothing is learnt from them."""
        run = self._open_run()
        run.fit_step_to(batch := run.batch_from(rows, scored, weights))
        run.prepare_to_evaluate()
        batches = batch[run.plan.mesh.data.own(len(batch))].split(run.step.shape.batch_size)
        loss, _ = evaluate_loss(run.model, run.step.network, batches)
        return loss

    def logits(self, tokens: ArrayLike) -> NDArray[Any]:
        """The logits of each next token, as (rows, T, vocab_size), for ids as (rows, T)."""
        run = self._open_run()
        tokens_BT = own_loop.checked_ids(tokens, "tokens", run.plan)
        context = run.model.config.context
        if tokens_BT.shape[1] > context:
            raise UserError(f"a row may have at most {context} tokens, the model's context")
        run.prepare_to_evaluate()
        return logits_of(run.model, tokens_BT)

    def logprobs(self, rows: ArrayLike | Chats) -> NDArray[Any]:
        """Each target's log-probability, as (rows, T), for ids as (rows, T + 1).

        For chats, it is that of each chat's answers as a whole.
        """
        run = self._open_run()
        if own_loop.are_chats(rows):
            batch = run.batch_from(rows, None, None)
        else:
            ids, context = own_loop.checked_ids(rows, "rows", run.plan), run.model.config.context
            if not 2 <= ids.shape[1] <= context + 1:
                raise UserError(f"a row must have from 2 to {context + 1} tokens")
            batch = Batch.of_rows(ids)
        run.prepare_to_evaluate()
        B, T = batch.inputs_BT.shape
        network = run.model.for_inference(size := min(max(SCORED_TOKENS // T, 1), B), T)
        scores = [target_scores(run.model, network, part)[0] for part in batch.split(size)]
        scores_BT, is_scored_BT = np.concatenate(scores)[:B], batch.targets_BT != IGNORED
        if batch.pairs_BT is None:
            return scores_BT
        return np.bincount(batch.pairs_BT[is_scored_BT] - 1, scores_BT[is_scored_BT])

    def generate(
        self, prompts: Sequence[Any], config: SampleConfig = _AS_THE_MODEL_IS, **settings: Any
    ) -> list[Any]:
        """Continue each prompt with the present weights. `settings` change fields of `config`.

        A list of ids gets a list of ids, which includes any end token, and a text gets a text. A
        chat gets the text of its next answer. With `num_samples`, each prompt's continuations come
        in turn. Each call draws anew, unless it is given a `seed`, and the same program draws the
        same again.
        """
        run = self._open_run()
        config = dataclasses.replace(config, **settings)
        run.prepare_to_evaluate()
        # Each step has random numbers of its own, which a resumed run gets again.
        config = dataclasses.replace(config, seed=config.seed + (self.steps_done << 32))
        listed = [prompts] if isinstance(prompts, str) else prompts
        first_number = 0 if "seed" in settings else self._drawn
        writer = run.chat_writer if own_loop.are_chats(listed) else run.writer
        written = own_loop.continuations(writer, listed, config, first_number, run.plan)
        self._drawn += len(written)
        answers = [each for each in written if isinstance(each, Answer)]
        run.cut |= {x.text for x in answers if x.finish_reason == "length" and x.text}
        return [answer.text for answer in answers] or written

    def set_weights(self, weights: Mapping[str, ArrayLike]) -> None:
        """Overwrite some or all weights, by name. The optimizer's state stays as it is.

        A frozen weight may only be given the value that it has.
        """
        run, present = self._open_run(), self.weights()
        parameters, specs = run.model.parameters, itertools.chain(*run.model.layout.values())
        trained = [spec for spec in specs if not is_frozen(run.settings, spec)]
        frozen = present.keys() - {spec.name for spec in trained}
        changes = {
            name: values
            for name, values in weights.items()
            if name not in frozen or not np.array_equal(values, present[name])
        }
        new = own_loop.checked_weights(changes, trained)
        for is_average in (False, True) if run.optimizer.average else (True,):
            run.use_average(is_average)
            values = run.world.merged(parameters.weights()) | new
            parameters.load_into(parameters.trained, reader_of(values))
        self._weights_were_set = True

    def weights(self) -> dict[str, NDArray[Any]]:
        """A copy of each weight in fp32, by name, as docs/formats.md describes them."""
        run = self._open_run()
        self._before_gathering_weights(run)
        return run.world.merged(run.model.parameters.weights())

    def gradients(self) -> dict[str, NDArray[Any]]:
        """A copy of the gradient of the last step's loss by each weight, before it was clipped."""
        run = self._open_run()
        if self._gradient_scale is None:
            raise UserError(
                "there are no gradients: ask after a step, and with zero=1 before weights or save"
            )
        run.world.meet()
        scaled = run.world.merged(run.model.parameters.gradients())
        return {name: values / self._gradient_scale for name, values in scaled.items()}

    def save(self) -> Path:
        """Write a checkpoint, and return the run's folder, which any `--model` takes."""
        run = self._open_run()
        if not self.steps_done:
            raise UserError("there is nothing to save before the first step")
        if self._weights_were_set and self.steps_done == run.saver.saved_step:
            raise UserError(
                f"step {self.steps_done} is saved already, with other weights: take a step first, "
                "which changes nothing with lr=0"
            )
        with run.world.sharing_errors():  # the caller may catch an error, and go on
            if not run.output.has_begun:
                run.begin(0)
            if self.steps_done > run.saver.saved_step:
                self._before_gathering_weights(run)
                run.save(DataState(), run.writer.has_documents)
        assert run.output.folder is not None
        return run.output.folder.path

    def _before_gathering_weights(self, run: Run) -> None:
        run.prepare_to_evaluate()
        if run.settings.zero and run.plan.mesh.data.size > 1:
            self._gradient_scale = None  # the ranks' slices are joined where the gradients lie

    def _open_run(self) -> own_loop.OwnRun:
        if self._run is None:
            raise UserError("this Trainer is closed: use it inside its `with` block")
        return self._run
