"""Writing text, beside `transformers.generate` with its cache and SDPA."""

import time

import numpy as np
import pytest
import torch

from gpt2._formats.sources import open_model
from gpt2._inference.generation import generate
from gpt2._model.decoder import Decoder
from gpt2._model.model import Model
from gpt2.config import SampleConfig
from gpt2.exporting import export
from perf.measure import OURS, Result, backend, on_gpu, settle, torch_device

_PROMPT = list(range(100, 116))


def _timed(work):
    def one_round():
        settle()
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    work()
    return one_round


@pytest.fixture(scope="module")
def models(request, tmp_path_factory):
    """The same random weights on both sides, so that nothing is downloaded."""
    transformers = pytest.importorskip("transformers")
    preset = "tiny" if request.config.getoption("rehearse") else "d12"
    (folder,) = export(preset, tmp_path_factory.mktemp("model"), tokenizer="none")
    source = open_model(str(folder))
    ours = Model(source.config, backend())
    ours.parameters.load(source.weights())
    theirs = transformers.GPT2LMHeadModel.from_pretrained(folder, dtype=backend().dtype)
    return preset, ours, theirs.to(torch_device())


@pytest.mark.parametrize("batch", [1, 8])
def test_sampling(batch, models, race, rehearsal):
    preset, ours, model = models
    count = 4 if rehearsal else 64
    decoder = Decoder(ours, batch, 128)
    prompts = torch.tensor([_PROMPT] * batch, device=torch_device())
    decoder.start(np.array([_PROMPT] * batch))
    expected = model(prompts).logits[:, -1].detach().float().cpu().numpy()
    error = np.linalg.norm(decoder.logits() - expected) / np.linalg.norm(expected)
    assert error < (3e-2 if on_gpu() else 1e-4)

    def ours():
        config = SampleConfig(max_tokens=count, temperature=0.8, top_k=50)
        assert len(list(generate(decoder, _PROMPT, config))) == batch * count

    def theirs():
        ids = model.generate(
            prompts, attention_mask=torch.ones_like(prompts), max_new_tokens=count,
            do_sample=True, temperature=0.8, top_k=50,
        )  # fmt: skip
        assert ids.cpu().shape == (batch, len(_PROMPT) + count)

    result = Result(f"sample {preset}, {batch} x {count} tokens")
    race(result, {OURS: _timed(ours), "transformers": _timed(theirs)}, 3 if on_gpu() else 7)
