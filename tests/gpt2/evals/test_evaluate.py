"""`python -m gpt2.evaluate`, and HellaSwag during training."""

import json
import math
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from gpt2 import evaluate, llmc
from gpt2._evals import hellaswag
from gpt2.config import SampleConfig
from gpt2.errors import UserError
from gpt2.evaluation import _task_names, harness_model
from gpt2.sampling import Sampler
from tests import machine, oracle
from tests.gpt2.builders import (
    BYTES,
    ON_CPU,
    ON_NUMPY,
    ON_TRITON,
    SMALL_RUN,
    llmc_header,
    model_on,
    read_metrics,
    run,
    weights_of,
    write_huggingface,
    write_llmc,
    write_shard,
    write_tokenizer,
)
from tests.gpt2.data.builders import opener_of
from tests.gpt2.formats.builders import saved_model
from tests.gpt2.parallel.jobs import run_all
from tests.gpt2.tokenizer.builders import open_tokenizer
from tests.internals import ModelConfig, Scorer

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")

WORDS = ["a man", "runs", "sits down", "é", "opens the door slowly", "!"]
_RNG = np.random.default_rng(0)
EXAMPLES = [
    {
        "ctx": " ".join(_RNG.choice(WORDS, 3)),
        "endings": _RNG.permutation(WORDS)[:4].tolist(),
        "label": (int, str, float)[n % 3](n % 4),
    }
    for n in range(30)
]


def expected_score(weights, context, continuation, window=BYTES.context):
    tokens = torch.tensor([*context, *continuation][-window - 1 :])
    logits = oracle.logits(weights, tokens[None, :-1], BYTES)[0, -len(continuation) :]
    targets = tokens[-len(continuation) :]
    value = logits.log_softmax(-1)[range(len(targets)), targets].sum().item()
    return value, bool((logits.argmax(-1) == targets).all())


@pytest.fixture
def weights():
    return oracle.leaves(weights_of(write_huggingface(Path("model"), model=BYTES)))


def write_lines(name, records):
    Path(name).write_text("".join(json.dumps(record) + "\n" for record in records))


def results_of(flags, model="./model"):
    assert evaluate.main(f"--model {model} --kernels numpy --json out/a.json {flags}".split()) == 0
    return json.loads(Path("out/a.json").read_text())


@pytest.mark.parametrize("kind", [ON_NUMPY[0], ON_CPU[0], ON_TRITON[0]])
@pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")
def test_scores_are_the_oracles_at_any_length(kind, weights):
    likeliest = int(oracle.logits(weights, torch.tensor([[5, 6]]), BYTES)[0, -1].argmax())
    requests = [
        ([5, 6], [likeliest]),
        ([1], [2, 3]),
        (range(20), [7]),
        (range(99), [8, 9]),
        ([4], []),
    ]
    requests.append(([3], range(50)))
    scores = Scorer(model_on(kind, BYTES), BYTES.context, batch_tokens=80).score(requests)
    long = (
        expected_score(weights, [3], range(40))[0]
        + expected_score(weights, range(40), range(40, 50))[0]
    )
    expected = [
        *(expected_score(weights, *pair) for pair in requests[:4]),
        (0, True),
        (long, False),
    ]
    assert [score.greedy for score in scores] == [True, False, False, False, True, False]
    assert [score.log_probability for score in scores] == pytest.approx(
        [x for x, _ in expected], rel=1e-5
    )


def test_loss_and_perplexity_cover_every_token(weights, capsys):
    ids = np.random.default_rng(0).integers(0, 257, 50).tolist()
    write_shard(Path("a.bin"), ids)
    sums = [
        expected_score(weights, ids[at : at + 1], ids[at + 1 : at + 21])[0] for at in (0, 20, 40)
    ]
    found = results_of("--data a.bin --seq-len 20")["data"]
    assert (found["tokens"], found["loss"]) == (49, pytest.approx(-sum(sums) / 49, rel=1e-5))
    assert found["perplexity"] == pytest.approx(math.exp(found["loss"]))
    assert f"{found['loss']:.4f} +- {found['loss_stderr']:.4f}" in capsys.readouterr().out
    two = results_of("--data a.bin --seq-len 20 --limit 2")["data"]
    assert two["loss_stderr"] == pytest.approx(abs(sums[0] - sums[1]) / 40, rel=1e-3)


