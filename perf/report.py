"""The benchmarks' results as a table, as JSON and as a chart."""

import dataclasses
import os
import platform
import shutil
import subprocess
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import threadpoolctl

from perf.measure import OURS, Result, backend, ceilings

# What nanoGPT's README gives for Tiny Shakespeare.
_NANOGPTS_LOSSES = {"nanoGPT on a laptop": 1.88, "nanoGPT, 3 minutes of an A100": 1.4697}


def _commit() -> str:
    """GPT2_COMMIT names it for a copy of the files that has no history."""
    commit = os.environ.get("GPT2_COMMIT", "")
    if not commit and shutil.which("git"):
        command = ["git", "-C", str(Path(__file__).parent), "describe", "--always", "--dirty"]
        commit = subprocess.run(command, capture_output=True, text=True).stdout.strip()
    return commit or "unknown"


def _target() -> str | None:
    """What Triton compiles for here, such as sm_90."""
    if backend().gpu is None:
        return None
    from kernels_triton._support import device

    return device.current().arch


def machine() -> dict[str, Any]:
    versions = {"python": platform.python_version()}
    for package in ("numpy", "numba", "torch", "triton", "liger-kernel"):
        if found := next(iter(metadata.distributions(name=package)), None):
            versions[package] = found.version
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    flops, bandwidth = ceilings()
    return {
        "commit": _commit(),
        "device": backend().device,
        "target": _target(),
        "dtype": backend().dtype,
        "cpu": f"{os.cpu_count()} x {next(names, platform.processor())}",
        "blas": [
            library.get("architecture")
            for library in threadpoolctl.threadpool_info()
            if library["user_api"] == "blas"
        ],
        "versions": versions,
        "ceiling_flops": flops,
        "ceiling_bytes_per_second": bandwidth,
    }


def _time(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1e3:.4g} ms"


def _rate(result: Result) -> str:
    flops, bandwidth = ceilings()
    if result.tokens and not result.flops:
        return f"{result.tokens / result.seconds[OURS]:,.0f} tokens/s"
    rate = (result.flops or result.moved_bytes) / result.seconds[OURS]
    if result.flops:
        return f"{rate / 1e12:.3g} TFLOP/s, {rate / flops:.0%}"
    return f"{rate / 1e9:.0f} GB/s, {rate / bandwidth:.0%}" if rate else ""


def table(results: list[Result]) -> list[str]:
    facts = machine()
    versions = ", ".join(f"{name} {version}" for name, version in facts["versions"].items())
    line = "{:36}{:>11}  {:16}{:>11}{:>9}{:>21}".format
    lines = [
        f"{facts['device']} in {facts['dtype']}; {facts['cpu']}",
        f"commit {facts['commit']}; {versions}",
        f"ceilings: {facts['ceiling_flops'] / 1e12:.3g} TFLOP/s in a matrix product, "
        f"{facts['ceiling_bytes_per_second'] / 1e9:.0f} GB/s in a copy",
        "",
        line("", OURS, "best peer", "", "speed-up", "rate, of ceiling"),
    ]
    for result in results:
        peer, seconds = result.best_peer, result.seconds
        versus = (peer, _time(seconds[peer]), f"{result.speedup:.2f}x") if peer else ("", "", "")
        timing = (_time(seconds[OURS]), *versus, _rate(result)) if seconds else [""] * 5
        lines.append(line(result.name, *timing))
        for name, losses in result.losses.items():
            each = ", ".join(f"{loss:.4f}" for loss in losses)
            lines.append(f"  {name:34}{np.mean(losses):11.4f}  is the mean loss of {each}")
        for name, peak in result.peak_bytes.items():
            lines.append(f"  {name:34}{_time(seconds[name]):>11}  ")
            if result.tokens:
                lines[-1] += f"{result.tokens / seconds[name]:10,.0f} tokens/s, "
            lines[-1] += f"peak memory {peak / 1e9:.2f} GB"
            if name != OURS:
                lines[-1] += f"; ours is {result.speedups[name]:.2f}x"
    return lines


def as_json(results: list[Result]) -> dict[str, Any]:
    derived = ("seconds", "best_peer", "speedup", "speedups")
    rows = [dataclasses.asdict(r) | {name: getattr(r, name) for name in derived} for r in results]
    return {"machine": machine(), "results": rows, "table": table(results)}


def draw_chart(results: list[Result], path: Path) -> None:
    from matplotlib.figure import Figure

    speedups = {result.name: result.speedup for result in results[::-1] if result.speedup}
    figure = Figure(figsize=(7, 1.2 + 0.3 * len(speedups)), layout="constrained")
    axes = figure.subplots()
    axes.bar_label(axes.barh(list(speedups), list(speedups.values())), fmt="%.2fx", padding=3)
    axes.axvline(1, color="black", linewidth=1)
    axes.margins(x=0.1)
    axes.set(title=f"On {backend().device}", xlabel="speed over PyTorch's best")
    figure.savefig(path, dpi=150)


def draw_curves(results: list[Result], path: Path) -> None:
    """Each run's training loss as a line, and its last validation loss as a dot."""
    from matplotlib.figure import Figure

    curves = {name: curve for result in results for name, curve in result.curves.items()}
    figure = Figure(figsize=(8, 4.4), layout="constrained")
    axes = figure.subplots()
    for name, curve in curves.items():
        window = max(len(curve.losses) // 50, 1)
        means = np.convolve(curve.losses, np.ones(window) / window, "valid")
        (line,) = axes.plot(curve.step_ends[window - 1 :], means, linewidth=1, alpha=0.35)
        at = (curve.seconds, curve.val_loss)
        axes.plot(*at, "o", color=line.get_color(), label=f"{curve.val_loss:.3f}: {name}")
    if any(name.startswith("--minutes") for name in curves):
        for name, loss in _NANOGPTS_LOSSES.items():
            axes.axhline(loss, color="black", linestyle=":", linewidth=1)
            axes.text(0.01, loss, f"{name}: {loss}", transform=axes.get_yaxis_transform(),
                      va="bottom", fontsize=9)  # fmt: skip
    lowest = min((curve.val_loss for curve in curves.values()), default=0)
    axes.set(xscale="log", xlabel="seconds since the command", ylabel="nats a byte")
    axes.set(ylim=(lowest - 0.1, lowest + 0.7))
    axes.set_title("Held-out loss at the end (dots), and training loss (lines)")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, loc="outside lower center", ncols=3, fontsize=9)
    figure.savefig(path, dpi=110)
