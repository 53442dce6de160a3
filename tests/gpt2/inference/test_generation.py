"""Drawing tokens, and `python -m gpt2.sample`."""

import io

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import kernels_ref
from gpt2 import sample
from gpt2._inference import generation
from gpt2._inference.generation import StopFilter, generate
from gpt2.config import SampleConfig
from gpt2.sampling import Sampler
from tests import oracle
from tests.gpt2.builders import BYTES, ON_CPU, ON_TRITON, SMALL, model_on, run, write_huggingface
from tests.internals import Decoder

GREEDY = SampleConfig(temperature=0, max_tokens=15)


@pytest.mark.parametrize(
    ("settings", "shares"),
    [
        (dict(temperature=1), [0.05, 0.6, 0.15, 0.2]),
        (dict(temperature=0.5, top_k=2), [0, 0.9, 0, 0.1]),
        (dict(temperature=1, top_k=9, top_p=0.79), [0, 0.75, 0, 0.25]),
        (dict(temperature=1, top_p=0.81), [0, 0.6 / 0.95, 0.15 / 0.95, 0.2 / 0.95]),
        (dict(temperature=1, top_k=2, top_p=0.7), [0, 1, 0, 0]),
        (dict(temperature=1e-320), [0, 1, 0, 0]),
    ],
)
def test_draws_follow_temperature_then_top_k_then_top_p(settings, shares):
    config, tokens = SampleConfig(**settings), np.zeros(1000, np.int32)
    logits, uniforms = np.log([[0.05, 0.6, 0.15, 0.2]] * 1000), np.arange(1, 1001) / 1000
    settings_3 = np.array([config.temperature, config.top_k, config.top_p])
    kernels_ref.draw_tokens(tokens, logits, uniforms, settings_3, vocab_size=4)
    counts = np.bincount(tokens, minlength=4)
    assert counts / 1000 == pytest.approx(shares, abs=0.002)
    assert (counts == 0).tolist() == [share == 0 for share in shares]


@pytest.mark.parametrize("prompt", [[5, 9, 2], list(range(7)), list(range(30))])
def test_greedy_text_is_the_oracles_also_past_the_window(prompt):
    model = model_on(("numpy", "float64"))
    weights, context, expected = oracle.leaves(model.parameters.weights()), prompt[-12:], []
    for _ in range(15):
        context = context[-6:] if len(context) > 12 else context
        logits = oracle.logits(weights, torch.tensor([context]), SMALL)
        expected.append(int(logits[0, -1].argmax()))
        context = [*context, expected[-1]]
    assert [token for _, token in generate(Decoder(model, 1, 12), {0: prompt}, GREEDY)] == expected


@pytest.mark.parametrize("kind", [ON_CPU[0], ON_TRITON[0]])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_both_backends_draw_alike_while_the_settings_change(kind):
    decoders = [Decoder(model_on(each), 2, 12) for each in (kind, ("numpy", "float64"))]
    for settings in (dict(temperature=2, top_p=0.8), dict(top_k=5), dict(temperature=0)):
        config = SampleConfig(max_tokens=2, **settings)
        ours, expected = (
            list(generate(decoder, {0: [1], 1: [4, 2, 8]}, config)) for decoder in decoders
        )
        assert ours == expected


def _rows(batch, **options):
    decoder, rows = Decoder(model_on(("numpy", "float64")), batch, 12), {}
    config = SampleConfig(temperature=2, max_tokens=40)
    for row, token in generate(
        decoder, dict.fromkeys(range(batch), (1, 2, 3, 4, 5, 6)), config, **options
    ):
        rows.setdefault(row, []).append(token)
    return rows


def test_a_sample_does_not_depend_on_its_neighbours():
    three = _rows(3)
    assert three[0] == _rows(1)[0] != three[1] == _rows(2)[1]


def test_ids_that_the_tokenizer_lacks_never_appear():
    assert max(_rows(1)[0]) >= 10 > max(_rows(1, vocab_size=10)[0])


@pytest.fixture
def model(tmp_path):
    return write_huggingface(tmp_path, model=BYTES)


def _printed(capsys, model, *flags):
    status = sample.main(["--kernels", "numpy", "--model", model, *map(str, flags)])
    printed = capsys.readouterr()
    return printed.out if status == 0 else (status, printed.err)


def test_the_command_prints_the_prompt_and_each_continuation(model, capsys):
    config = SampleConfig(max_tokens=60, num_samples=2, seed=3, top_p=0.9)
    first, second = Sampler(model, kernels="numpy").complete("Né ", config)
    flags = ["--prompt", "Né ", "--max-tokens", 60, "--num-samples", 2, "--top-p", 0.9]
    assert _printed(capsys, model, *flags, "--seed", 3) == f"Né {first}\n---\nNé {second}\n"
    assert first != second
    assert first not in _printed(capsys, model, *flags, "--seed", 4)