def test_hellaswag_follows_llmcs_rule_with_no_extra(weights, monkeypatch):
    monkeypatch.setitem(sys.modules, "lm_eval", None)
    write_lines("h.jsonl", EXAMPLES)
    right = np.zeros(2)
    for example in EXAMPLES[:25]:
        endings = [f" {ending}".encode() for ending in example["endings"]]
        sums = np.array([expected_score(weights, example["ctx"].encode(), x)[0] for x in endings])
        right += np.argmax([sums, sums / list(map(len, endings))], 1) == int(example["label"])
    found = results_of("--tasks hellaswag --task-data hellaswag=h.jsonl --limit 25")["hellaswag"]
    assert [found["acc"], found["acc_norm"]] == (right / 25).tolist()
    assert found["acc_stderr"] == pytest.approx(math.sqrt(found["acc"] * (1 - found["acc"]) / 24))


def test_llmcs_hellaswag_file_is_read_and_a_cut_one_refused():
    runs = [[11, 12, 13], [1], [2, 3], [4], [5, 6]]
    body = [65535, 38, 0, 2, 4, *(value for run_ in runs for value in (len(run_), *run_))]
    raw = llmc_header(20240522, 1, 2, 38) + np.array(body * 2, "<u2").tobytes()
    with opener_of(open_tokenizer("gpt2"), 50257) as opener:
        Path("h.bin").write_bytes(raw)
        example = hellaswag.load("h.bin", opener, open_tokenizer("gpt2"))[1]
        assert (example.label, [x.tolist() for x in (example.context, *example.endings)]) == (
            2,
            runs,
        )
        for size in (500, *range(1024, len(raw))):
            Path("h.bin").write_bytes(raw[:size])
            with pytest.raises(UserError, match="cut off"):
                hellaswag.load("h.bin", opener, open_tokenizer("gpt2"))


def test_training_scores_hellaswag_as_the_command_does():
    write_lines("h.jsonl", EXAMPLES)
    assert run("--steps 4 --val-every 2 --hellaswag --hellaswag-data h.jsonl --out a") == 0
    scores = read_metrics(Path("a"), "hellaswag")
    assert list(scores) == [2, 4]
    assert scores[4] == results_of("--task-data hellaswag=h.jsonl", "a")["hellaswag"]["acc_norm"]


def test_llmcs_flag_for_hellaswag_logs_it(weights, monkeypatch):
    write_lines("h.jsonl", EXAMPLES)
    monkeypatch.setattr("gpt2._cli.llmc_flags._HELLASWAG", "h.jsonl")
    write_llmc(Path("m.bin"), model=BYTES)
    write_shard(Path("a.bin"), range(99))
    assert llmc.main("-e m.bin -i a.bin -j a.bin -b 1 -t 8 -x 1 -s 0 -h 1 -o log".split()) == 0
    accuracy = read_metrics(Path("log"), "hellaswag")[1]
    assert Path("log/main.log").read_text().endswith(f"s:1 eval:{accuracy:.4f}\n")


@pytest.mark.slow
def test_ranks_share_hellaswag():
    write_lines("h.jsonl", EXAMPLES)
    flags = (
        f"{SMALL_RUN} --steps 3 --total-batch-size 64 --hellaswag --hellaswag-data h.jsonl --out"
    )
    layouts = {"data": "", "tensor": "--tensor-parallel 2", "pipeline": "--pipeline-parallel 2"}
    run_all(2, *(f"{flags} {name} {layout}" for name, layout in layouts.items()))
    run(f"{flags} alone", base="")
    for name in layouts:
        assert read_metrics(Path(name), "hellaswag") == read_metrics(Path("alone"), "hellaswag")


