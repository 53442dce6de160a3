"""Which kernels a machine gets, and what it is told. The machines are make-believe."""

import logging
import sys

import pytest
import torch

from gpt2._backend import choice
from gpt2.errors import UserError
from tests import machine
from tests.internals import hardware, select_backend, tile_store


@pytest.fixture
def patch(monkeypatch, caplog):
    """Starts from a healthy NVIDIA machine."""
    caplog.set_level(logging.INFO, "gpt2")
    if machine.HAS_TRITON:
        import kernels_triton  # noqa: F401  (while the interpreter is still asked for)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(hardware, "gpu_vendor", lambda: "NVIDIA")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (8, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "NVIDIA A100-SXM4-80GB")
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(choice, "find_spec", lambda name: True)
    return monkeypatch


def _cpu_torch(patch):
    patch.setattr(torch.cuda, "is_available", lambda: False)
    patch.setattr(torch.version, "cuda", None)


def _cuda_torch_on_amd(patch):
    patch.setattr(hardware, "gpu_vendor", lambda: "AMD")
    patch.setattr(torch.cuda, "is_available", lambda: False)
    patch.setattr(torch.version, "cuda", "13.0")


def _no_headers(patch):
    patch.setenv("CC", sys.executable)
    patch.setattr(hardware.sysconfig, "get_config_var", lambda name: "/nowhere")
    patch.setattr(hardware.sysconfig, "get_path", lambda name: "/nowhere")


_BROKEN = {
    "no NVIDIA or AMD GPU": lambda patch: patch.setattr(hardware, "gpu_vendor", lambda: None),
    "pip install": lambda patch: patch.setitem(sys.modules, "torch", None),
    "not built for NVIDIA": _cpu_torch,
    "not built for AMD": _cuda_torch_on_amd,
    "too old": lambda patch: patch.setattr(torch.cuda, "get_device_capability", lambda: (6, 1)),
    "Triton is missing": lambda patch: patch.setattr(
        choice, "find_spec", lambda name: name != "triton"
    ),
    "TRITON_INTERPRET is set": lambda patch: patch.setenv("TRITON_INTERPRET", "1"),
}
if sys.platform != "win32":
    _BROKEN |= {
        "C compiler": lambda patch: patch.setenv("CC", "no-such-cc"),
        "Python.h": _no_headers,
    }


@machine.needs_numba
@pytest.mark.parametrize("cause", _BROKEN)
def test_a_fallback_gives_its_cause_in_one_line(patch, caplog, cause):
    _BROKEN[cause](patch)
    assert select_backend("triton" if "no NVIDIA" in cause else "auto").name == "cpu"
    assert len([line for line in caplog.messages if cause in line]) == 1
    with pytest.raises(UserError, match=cause):
        select_backend("auto", require_gpu=True)


def test_numpy_says_that_it_ignores_a_16_bit_type(patch, caplog):
    assert select_backend("numpy", dtype="bfloat16").dtype == "float32"
    assert "computes in float32" in caplog.text


def _card(patch, capability):
    from kernels_triton._support import device

    patch.setattr(hardware, "missing_build_tool", lambda: None)
    card = device.Device(torch.device("meta"), f"sm_{capability}", 40, capability)
    patch.setattr(device, "current", lambda: card)


@machine.needs_triton
def test_a_usable_gpu_gets_triton_in_bf16(patch):
    _card(patch, 80)
    chosen = select_backend("auto")
    assert (chosen.name, chosen.dtype, chosen.peak_flops) == ("triton", "bfloat16", 312e12)
    with pytest.raises(UserError, match="head sizes up to 256, not 512"):
        chosen.check_sizes(head_size=512, width=256)


@machine.needs_triton
def test_a_t4_gets_fp16_and_pytorchs_attention(patch, caplog):
    _card(patch, 75)
    assert select_backend("auto").dtype == "float16" and "attention is PyTorch's" in caplog.text
    with pytest.raises(UserError, match="no bfloat16"):
        select_backend("auto", dtype="bfloat16")


@pytest.mark.parametrize(
    ("name", "peak"),
    [
        ("NVIDIA H100 80GB HBM3", 989e12),
        ("NVIDIA H100 PCIe", 756e12),
        ("NVIDIA RTX A1000", None),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", None),
    ],
)
def test_only_known_cards_have_a_peak(name, peak):
    assert hardware.peak_flops(name) == peak


def test_tuned_tiles_load_only_for_the_kernels_that_were_measured(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("GPT2_CACHE", str(tmp_path))
    tile_store.save("Some GPU/2", "abc", {"total": {"BLOCK": 8}})
    assert tile_store.load("Some GPU/2", "abc") == {"total": {"BLOCK": 8}}
    assert tile_store.load("Other GPU", "abc") == tile_store.load("Some GPU/2", "new") == {}
    tile_store.path_for("Some GPU/2").write_text('{"fingerprint": "abc", "tiles": [')
    assert tile_store.load("Some GPU/2", "abc") == {}
    assert caplog.text.count("Using the default tiles") == 2