def test_a_sample_stops_at_the_end_of_a_text(model, monkeypatch):
    sampler, ids = Sampler(model, kernels="numpy"), iter([104, 105, 256, 33] * 2)
    monkeypatch.setattr(Decoder, "draw", lambda *_: np.array([next(ids)]))
    endless = SampleConfig(max_tokens=4, stop_at_end=False)
    assert sampler.complete("", endless) == ["hi<|endoftext|>!"]
    assert sampler.complete("", SampleConfig(max_tokens=4)) == ["hi"]


def test_each_sample_ends_alone_at_its_end_or_before_a_stop_string(model, monkeypatch):
    rows = [[*b"ab", 256, *b"cdefg"], [*b"x\n\nyzzzz"], [*b"1\n234EN\n"]]

    def scripted(decoder, prompts, config, ended, **_):
        for column in zip(*rows, strict=True):
            yield from ((row, token) for row, token in enumerate(column) if row not in ended)

    monkeypatch.setattr(generation, "generate", scripted)
    config = SampleConfig(max_tokens=8, num_samples=3, stop=["\n\n", "END"])
    assert Sampler(model, kernels="numpy").complete("", config) == ["ab", "x", "1\n234EN\n"]


@given(st.lists(st.text("ab", max_size=3)), st.lists(st.text("ab", min_size=1), max_size=2))
def test_a_stop_string_is_found_across_pieces(pieces, stops):
    cutter, whole = StopFilter(stops), "".join(pieces)
    passed = "".join(map(cutter.add, pieces)) + cutter.finish("")
    assert not any(stop in passed for stop in stops)
    assert passed == whole or whole.startswith(tuple(passed + stop for stop in stops))


def test_a_prompt_comes_from_a_file_or_from_standard_input(model, capsys, monkeypatch, tmp_path):
    expected = _printed(capsys, model, "--prompt", "Né\nici", "--max-tokens", 9)
    (path := tmp_path / "prompt.txt").write_bytes("Né\r\nici\r\n".encode("utf-8-sig"))
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO("Né\nici\n".encode())))
    for name in (path, "-"):
        assert _printed(capsys, model, "--prompt-file", name, "--max-tokens", 9) == expected
    path.write_bytes("Né".encode("utf-16"))
    assert "not in UTF-8" in _printed(capsys, model, "--prompt-file", path)[1]


def test_a_run_is_sampled_within_the_length_and_from_the_start_that_it_knows(tmp_path, monkeypatch):
    run(f"--steps 1 --out {tmp_path}")
    calls = []
    monkeypatch.setattr(generation, "generate", lambda *args, **_: calls.append(args) or [])
    Sampler(str(tmp_path), kernels="numpy").complete()
    ((decoder, prompt, _),) = calls
    assert (decoder.window, prompt) == (16, {0: [ord("\n")]})


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--top-p 0", "--top-p must be above 0"),
        ("--temperature -1", "--temperature must be"),
        ("--num-samples 5000", "--num-samples must be from 1 to 4,096"),
        ("--max-tokens -1", "--max-tokens must be"),
        ("--tokenizer byte --prompt z", "token id 122, beyond the model's vocabulary of 67"),
    ],
)
def test_bad_input_exits_2(tmp_path, capsys, flags, message):
    status, error = _printed(capsys, write_huggingface(tmp_path), *flags.split())
    assert status == 2
    assert message in error


def test_samples_that_cannot_fit_are_refused(model, capsys, monkeypatch):
    monkeypatch.setattr("gpt2._backend.hardware.free_host_bytes", lambda: 10**6)
    status, error = _printed(capsys, model, "--num-samples", 1000)
    assert status == 2
    assert "lower --num-samples" in error


@pytest.mark.slow
def test_greedy_text_from_gpt2_is_that_of_transformers(capsys):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    prompt = "In Tōkyō, 東京 is written with two characters. The first one"
    words = AutoTokenizer.from_pretrained("openai-community/gpt2")
    model = AutoModelForCausalLM.from_pretrained("openai-community/gpt2")
    ids = model.generate(**words(prompt, return_tensors="pt"), max_new_tokens=60, do_sample=False)
    expected = words.decode(ids[0], clean_up_tokenization_spaces=False)
    flags = ["--prompt", prompt, "--temperature", 0, "--max-tokens", 60]
    assert _printed(capsys, "gpt2", *flags) == expected + "\n"
