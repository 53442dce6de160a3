"""A plan in words: a few lines for the start of a run, and all of it for `--dry-run`."""

import math
import textwrap
from collections.abc import Sequence
from importlib.util import find_spec

from gpt2._backend.choice import Backend
from gpt2._backend.ledger import Ledger, gigabytes
from gpt2._data.files.locations import counted
from gpt2._model.lora import is_frozen
from gpt2._model.transformer import Transformer, flops_per_token, parameter_count
from gpt2._parallel.drivers import model_for
from gpt2._parallel.traffic import outer_traffic, traffic
from gpt2._run import duration
from gpt2._run.plan import RunPlan
from gpt2._train.optimizer import muon_factor, parameter_groups

_RULE_NAMES = {"adamw": "AdamW", "lamb": "LAMB", "muon": "Muon and AdamW"}
_SCHEDULE_NAMES = {
    "cosine": "falls along a cosine",
    "neox-cosine": "falls along GPT-NeoX's cosine",
    "neox-2023-cosine": "falls along GPT-NeoX's later cosine",
    "linear": "falls along a line",
    "trapezoid": "holds and falls along a line",
    "wsd": "holds and finally falls",
}


def line(label: str, text: str) -> str:
    return f"{label:11}{text}"


def _labelled(label: str, texts: Sequence[str]) -> list[str]:
    return [line("" if index else label, text) for index, text in enumerate(texts)]


def _rounded(count: int) -> str:
    for size, letter in ((1e9, "B"), (1e6, "M"), (1e3, "K")):
        if count >= size * 0.9995:
            return f"{count / size:.3g}{letter}"
    return str(count)


def first_screen(plan: RunPlan, data: str, steps_done: int) -> list[str]:
    """What is learnt, from what, on what and for how long."""
    settings, model = plan.settings, plan.architecture
    sizes = f"{counted(model.n_layer, 'layer')} of width {model.n_embd}"
    steps = f"{counted(settings.steps - steps_done, 'step')} of {plan.tokens_per_step:,} tokens"
    if plan.pace is not None:
        steps = f"about {steps}, in at most {duration.in_words(plan.pace.seconds)}"
    rule = _RULE_NAMES.get(settings.optimizer, settings.optimizer)
    return [
        f"{_describe_model(plan)[0]}; {sizes}",
        *_labelled("data", data.split("\n")),
        *_describe_labels(plan),
        line("tokenizer", plan.tokenizer.description),
        line("kernels", _kernels_in_short(plan.backend)),
        *_describe_ranks(plan),
        *_describe_trained(plan),
        line("steps", f"{steps}, by {rule} at a learning rate of up to {settings.lr:g}"),
        line("loss", "; ".join(plan.kind.describe_loss(model.vocab_size))),
        *_labelled("note", plan.news),
    ]


def _describe_labels(plan: RunPlan) -> list[str]:
    if not (labels := plan.kind.labels):
        return []
    named = textwrap.shorten(", ".join(labels), 200)
    return [line("classifier", f"it will answer with one of {len(labels)} labels: {named}")]


def _kernels_in_short(backend: Backend) -> str:
    remarks = ["no GPU found"] if backend.lacks_a_gpu else []
    text = f"{backend.name} on {backend.device}, in {backend.dtype}"
    if backend.name == "cpu":
        products = "" if backend.products == "float" else f" with products in {backend.products}"
        text = f"CPU, compiled, in {backend.dtype}{products}"
    elif backend.name == "numpy":
        text = "CPU, by NumPy"
        remarks += [] if find_spec("numba") else ['`pip install ".[cpu]"` makes it twice as fast']
    elif backend.is_untuned:
        remarks.append("`gpt2 tune`, given this model and batch, may speed them up")
    return f"{text} ({'; '.join(remarks)})" if remarks else text


def describe_plan(plan: RunPlan) -> list[str]:
    backend = plan.backend
    lines = [
        *_labelled("minutes", [*plan.notes, *plan.news]),
        *_describe_model(plan),
        line("tokenizer", plan.tokenizer.description),
        line("kernels", _kernels_in_short(backend)),
    ]
    if backend.name == "cpu":
        lines.append(line("", f"on {backend.device}"))
    return [
        *lines,
        *_describe_labels(plan),
        *_describe_ranks(plan),
        *_describe_trained(plan),
        *_describe_tuning(plan),
        *_describe_steps(plan),
        *_describe_optimizer(plan),
        *_labelled("loss", plan.kind.describe_loss(plan.architecture.vocab_size)),
    ]


