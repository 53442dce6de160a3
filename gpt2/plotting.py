"""Plotting the loss and throughput of one or several runs."""

import array
import logging
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from gpt2._formats.metrics import Metrics
from gpt2._formats.run_folder import RunFolder
from gpt2._io.files import expanded, replacing
from gpt2._settings import Name, as_texts
from gpt2.errors import UserError, require_library

__all__ = ["figure_of", "plot"]

_log = logging.getLogger(__name__)

_PANELS = {"loss": "training loss", "val_loss": "validation loss", "tokens_per_second": "tokens/s"}
_BITS = "val_bits_per_byte"
_AXES = {"step": "step", "tokens": "tokens", "seconds": "seconds of training"}
_MOST_POINTS = 200  # a longer curve is drawn faintly, under a smoothed one

_Axis = Literal["step", "tokens", "seconds"]


def _curves(run: str, keys: Sequence[str], axis: _Axis) -> dict[str, NDArray[Any]]:
    """Each panel's points, as rows of (x, y), without those whose y is not finite."""
    path, place = Path(run).expanduser(), 0.0
    numbers = {key: array.array("d") for key in keys}
    for record in Metrics(path) if path.is_file() else RunFolder(path).metrics:
        if axis == "step":
            place = record["step"]
        elif "loss" in record:  # a validation lies where its step ended
            amount = record.get("seconds", math.nan)
            place += (
                amount * record.get("tokens_per_second", math.nan) if axis == "tokens" else amount
            )
        if not math.isfinite(place):
            raise UserError(f"step {record['step']} of {run} has no timing: use --x step")
        for key in keys:
            if key in record:
                numbers[key].extend((place, record[key]))
    if not any(numbers.values()):
        raise UserError(f"{run} is not a run folder or a metrics.jsonl, or has logged no step yet")
    points = {key: np.array(values).reshape(-1, 2) for key, values in numbers.items()}
    return {key: each_N2[np.isfinite(each_N2[:, 1])] for key, each_N2 in points.items()}


def _bits_per_byte_of_a_nat(curves: dict[str, NDArray[Any]]) -> float:
    """What turns a run's nats a token into bits per byte, by its last validation, or else NaN."""
    if not len(curves[_BITS]) or not curves["val_loss"][-1, 1]:
        return math.nan
    return float(curves[_BITS][-1, 1] / curves["val_loss"][-1, 1])


def _outline(points_N2: NDArray[Any]) -> NDArray[Any]:
    """Thin a very long curve to the lowest and highest point of each bin, which look the same."""
    if len(points_N2) <= 20_000:
        return points_N2
    stretches = np.array_split(points_N2, 5000)
    return np.concatenate([x[sorted([x[:, 1].argmin(), x[:, 1].argmax()])] for x in stretches])


def _smoothed(points_N2: NDArray[Any], window: int | None) -> NDArray[Any]:
    """A moving average over `window` points; or with no window, the median of each of 100 bins."""
    if window is None:
        return np.array([np.median(x, 0) for x in np.array_split(points_N2, _MOST_POINTS // 2)])
    sums, stops = np.cumsum([0, *points_N2[:, 1]]), np.arange(len(points_N2)) + 1
    starts = np.maximum(stops - min(window, len(points_N2)), 0)
    means = (sums[stops] - sums[starts]) / (stops - starts)
    return np.column_stack([points_N2[:, 0], means])


def figure_of(
    runs: Name | Sequence[Name], *, x: _Axis = "step", smooth: int | None = None, lr: bool = False
) -> Any:
    """A matplotlib Figure of loss, validation loss and throughput. It takes `gpt2 plot`'s flags."""
    if x not in _AXES:
        raise UserError(f"--x must be one of {', '.join(_AXES)}, not {x!r}")
    if smooth is not None and smooth < 1:
        raise UserError(f"--smooth must be at least 1, not {smooth}")
    titles = _PANELS | ({"lr": "learning rate"} if lr else {})
    curves = {run: _curves(run, [*titles, _BITS], x) for run in expanded(as_texts(runs))}
    factors = [_bits_per_byte_of_a_nat(each) for each in curves.values()]
    is_known = all(map(math.isfinite, factors))
    is_in_bits = is_known and max(factors, default=0) > min(factors, default=0) * (1 + 1e-6)
    if is_in_bits:  # a loss in nats a token would favour the run with the smaller tokens
        for each, factor in zip(curves.values(), factors, strict=True):
            each["val_loss"] = each[_BITS]
            each["loss"][:, 1] *= factor
    elif not is_known and len(curves) > 1:
        _log.warning(
            "Some of these runs have no bits per byte, so the losses are in nats a token. Those "
            "compare only between runs with the same tokenizer."
        )
    require_library("a plot", "matplotlib")
    from matplotlib.figure import Figure

    figure = Figure(figsize=(4 * len(titles), 3.8), layout="constrained")
    panels = figure.subplots(1, len(titles), sharex=True)
    for axes, (key, title) in zip(panels, titles.items(), strict=True):
        axes.set(title=title, xlabel=_AXES[x])
        axes.grid(alpha=0.3)
        for index, run in enumerate(curves):
            points_N2, colour = curves[run][key], f"C{index}"
            window = smooth if key in ("loss", "tokens_per_second") else None
            is_smoothed = len(points_N2) > _MOST_POINTS if window is None else window > 1
            if is_smoothed and key != "lr":
                axes.plot(*_outline(points_N2).T, color=colour, alpha=0.2, linewidth=0.6)
                points_N2 = _smoothed(points_N2, window)
            marker = "o" if len(points_N2) < 30 else ""
            axes.plot(*_outline(points_N2).T, color=colour, marker=marker, label=run)
        if key in ("tokens_per_second", "lr"):
            axes.set_ylim(bottom=0)
        else:
            axes.set_ylabel("bits per byte" if is_in_bits else "nats a token")
    if factors and is_known and not is_in_bits:
        conversions = (lambda nats: nats * factors[0], lambda bits: bits / factors[0])
        panels[1].secondary_yaxis("right", conversions).set_ylabel("bits per byte")
    lines = [line for line in panels[0].lines if line.get_alpha() is None]
    names = [run.replace("$", r"\$") for run in curves]
    figure.legend(lines, names, loc="outside lower center", ncols=4, frameon=False)
    return figure


def plot(
    runs: Name | Sequence[Name],
    out: str | os.PathLike[str],
    *,
    x: _Axis = "step",
    smooth: int | None = None,
    lr: bool = False,
) -> None:
    """Save `figure_of(runs)`, in the format that the name of `out` ends in."""
    figure, path = figure_of(runs, x=x, smooth=smooth, lr=lr), Path(out).expanduser()
    kind = path.suffix.lower()[1:]
    if kind not in figure.canvas.get_supported_filetypes():
        raise UserError(f"--out {out} should end in .png, .svg or .pdf")
    with replacing(path) as temporary:
        figure.savefig(temporary, format=kind, dpi=120)
