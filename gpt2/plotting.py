"""Curves of one or several runs."""

import array
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpt2._extras import require_library
from gpt2._formats.metrics import Metrics
from gpt2._formats.run_folder import RunFolder
from gpt2._io.files import replacing
from gpt2._settings import Name, as_texts
from gpt2.errors import UserError

__all__ = ["figure_of", "plot"]

_PANELS = {"loss": "training loss", "val_loss": "validation loss", "tokens_per_second": "tokens/s"}
_MOST_POINTS = 200  # a longer curve is drawn faintly, under the medians of its stretches


def _curves(run: str) -> dict[str, NDArray[Any]]:
    """Each panel's points, as rows of a step and a finite value."""
    path = Path(run).expanduser()
    numbers = {key: array.array("d") for key in _PANELS}
    for record in Metrics(path) if path.is_file() else RunFolder(path).metrics:
        for key in _PANELS:
            if key in record:
                numbers[key].extend((record["step"], record[key]))
    if not any(numbers.values()):
        raise UserError(f"{run} is not a run folder or a metrics.jsonl, or has logged no step yet")
    points = {key: np.array(values).reshape(-1, 2) for key, values in numbers.items()}
    return {key: each_N2[np.isfinite(each_N2[:, 1])] for key, each_N2 in points.items()}


def _outline(points_N2: NDArray[Any]) -> NDArray[Any]:
    """A very long curve's lowest and highest point in each stretch, which draw the same picture."""
    if len(points_N2) <= 20_000:
        return points_N2
    stretches = np.array_split(points_N2, 5000)
    return np.concatenate([x[sorted([x[:, 1].argmin(), x[:, 1].argmax()])] for x in stretches])


def _smoothed(points_N2: NDArray[Any]) -> NDArray[Any]:
    return np.array([np.median(part, 0) for part in np.array_split(points_N2, _MOST_POINTS // 2)])


def figure_of(runs: Name | Sequence[Name]) -> Any:
    """A matplotlib Figure with a panel each for loss, validation loss and throughput."""
    curves = {run: _curves(run) for run in as_texts(runs)}
    require_library("a plot", "matplotlib")
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 3.8), layout="constrained")
    panels = figure.subplots(1, len(_PANELS), sharex=True)
    for axes, (key, title) in zip(panels, _PANELS.items(), strict=True):
        axes.set(title=title, xlabel="step")
        axes.grid(alpha=0.3)
        for index, run in enumerate(curves):
            points_N2, colour = curves[run][key], f"C{index}"
            if len(points_N2) > _MOST_POINTS:
                axes.plot(*_outline(points_N2).T, color=colour, alpha=0.2, linewidth=0.6)
                points_N2 = _smoothed(points_N2)
            marker = "o" if len(points_N2) < 30 else ""
            axes.plot(*points_N2.T, color=colour, marker=marker, label=run)
    panels[-1].set_ylim(bottom=0)
    lines = [line for line in panels[0].lines if line.get_alpha() is None]
    names = [run.replace("$", r"\$") for run in curves]
    figure.legend(lines, names, loc="outside lower center", ncols=4, frameon=False)
    return figure


def plot(runs: Name | Sequence[Name], out: str | os.PathLike[str]) -> None:
    """Save `figure_of(runs)`, in the format that the name of `out` ends in."""
    figure, path = figure_of(runs), Path(out).expanduser()
    kind = path.suffix.lower()[1:]
    if kind not in figure.canvas.get_supported_filetypes():
        raise UserError(f"--out {out} should end in .png, .svg or .pdf")
    with replacing(path) as temporary:
        figure.savefig(temporary, format=kind, dpi=120)