def _describe_ranks(plan: RunPlan) -> list[str]:
    mesh = plan.mesh
    if mesh.everyone.size == 1:
        return []
    is_sharded = plan.settings.zero and not plan.settings.local_steps
    data = f"data {mesh.data.size}" + (" with ZeRO-1" if is_sharded else "")
    others = f"tensor {mesh.tensor.size}, pipeline {mesh.pipeline.size}"
    return [line("ranks", f"{mesh.everyone.size}: {data}, {others}")]


def _describe_model(plan: RunPlan) -> list[str]:
    model, name = plan.architecture, plan.settings.model
    if plan.given_to_minutes is not None:
        name = "a Qwen3" if plan.settings.architecture == "qwen3" else "a new one"
    elif model != plan.source.config:
        name += ", resized" if plan.source.weights is None else ", changed"
    weights = "starting from random weights" if plan.source.weights is None else "already trained"
    sizes = (
        f"{counted(model.n_layer, 'layer')}, {counted(model.n_head, 'head')}, "
        f"width {model.n_embd}, vocabulary {model.vocab_size:,}, context {model.context:,}"
    )
    lines = [
        line("model", f"{name}: {_rounded(parameter_count(model))} parameters, {weights}"),
        line("", sizes),
    ]
    features = {
        "rotary positions": model.rotary_pairs > 0,
        "RMSNorm": model.norm == "rmsnorm",
        "SwiGLU": model.mlp == "swiglu",
        "GeGLU": model.mlp == "geglu",
        "a norm on queries and keys": model.qk_norm,
        "norms after the branches": model.branch_norms,
        f"a sliding window of {model.sliding_window}": model.sliding_window is not None,
        f"{counted(model.kv_heads, 'head')} of keys": model.queries_per_key > 1,
        "no biases": model.biases == "none",
    }
    if unlike_gpt2 := [feature for feature, is_there in features.items() if is_there]:
        lines.append(line("", "with " + ", ".join(unlike_gpt2)))
    return lines


def _describe_trained(plan: RunPlan) -> list[str]:
    settings, lora = plan.settings, plan.additions.lora
    if lora is None and not settings.freeze:
        return []
    modules = Transformer.declare(plan.architecture, lora).values()
    trained = [x for module in modules for x in module if not is_frozen(settings, x)]
    text = f"{_rounded(sum(math.prod(spec.shape) for spec in trained))} parameters"
    if lora is not None:
        adapters = counted(len(lora.targets), "LoRA adapter")
        text += f", in {adapters} of rank {lora.rank} and alpha {lora.alpha:g}"
        if lora.tokens:
            text += f", and the rows of {counted(len(lora.tokens), 'token')}"
    stored = f", in {settings.frozen_dtype}" if settings.frozen_dtype else ""
    if plan.additions.grids and not stored:
        stored = ", as the file has them"
    return [line("trained", f"{text}; the others are frozen{stored}")]


def _describe_tuning(plan: RunPlan) -> list[str]:
    additions, settings, lines = plan.additions, plan.settings, []
    if additions.has_dropout:
        text = f"{additions.dropout:g}"
        if additions.attention_dropout != additions.dropout:
            text += f", and {additions.attention_dropout:g} in attention"
        lines.append(line("dropout", text))
    if settings.ema:
        steps = counted(round(1 / (1 - settings.ema)), "step")
        lines.append(line("average", f"the model is a moving average, over about the last {steps}"))
    return lines


def _describe_steps(plan: RunPlan) -> list[str]:
    settings, shape, data_ranks = plan.settings, plan.shape, plan.mesh.data.size
    text = (
        f"{counted(settings.steps, 'step')} of {plan.tokens_per_step:,} tokens each "
        f"({counted(plan.rows_per_step, 'row')} of {plan.row_length})"
    )
    lines = [line("steps", text)]
    if shape.micro_batches > 1 or data_ranks > 1:
        pieces = counted(shape.micro_batches, "micro-batch", "micro-batches")
        text = f"taken as {pieces} of {counted(shape.batch_size, 'row')}"
        lines.append(line("", text if data_ranks == 1 else f"{text} on each of {data_ranks} ranks"))
    if settings.local_steps:
        steps = counted(settings.local_steps, "step")
        lines.append(line("", f"each rank takes {steps} alone, and then all average their changes"))
    if shape.recompute != "none":
        what = "each block" if shape.recompute == "block" else "the MLP's activation"
        lines.append(line("", f"to save memory, the backward pass computes {what} again"))
    return lines


