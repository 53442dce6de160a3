"""New tokens, and tokens whose rows LoRA trains because pretraining never did."""

import dataclasses

import numpy as np
import pytest
import torch

from gpt2._model.lora import Lora
from gpt2.config import TrainConfig
from gpt2.exporting import export
from tests.compare import assert_close
from tests.gpt2.builders import (
    MODERN,
    ON_CPU,
    ON_NUMPY,
    ON_TRITON,
    SMALL,
    gradients_of,
    lively_weights,
    model_on,
    random_rows,
    run,
    weights_of,
)
from tests.gpt2.formats.builders import logits_of, logits_of_source, open_model
from tests.gpt2.inference.builders import kite_answers, saved_llama, write_records
from tests.internals import Batch, parameter_groups

pytestmark = [
    pytest.mark.usefixtures("in_an_empty_folder"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning:triton", "ignore::UserWarning:peft"),
]
_TUNE = "--kernels numpy --model ./model --sample-every 0 --steps 3 --lr 0.01 --out run"


@pytest.mark.parametrize("config", [SMALL, dataclasses.replace(MODERN, tied_head=False)])
@pytest.mark.parametrize("kind", [ON_NUMPY[0], *ON_CPU, *ON_TRITON])
def test_the_rows_have_the_gradients_of_those_rows_of_the_merged_model(kind, config):
    lora = Lora(2, 2, frozenset({"h.0.attn.c_proj"}), tokens=(0, 5, 6, 7, 66))
    rows = random_rows(4, 11) % 12 * 6 % 67
    batch = Batch.of_rows(rows).with_dropout(0, 1, 0)
    groups = parameter_groups(TrainConfig(lora_rank=2))
    adapted = model_on(kind, config, groups=groups, lora=lora, dropout=0.25)
    whole = model_on(
        ON_NUMPY[0].values[0], config, lora.merged(lively_weights, config), dropout=0.25
    )
    losses, gradients = gradients_of(adapted, batch, passes=2)
    expected_losses, expected = gradients_of(whole, batch)

    dtype = "float32" if kind[1] == "float64" else kind[1]  # merging is in fp32
    assert_close(losses, expected_losses, dtype, slack=4)
    assert_close(logits_of(adapted, rows), logits_of(whole, rows), dtype, slack=4)
    for name in ("wte",) if config.tied_head else ("wte", "lm_head"):
        wanted = expected[f"{name}.weight"][list(lora.tokens)]
        assert_close(gradients[f"{name}.lora_rows"], wanted, dtype, slack=4)


def _with_a_new_token(**options):
    _, words = saved_llama(**options)
    words.add_tokens(["<tide>"])
    words.save_pretrained("longer")
    write_records([{"prompt": f"q{n}", "completion": "<tide> mill"} for n in range(20)])
    return len(words)


@pytest.mark.parametrize("flags", ["", "--lora-rank 2", "--freeze h.0"])
def test_an_added_token_gets_a_row_which_is_trained_and_kept(flags, capsys):
    size = _with_a_new_token()
    assert run(f"--data data.jsonl --tokenizer ./longer {flags}", base=_TUNE) == 0
    assert "The model gets new rows for <tide>." in capsys.readouterr().err
    assert run("--resume --steps 4 --out run", base="") == 0
    before, after = weights_of("./model"), weights_of("./run")
    for name in ("wte.weight", "lm_head.weight"):
        assert len(after[name]) == size
        assert np.abs(after[name][-1] - before[name].mean(0)).max() > 0.005
        assert np.array_equal(after[name][:-1], before[name]) == ("lora" in flags)


def test_a_token_that_only_pads_needs_no_row():
    _, words = saved_llama()
    words.add_special_tokens({"pad_token": "<pad>"})
    words.save_pretrained("model")
    assert run(f"--data {kite_answers()}", base=_TUNE) == 0
    assert open_model("./run").config.vocab_size == len(words) - 1


@pytest.mark.parametrize("tied", [False, True])
def test_peft_loads_the_rows_and_so_do_we(tied, caplog):
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    size = _with_a_new_token(spare_tokens=3, tied=tied)
    assert run("--data data.jsonl --tokenizer ./longer --lora-rank 2", base=_TUNE) == 0
    export("./run", "adapters", format="peft")
    assert f"resize_token_embeddings({size})" in caplog.text
    ids = np.array([[size - 3, 5, size - 1, size - 2, 9]], np.int32)
    expected = logits_of_source(open_model("./run"), ids)
    assert_close(logits_of_source(open_model("./adapters"), ids), expected, "float32", slack=4)

    base = AutoModelForCausalLM.from_pretrained("model")
    base.resize_token_embeddings(size)
    theirs = PeftModel.from_pretrained(base, "adapters")(torch.tensor(ids).long()).logits
    assert_close(theirs.detach(), expected, "float32", slack=4)


def test_trained_rows_are_left_alone_and_frozen_untrained_ones_are_named(capsys):
    saved_llama()
    assert run(f"--data {kite_answers()} --lora-rank 2", base=_TUNE) == 0
    assert open_model("./run").lora.tokens == ()
    saved_llama(spare_tokens=3)
    assert run("--data data.jsonl --freeze lm_head --overwrite", base=_TUNE) == 0
    assert "<|im_end|> were never trained, and --freeze keeps them" in capsys.readouterr().err


def test_rows_of_text_that_a_template_has_written_show_their_tokens_too():
    saved_llama(spare_tokens=3)
    write_records([{"text": f"<|im_start|>{n} the otter<|im_end|>"} for n in range(99)], "t.jsonl")
    assert run("--data t.jsonl --lora-rank 2 --seq-len 16", base=_TUNE) == 0
    assert len(open_model("./run").lora.tokens) == 2
