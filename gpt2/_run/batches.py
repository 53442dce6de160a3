"""Opening the source of batches that a planned run trains on."""

from gpt2._data.source import BatchPlan, BatchSource
from gpt2._data.tokens.opener import Opener
from gpt2._formats.checkpoint import Manifest
from gpt2._io.background import Watcher
from gpt2._run.plan import RunPlan


def opener_for(plan: RunPlan, watcher: Watcher | None) -> Opener:
    return Opener(plan.tokenizer, plan.architecture.vocab_size, plan.settings, watcher)


def open_batches(
    plan: RunPlan, opener: Opener, saved: Manifest | None
) -> tuple[RunPlan, BatchSource]:
    """The run's batches, and its plan: under `--epochs`, the steps are known only now."""
    state, steps_done = (saved.data, saved.step) if saved else (None, 0)
    batches = plan.kind.batches(_batch_plan(plan, steps_done), opener, state)
    batches.has_documents |= plan.source.weights is not None and plan.source.documents
    if plan.settings.epochs is not None:
        plan = plan.with_epochs(batches.rows_per_epoch(), steps_done)
        batches.plan = _batch_plan(plan, steps_done)
    return plan, batches


def _batch_plan(plan: RunPlan, steps_done: int) -> BatchPlan:
    settings = plan.settings
    return BatchPlan(
        settings=settings,
        mesh=plan.mesh,
        tokenizer=plan.tokenizer,
        vocab_size=plan.architecture.vocab_size,
        steps=settings.steps,
        steps_done=steps_done,
        seq_len=plan.row_length,
        batch_size=settings.batch_size,
        micro_batches=plan.shape.micro_batches,
        rows_per_step=plan.rows_per_step,
        val_tokens=settings.val_tokens,
        whole_val_tokens=settings.whole_val_tokens,
        held_out=plan.held_out,
    )
