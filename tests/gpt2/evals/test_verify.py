"""`python -m gpt2.verify`, against llm.c's losses and against debug states."""

import re

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gpt2 import verify
from tests import machine, oracle
from tests.gpt2.builders import SMALL, llmc_body, llmc_header, random_rows, weights_of, write_llmc


def _verify(model, state, kernels="numpy"):
    return verify.main(["--kernels", kernels, "--model", str(model), "--state", str(state)])


def _state(model, version):
    """What the oracle computes, as llm.c stores it."""
    weights, rows = oracle.leaves(weights_of(model), torch.float32), random_rows(2, 5)
    logits = oracle.logits(weights, torch.tensor(rows[:, :-1]).long(), SMALL)
    loss = oracle.loss(weights, rows, SMALL)
    loss.backward()
    arrays = [rows[:, :-1], rows[:, 1:], logits.detach().numpy(), loss.detach().numpy()]
    gradients = {name: weight.grad.numpy() for name, weight in weights.items()}
    body = llmc_body(gradients, SMALL, 0 if version == 1 else 128 - SMALL.vocab_size)
    return llmc_header(20240327, version, 2, 5) + b"".join(x.tobytes() for x in arrays) + body


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_llmc(tmp_path_factory.mktemp("llmc") / "model.bin")


@pytest.fixture(scope="module")
def state(model):
    return _state(model, 2)


@pytest.mark.parametrize(
    ("version", "kernels"),
    [(1, "numpy"), (2, "numpy"), pytest.param(2, "triton", marks=machine.needs_triton)],
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")
def test_a_true_state_passes(model, tmp_path, capsys, version, kernels):
    (tmp_path / "state").write_bytes(_state(model, version))
    assert _verify(model, tmp_path / "state", kernels) == 0
    assert f"OK: all 18 tensors of {kernels}" in capsys.readouterr().out


def _perturbed(raw, index, change):
    values = np.frombuffer(raw, "<f4", offset=1024).copy()
    values[index] += change
    return raw[:1024] + values.tobytes()


@pytest.mark.parametrize("change", [0.02, -1e30])
@pytest.mark.parametrize(
    ("index", "name"), [(25, "logits"), (690, "loss"), (691, "dwte"), (-1, "dlnfb")]
)
def test_one_wrong_number_fails_its_tensor_alone(
    model, state, tmp_path, capsys, index, name, change
):
    (tmp_path / "state").write_bytes(_perturbed(state, index, change))
    assert _verify(model, tmp_path / "state") == 1
    assert re.findall(r"(\w+) .* MISMATCH", capsys.readouterr().out) == [name]


@pytest.mark.parametrize(("index", "status"), [(25, 1), (690, 1), (-1, 2)])
def test_nan_never_passes(model, state, tmp_path, index, status):
    (tmp_path / "state").write_bytes(_perturbed(state, index, np.nan))
    assert _verify(model, tmp_path / "state") == status


def test_the_state_that_llmc_wrote_passes_and_a_perturbed_copy_fails(tmp_path):
    model, state = (machine.real_file(f"llmc/tiny_{name}.bin") for name in ("fp32", "debug_state"))
    assert _verify(model, state) == 0
    (tmp_path / "state").write_bytes(_perturbed(state.read_bytes(), -100, 0.01))
    assert _verify(model, tmp_path / "state") == 1


@pytest.mark.slow
@settings(max_examples=100)
@given(data=st.data())
def test_a_damaged_state_gives_a_mismatch_or_a_clean_error(model, state, data):
    at = data.draw(st.integers(0, 15) | st.integers(1024, 1103))  # the header, or the tokens
    flipped = state[:at] + bytes([state[at] ^ data.draw(st.integers(1, 255))]) + state[at + 1 :]
    cut = state[: data.draw(st.integers(0, len(state) - 1))]
    path = model.with_name("damaged")
    for raw, statuses in ((flipped, (1, 2)), (cut, (2,))):
        path.write_bytes(raw)
        assert _verify(model, path) in statuses


def test_a_state_needs_its_model(capsys):
    assert verify.main(["--state", "x"]) == 2
    assert "go together" in capsys.readouterr().err


@pytest.mark.slow
def test_both_of_llmcs_reference_series_are_met(capsys):
    assert verify.main(["--kernels", "auto"]) == 0
    assert "OK: all 20 losses" in capsys.readouterr().out


@pytest.mark.parametrize("error", [0.002, float("nan")])
def test_a_wrong_loss_exits_1(monkeypatch, capsys, error):
    monkeypatch.setattr(
        "gpt2.verify.our_losses", lambda s, _: [*s.losses[:-1], s.losses[-1] + error]
    )
    assert verify.main(["--kernels", "numpy"]) == 1
    assert "MISMATCH: 2 losses" in capsys.readouterr().out