def test_forges_tasks_and_their_old_names():
    names = _task_names(["piqa,hendrycksTest-sociology", "forge"])
    assert names[:3] == ["piqa", "mmlu_sociology", "sciq"]
    assert len(names) == 10


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "nothing to evaluate on"),
        ("--task-data piqa", "expected NAME=PATH"),
        ("--tasks hellaswag --task-data piqa=a", "not among --tasks"),
        ("--task-data hellaswag=missing", "cannot read missing"),
        ("--task-data hellaswag=test.jsonl", 'line 1 of test.jsonl has no "label"'),
        ("--data test.jsonl --text-field ctx --limit 0", "--limit must be"),
        ("--data test.jsonl --seq-len 41", "--seq-len must be from 1 to 40"),
    ],
)
def test_bad_input_exits_2(weights, capsys, flags, message):
    write_lines("test.jsonl", [EXAMPLES[0] | {"label": ""}])
    assert evaluate.main(f"--model ./model --kernels numpy {flags}".split()) == 2
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_the_harness_gets_its_three_kinds_of_answer(weights):
    pytest.importorskip("lm_eval")
    sampler = Sampler("./model", kernels="numpy")
    model = harness_model("./model", kernels="numpy")

    def ask(method, *args):
        return method([SimpleNamespace(args=args)])[0]

    value, greedy = expected_score(weights, b"Q: a", b" b")
    assert ask(model.loglikelihood, "Q: a ", "b") == (pytest.approx(value, rel=1e-5), greedy)
    whole = expected_score(weights, [256], b"some text")[0]
    assert ask(model.loglikelihood_rolling, "some text") == pytest.approx(whole, rel=1e-5)
    (text,) = sampler.complete("Q:", SampleConfig(temperature=0, max_tokens=30))
    assert ask(model.generate_until, "Q:", {"until": ["never"], "max_gen_toks": 30}) == text
    stop = next(character for character in text if character != text[0])
    assert ask(model.generate_until, "Q:", {"until": stop}) == text[: text.index(stop)]


@pytest.mark.slow
@pytest.mark.exhaustive
def test_forges_ten_tasks_run_from_local_files(capsys):
    import pyarrow.parquet

    write_huggingface(Path("model"), model=ModelConfig(**vars(BYTES) | {"context": 300}))
    choices = {"choices": {"text": WORDS[:4], "label": list("ABCD")}, "answerKey": "B"}
    record = {"question": "Why?", "question_stem": "Why", "goal": "Go", "sol1": "a", "sol2": "b"}
    record |= {f"distractor{n}": WORDS[n] for n in (1, 2, 3)} | choices
    record |= {"label": 1, "support": "", "correct_answer": "so"}
    write_lines("all.jsonl", [record] * 3)
    mmlu = [{"question": "Why?", "choices": WORDS[:4], "answer": n} for n in range(4)]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(mmlu), "mmlu.parquet")
    files = [
        f"{n}={'mmlu.parquet' if 'mmlu' in n else 'all.jsonl'}" for n in _task_names(["forge"])
    ]
    found = results_of(f"--tasks forge hendrycksTest-sociology --task-data {' '.join(files)}")
    assert found.keys() == set(_task_names(["forge"]))
    assert found["mmlu_sociology"]["acc"] == 0.25
    printed = capsys.readouterr()
    assert "not comparable" in printed.err
    assert re.search(r"mmlu_sociology +acc +0.2500 \+- 0.2500", printed.out)
    assert evaluate.main("--model ./model --kernels numpy --tasks piqaa".split()) == 2
    assert "no task piqaa; try piqa" in capsys.readouterr().err


@pytest.mark.slow
def test_gpt2_scores_on_the_first_100_of_piqa_as_through_transformers():
    found = results_of(
        f"--task-data piqa={machine.real_file('piqa/valid.jsonl')} --limit 100", "gpt2"
    )
    assert (found["piqa"]["acc"], found["piqa"]["acc_norm"]) == pytest.approx((0.60, 0.63))


@pytest.mark.slow
def test_the_harness_scores_a_merged_continuation_and_heeds_its_options():
    pytest.importorskip("lm_eval")
    saved_model(260)
    write_tokenizer(Path("model"))
    model = harness_model("./model", kernels="numpy")

    def ask(method, *args):
        return method([SimpleNamespace(args=args)])[0]

    assert ask(model.loglikelihood, "th", "e")[0] < -0.1
    greedy = ask(model.generate_until, "a", {"max_gen_toks": 9})
    assert ask(model.generate_until, "a", {"max_tokens": 9}) == greedy
    assert ask(model.generate_until, "a", {"max_tokens": 9, "temperature": 9.0}) != greedy
