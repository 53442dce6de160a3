"""A tokenizer that transformers opens gives the same ids here, and so does its export."""

import shutil

import pytest

from gpt2.errors import UserError
from gpt2.exporting import export as export_api
from tests.gpt2.builders import run
from tests.gpt2.data.builders import tokens_of, write
from tests.gpt2.formats.builders import open_model, saved_model, update_json
from tests.gpt2.tokenizer.builders import (
    TEXT,
    encode_prompt,
    open_tokenizer,
    trained_bpe,
)
from tests.internals import token_stream

pytestmark = pytest.mark.usefixtures("in_an_empty_folder", "empty_cache")
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"


def _pair(**config):
    trained_bpe().model.save("model")
    update_json("tokenizer_config.json", tokenizer_class="GPT2Tokenizer", **config)


def _whole(made, **config):
    made.save("model/tokenizer.json")
    update_json("tokenizer_config.json", **dict(tokenizer_class="PreTrainedTokenizerFast") | config)


def saved_by_version_5():
    from transformers import PreTrainedTokenizerFast

    theirs = PreTrainedTokenizerFast(tokenizer_object=trained_bpe(), eos_token="<|endoftext|>")
    theirs.add_special_tokens({"pad_token": "<pad>", "extra_special_tokens": ["<|ask|>"]})
    theirs.add_tokens(["new word"])
    theirs.chat_template = TEMPLATE
    theirs.save_pretrained("model")


def with_the_side_files_of_version_4():
    _pair(chat_template=TEMPLATE)
    size = trained_bpe().get_vocab_size()
    update_json("added_tokens.json", **{"<|ask|>": size + 1, "<pad>": size, "new word": size + 2})
    update_json("special_tokens_map.json", pad_token="<pad>", additional_special_tokens=["<|ask|>"])


def with_tokens_in_its_config_alone():
    entry = dict(content="<|reply|>", rstrip=True, lstrip=False, normalized=False, special=True)
    _pair(added_tokens_decoder={str(trained_bpe().get_vocab_size()): entry}, pad_token="<pad>")


def with_a_prefix_space_and_a_start_token():
    _pair(add_prefix_space=True, add_bos_token=True, bos_token="<|endoftext|>")


def like_llama():
    from tokenizers import processors

    made = trained_bpe(("<s>", "</s>", "<pad>"), like_llama=True)
    made.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    _whole(made, eos_token="</s>", bos_token="<s>")


WAYS = [
    saved_by_version_5,
    with_the_side_files_of_version_4,
    with_tokens_in_its_config_alone,
    with_a_prefix_space_and_a_start_token,
    like_llama,
]


@pytest.mark.parametrize("save", WAYS)
def test_a_tokenizer_gives_its_ids_here_and_after_a_run_and_an_export(save, monkeypatch):
    from transformers import AutoTokenizer

    saved_model()
    save()
    theirs, ours = AutoTokenizer.from_pretrained("model"), open_model("./model").tokenizer
    assert encode_prompt(ours, TEXT) == theirs.encode(TEXT)
    monkeypatch.setattr(token_stream, "CHUNK_CHARACTERS", 1)
    assert tokens_of(write("a.txt", TEXT * 20), tokenizer=ours) == theirs.encode(TEXT * 20)

    flags = "--kernels numpy --seq-len 16 --steps 1 --sample-tokens 3"
    assert run(f"--model ./model --data a.txt {flags} --out run", "") == 0
    shutil.rmtree("model")
    export_api("run", "again")
    again = AutoTokenizer.from_pretrained("again")
    assert dict(again(TEXT)).keys() == {"input_ids", "attention_mask"}
    assert again.encode(TEXT) == theirs.encode(TEXT)
    assert encode_prompt(open_model("./again").tokenizer, TEXT) == theirs.encode(TEXT)
    for key in ("chat_template", "pad_token", "eos_token"):
        assert getattr(again, key) == getattr(theirs, key)


def test_a_start_token_opens_each_document_and_no_export_ends_a_prompt():
    from tokenizers import processors
    from transformers import AutoTokenizer

    saved_model()
    made, marks = trained_bpe(("<s>", "</s>"), like_llama=True), [("<s>", 0), ("</s>", 1)]
    made.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=marks)
    made.save("model/tokenizer.json")  # with no config to name its class
    the = made.encode("the", add_special_tokens=False).ids
    paths = write("a.jsonl", '{"text": "the"}\n' * 2), write("b.txt", "the")
    assert tokens_of(*paths, tokenizer=open_tokenizer("./model")) == [0, *the, 1] * 2 + [0, *the]
    export_api("./model", "again")
    assert AutoTokenizer.from_pretrained("again").encode("the") == [0, *the]
    with pytest.raises(UserError, match="SentencePiece and WordPiece"):
        export_api("./model", "a.bin", format="llmc")
