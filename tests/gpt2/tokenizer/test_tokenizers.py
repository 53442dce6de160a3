"""Encoding and decoding, by each kind of tokenizer."""

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpt2._tokenizer.tokenizer_files import TokenizerFiles
from gpt2.errors import UserError
from tests.gpt2.builders import (
    write_tokenizer,
)
from tests.gpt2.tokenizer.builders import (
    LINES,
    ByteTokenizer,
    TextStream,
    encode_prompt,
    like_llama_2,
    open_tokenizer,
    trained_bpe,
)

pytestmark = pytest.mark.usefixtures("in_an_empty_folder", "empty_cache")


def test_byte_pairs_follow_the_merges():
    tokenizer = open_tokenizer(str(write_tokenizer(Path("words"))))
    assert tokenizer.encode("the the thé").tolist() == [257, 258, 32, 256, 195, 169]
    assert (tokenizer.vocab_size, tokenizer.end_of_text) == (260, 259)


@pytest.mark.parametrize(("merges", "ids"), [("th e\nt h\nĠ the\n", [257]), ("t h\n", [256, 101])])
def test_merges_out_of_the_order_of_the_vocabulary_are_followed(merges, ids):
    (write_tokenizer(Path("words")) / "merges.txt").write_text(merges, encoding="utf-8")
    assert open_tokenizer("words").encode("the").tolist() == ids


@pytest.mark.parametrize("merges", ["t h x\n", "q z\n"])
def test_merges_that_do_not_fit_the_vocabulary_are_refused(merges):
    (write_tokenizer(Path("words")) / "merges.txt").write_text(merges, encoding="utf-8")
    with pytest.raises(UserError, match=r"merges\.txt"):
        open_tokenizer("words").encode("the")


@pytest.mark.parametrize("special", [["<pad>", "<|endoftext|>"], ["<s>", "<pad>", "</s>", "<unk>"]])
def test_a_vocab_json_with_special_tokens_of_its_own_opens(special):
    (made := trained_bpe(special)).model.save(".")
    ours = open_tokenizer("vocab.json")
    assert ours.encode(LINES[0]).tolist() == made.encode(LINES[0]).ids
    assert ours.decode([ours.end_of_text]) in ("<|endoftext|>", "</s>")


def test_a_prompt_may_spell_out_its_end_and_start_tokens():
    trained_bpe().save("tokenizer.json")
    assert encode_prompt(open_tokenizer("tokenizer.json"), "the<|endoftext|>")[1:] == [0]
    like_llama_2().save("tokenizer.json")
    words = open_tokenizer("tokenizer.json")
    assert encode_prompt(words, "<s>the").count(*words.start_ids) == 1


def test_a_byte_fallback_tokenizer_streams_whole_characters():
    from tokenizers import Tokenizer, decoders, models

    vocab = {f"<0x{byte:02X}>": byte for byte in range(256)} | {"</s>": 256}
    made = Tokenizer(models.BPE(vocab, [], byte_fallback=True))
    made.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    made.save("tokenizer.json")
    ours = open_tokenizer("tokenizer.json")
    stream = TextStream(ours, ours.encode("吾輩は猫").tolist())
    assert "".join(map(stream.add, ours.encode("である。").tolist())) == "である。"


@given(st.text(st.characters(codec="utf-8", exclude_characters="\ufffd")), st.binary())
def test_characters_print_whole(text, junk):
    stream = TextStream(ByteTokenizer())
    assert [piece for byte in text.encode() if (piece := stream.add(byte))] == list(text)
    assert "".join(map(stream.add, junk)) + stream.rest() == junk.decode("utf-8", "replace")


@pytest.mark.parametrize("name", ["merges.txt", "chat_template.jinja"])
def test_a_file_that_is_not_utf_8_is_refused(name):
    files = TokenizerFiles("words", {**ByteTokenizer().files(), name: "café".encode("cp1252")})
    with pytest.raises(UserError, match=f"the {name} of words is not UTF-8 at byte 3"):
        _ = files.vocab_and_merges, files.chat_templates
