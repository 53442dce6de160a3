"""Learning-rate schedules: llm.c's four, nanochat's, and GPT-NeoX's two cosines."""

import math

from gpt2.config import TrainConfig

_PLACES = 10**6  # a schedule that follows `aims` is one of so many steps


def share_of_schedule(settings: TrainConfig, done: int) -> float:
    """How much of its schedule a run has passed after `done` steps.

    Each of the `aims` is a step, the share at that step, and the step at which that would reach 1.
    """
    start, share, end = 0.0, 0.0, float(settings.decay_steps or settings.steps or 1)
    for index in range(0, len(settings.aims), 3):
        if settings.aims[index] <= done:
            start, share, end = settings.aims[index : index + 3]
    return min(share + (1 - share) * (done - start) / (end - start), 1)


def with_aim(
    settings: TrainConfig, done: int, end: int, share: float | None = None
) -> tuple[float, ...]:
    """The run's `aims` once it means to end at step `end`. The rate does not jump, by default."""
    share = share_of_schedule(settings, done) if share is None else share
    return (*settings.aims, done, round(share, 6), end)


def scheduled_rate(settings: TrainConfig, step: int) -> float:
    """The learning rate of a planned run's step, which counts from 1."""
    if settings.aims and step > settings.aims[0]:
        place, schedule = (
            round(share_of_schedule(settings, step - 1) * _PLACES),
            settings.lr_schedule,
        )
        warm = 1 if schedule == "constant" else min(step / (settings.warmup_steps or 1), 1)
        peak, floor = (settings.lr or 0.0) * warm, settings.final_lr_frac
        return learning_rate(
            schedule, place, steps=_PLACES, peak=peak, warmup=0, final_fraction=floor
        )
    return learning_rate(
        settings.lr_schedule,
        step - 1,
        steps=settings.decay_steps or settings.steps or 1,
        peak=settings.lr or 0.0,
        warmup=settings.warmup_steps or 0,
        final_fraction=settings.final_lr_frac,
    )


def learning_rate(
    schedule: str, step: int, *, steps: int, peak: float, warmup: float, final_fraction: float
) -> float:
    """The rate for `step`, counted from 0. Every schedule but "constant" warms up linearly."""
    if schedule == "constant":
        return peak
    if schedule == "neox-cosine":
        return _neox_cosine(step, steps, peak, warmup, final_fraction)
    if step < warmup and schedule == "neox-2023-cosine":  # its first update has a rate of 0
        return peak * step / warmup
    if step < warmup:
        return peak * min((step + 1) / warmup, 1)
    if step >= steps:
        return peak * final_fraction
    progress = (step - warmup) / (steps - warmup)
    cosine = (1 + math.cos(math.pi * progress)) / 2
    last_fifth = int(0.8 * steps)
    left = {
        "cosine": cosine,
        "neox-2023-cosine": cosine,
        "linear": 1 - progress,
        # nanochat's: it holds, and falls along a line over the last 65%.
        "trapezoid": min((1 - progress) / 0.65, 1),
        # Warm-up, stable, decay: the last fifth falls by a square root.
        "wsd": 1 - math.sqrt(max(step - last_fifth, 0) / (steps - last_fifth)),
    }[schedule]
    floor = peak * final_fraction
    return floor + (peak - floor) * left


def _neox_cosine(step: int, steps: int, peak: float, warmup: float, final_fraction: float) -> float:
    """GPT-NeoX's until August 2023: the first rate is 0, and the cosine stops short of its end."""
    reached = min(step, max(steps - warmup, warmup))
    if warmup and step <= warmup:
        return peak * reached / warmup
    return peak * max((1 + math.cos(math.pi * (reached - warmup) / steps)) / 2, final_fraction)
