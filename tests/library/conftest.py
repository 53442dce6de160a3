import warnings

import pytest
import torch

from kernels_triton._torch import serving
from tests import machine


@pytest.fixture(params=["on_twins", pytest.param("on_triton", marks=machine.needs_triton)])
def device(request, monkeypatch):
    """Where tensors go to reach these kernels. The others are put out of reach."""
    torch.manual_seed(0)
    warnings.simplefilter("ignore", RuntimeWarning)  # the interpreter's, about masked lanes
    if request.param == "on_twins":
        monkeypatch.setattr(serving, "_INTERPRETED", False)
        monkeypatch.setattr(serving, "kernels_triton", None)
        return "cpu"
    monkeypatch.setattr(serving, "kernels_ref", None)
    return "cuda" if machine.ON_GPU else "cpu"
