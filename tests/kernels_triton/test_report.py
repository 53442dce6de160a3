"""`python -m kernels_triton.report`."""

import os
import subprocess
import sys

import pytest

from tests import machine


@pytest.mark.any_triton
def test_the_report_prints_a_line_for_each_kernel():
    command = [sys.executable, "-m", "kernels_triton.report", "--target", "sm_90", "gfx90a"]
    printed = subprocess.run(
        [*command, "--kernel", "attention_forward"], check=True, capture_output=True, text=True,
        env=os.environ | {"TRITON_INTERPRET": "0"}, cwd=machine.ROOT,
    ).stdout  # fmt: skip
    rows = [line.split() for line in printed.splitlines()[1:]]
    assert [(row[0], row[5], row[6]) for row in rows] == [
        ("sm_90", "wgmma", "128"),
        ("gfx90a", "v_mfma", "128"),
    ]
    assert all(int(row[2]) > 32 for row in rows)
