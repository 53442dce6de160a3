"""Writing text, beside `transformers.generate` with its cache and SDPA, and llama.cpp."""

import json
import shutil
import subprocess
import time
from functools import partial

import numpy as np
import pytest
import torch

from gpt2._backend.choice import select_backend
from gpt2._data.chat.answers import prompt_ids
from gpt2._formats.sources import open_model
from gpt2._inference.generation import generate
from gpt2._inference.loaded_model import LoadedModel
from gpt2._model.decoder import Decoder
from gpt2._model.model import Model
from gpt2.config import SampleConfig
from gpt2.exporting import export
from perf.measure import OURS, Result, backend, is_narrow, on_gpu, settle, torch_device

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
    assert error < (3e-2 if is_narrow() else 1e-4)

    def ours():
        config = SampleConfig(max_tokens=count, temperature=0.8, top_k=50)
        assert (
            len(list(generate(decoder, dict.fromkeys(range(batch), _PROMPT), config)))
            == batch * count
        )

    def theirs():
        ids = model.generate(
            prompts, attention_mask=torch.ones_like(prompts), max_new_tokens=count,
            do_sample=True, temperature=0.8, top_k=50,
        )  # fmt: skip
        assert ids.cpu().shape == (batch, len(_PROMPT) + count)

    result = Result(f"sample {preset}, {batch} x {count} tokens")
    race(result, {OURS: _timed(ours), "transformers": _timed(theirs)}, 3 if on_gpu() else 7)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_beside_llama_cpp(dtype, race, rehearsal, tmp_path):
    """`llama-bench` times only the model's passes. Our time includes drawing the tokens."""
    if rehearsal or on_gpu() or not shutil.which("llama-bench"):
        pytest.skip("needs llama.cpp's llama-bench, and a machine with no GPU")
    name = "HuggingFaceTB/SmolLM2-135M"
    (file,) = export(name, tmp_path / "model.gguf", format="gguf", dtype=dtype)
    source = open_model(name)
    model = Model(source.config, select_backend("cpu", dtype=dtype))
    model.parameters.load(source.weights())
    decoder, config = Decoder(model, 1, 128), SampleConfig(max_tokens=64, temperature=0.8, top_k=50)
    command = f"llama-bench -m {file} -p 0 -n 64 -r 1 -t {torch.get_num_threads()} -o json"

    def theirs():
        settle()
        printed = subprocess.run(command.split(), capture_output=True, check=True).stdout
        return json.loads(printed)[0]["avg_ns"] / 1e9

    def ours():
        assert len(list(generate(decoder, {0: _PROMPT[:1]}, config))) == 64

    result = Result(f"sample SmolLM2-135M in {dtype}, 64 tokens", tokens=64)
    race(result, {OURS: _timed(ours), "llama.cpp": theirs}, 5)


def _questions(count):
    """Of different lengths. Some get a short answer, and some one that reaches the limit."""
    forms = [
        "What is the capital of {}?",
        "Name one river in {}. Answer with its name alone.",
        "I am going to {} for a week in spring, with two children and a small budget. What should "
        "we see first, and why?",
        "Is {} in Europe? Say yes or no.",
    ]
    places = ["France", "Peru", "Japan", "Kenya", "Norway", "India", "Canada", "Egypt"]
    places += ["Brazil", "Spain", "China", "Chile", "Poland", "Ghana", "Nepal", "Italy"]
    return [form.format(place) for place in places for form in forms][:count]


@pytest.mark.parametrize("peer", ["one by one", "transformers"])
def test_answering_a_file(peer, race, rehearsal):
    """In fp32, greedily. All contenders must give the same answers."""
    transformers = pytest.importorskip("transformers")
    if rehearsal or on_gpu():
        pytest.skip("needs SmolLM2's weights, and a machine with no GPU")
    name, config = "HuggingFaceTB/SmolLM2-135M-Instruct", SampleConfig(max_tokens=64, temperature=0)
    ours = LoadedModel(name, dtype="float32")
    chats = [[{"role": "user", "content": question}] for question in _questions(64)]
    prompts = dict(enumerate(ours.chat_prompt(prompt_ids(ours.chat_format, x)) for x in chats))
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    expected = [answer.text for answer in ours.answers(prompts, config)]

    def in_batches_of(size):
        assert [answer.text for answer in ours.answers(prompts, config, size)] == expected

    def theirs(size):
        answers = []
        for start in range(0, len(prompts), size):
            rows = [prompts[number].ids for number in range(start, start + size)]
            longest = max(map(len, rows))
            ids = torch.tensor([[-1] * (longest - len(row)) + row for row in rows])
            written = model.generate(
                ids.clamp(min=0), attention_mask=ids >= 0, max_new_tokens=64, do_sample=False
            )
            answers += [ours.tokenizer.decode(row) for row in written[:, longest:].tolist()]
        assert [answer.partition("<|im_end|>")[0] for answer in answers] == expected

    contenders = {OURS: partial(in_batches_of, 64), "one by one": partial(in_batches_of, 1)}
    if peer == "transformers":
        del contenders["one by one"]
        contenders |= {f"transformers, {size} at once": partial(theirs, size) for size in (32, 64)}
    result = Result(f"answer 64 questions, beside {peer}")
    race(result, {label: _timed(work) for label, work in contenders.items()}, 3)
