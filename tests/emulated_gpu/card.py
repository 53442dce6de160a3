"""An emulated card: the stand-in for CUDA, whose kernels run as they are compiled for it."""

import contextlib
import dataclasses
from unittest import mock

import torch

from gpt2._backend import hardware
from kernels_triton._support import device
from tests.emulated_gpu.driver import emulating
from tests.fake_cuda import fake_cuda


@contextlib.contextmanager
def emulated_card(target):
    """In the block, commands find this card, and take its tiles, type, self-check and graphs."""
    with emulating(target) as gpu, fake_cuda() as card:
        described = dataclasses.replace(device.current(), is_gpu=True)
        is_amd = gpu.target.backend == "hip"
        execute = card.launching(gpu.execute, lambda launch: launch.program.name)
        with (
            mock.patch.object(gpu, "execute", execute),
            mock.patch.object(device, "_describe", lambda *_: described),
            mock.patch.object(hardware, "gpu_vendor", lambda: "AMD" if is_amd else "NVIDIA"),
            mock.patch.object(torch.version, "hip", "emulated" if is_amd else None),
            mock.patch.multiple(
                torch.cuda,
                # No verdict, tuned tile or peak rate of a real card goes by this name.
                get_device_name=lambda: f"emulated {target}",
                get_device_capability=lambda: divmod(described.capability, 10),
            ),
        ):
            yield card