def _describe_optimizer(plan: RunPlan) -> list[str]:
    settings = plan.settings
    rule = _RULE_NAMES.get(settings.optimizer, settings.optimizer)
    clip = f"gradients clipped to a norm of {settings.grad_clip:g}"
    text = f"{rule}, weight decay {settings.weight_decay:g}"
    lines = [line("optimizer", f"{text}, {clip}" if settings.grad_clip else text)]
    if settings.optimizer == "muon":
        rate = f"{muon_factor(settings):.3g} times the learning rate"
        lines.append(line("", f"Muon updates the blocks' matrices, at {rate}"))
    if settings.embedding_lr_factor != 1:
        rate = f"{settings.embedding_lr_factor:g} times the learning rate"
        lines.append(line("", f"the token embedding learns at {rate}"))
    if settings.lr_schedule == "constant":
        return [*lines, line("", f"the learning rate stays at {settings.lr:g}")]
    rise = f"starts at {settings.lr:g}"
    if settings.warmup_steps:
        rise = f"rises to {settings.lr:g} over {counted(settings.warmup_steps, 'step')}"
    fall = f"{_SCHEDULE_NAMES[settings.lr_schedule]} to {settings.lr * settings.final_lr_frac:g}"
    return [*lines, line("", f"the learning rate {rise}, then {fall}")]


def describe_costs(plan: RunPlan) -> list[str]:
    """What `--dry-run` adds: the exact size, the arithmetic and its time, memory and messages."""
    memory, settings = plan.memory, plan.settings
    per_token = flops_per_token(plan.architecture, settings.seq_len)
    per_step = per_token * plan.tokens_per_step
    flops = (
        f"{per_token:.3g} a token, {per_step:.3g} a step, {per_step * settings.steps:.3g} in all"
    )
    needed = f"{gigabytes(memory.total)} of {gigabytes(plan.memory_budget)} available"
    step_seconds = duration.seconds_of_a_step(plan)
    has_ranks = plan.mesh.everyone.size > 1
    parts = {
        "weights and gradients": memory.parameters,
        "optimizer state": memory.optimizer,
        "activations": memory.activations,
        "samples and scores": memory.sampling,
        "a step's token ids": memory.rows,
        "reserve": memory.reserve,
    }
    lines = [
        line("size", f"{parameter_count(plan.architecture):,} parameters"),
        line("FLOPs", flops),
        line("duration", f"about {duration.in_words(step_seconds * settings.steps)} of steps here"),
        line("memory", f"{needed}, on the rank that needs most" if has_ranks else needed),
        *_itemised(parts),
    ]
    return [*lines, *_describe_traffic(plan, step_seconds)] if has_ranks else lines


def _itemised(sizes: dict[str, int]) -> list[str]:
    return [f"  {name:22}{gigabytes(size):>12}" for name, size in sizes.items() if size]


def _describe_traffic(plan: RunPlan, step_seconds: float) -> list[str]:
    backend, groups = Ledger().backend(plan.backend.dtype), parameter_groups(plan.settings)
    round_steps, by_stage = plan.settings.local_steps, []
    for mesh in plan.mesh.stages():
        own = mesh.of_one_replica() if round_steps else mesh
        model = model_for(plan.architecture, backend, groups, own, plan.additions)
        by_stage.append(traffic(model, plan.shape))
        if round_steps:
            by_stage[-1]["data"] = outer_traffic(model, mesh.data.size) // round_steps
    names = {"muon": "Muon's matrices"}
    sent = max(by_stage, key=lambda sizes: sum(sizes.values()))
    return [
        line("sent", f"{gigabytes(sum(sent.values()))} a step, by the rank that sends most"),
        *_itemised({names.get(kind, f"{kind} parallelism"): size for kind, size in sent.items()}),
        *_describe_link(plan, sum(sent.values()), step_seconds),
    ]


def _describe_link(plan: RunPlan, sent_bytes: int, computing: float) -> list[str]:
    settings = plan.settings
    if settings.link_speed is None:
        return []
    sending = 8 * sent_bytes / (settings.link_speed * 1e6)
    share = sending / (sending + computing)
    lines = [
        line(
            "link",
            f"at {settings.link_speed:,g} Mbit/s, sending takes about {share:.0%} of the time:",
        ),
        line("", f"{sending:.3g} s a step, beside an estimated {computing:.3g} s of computing"),
    ]
    if share > 0.2 and plan.mesh.data.size > 1:
        flag = "a larger --local-steps" if settings.local_steps else "--local-steps"
        lines.append(line("", f"{flag} would send less"))
    return lines
