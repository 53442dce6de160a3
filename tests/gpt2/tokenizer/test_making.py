"""`python -m gpt2.tokenizer`."""

from pathlib import Path

import numpy as np
import pytest

from gpt2 import export, tokenizer
from gpt2.errors import UserError
from tests.gpt2.builders import run
from tests.gpt2.data.builders import tokens_of, write
from tests.gpt2.tokenizer.builders import (
    LINES,
    TEXT,
    open_tokenizer,
)

pytestmark = pytest.mark.usefixtures("in_an_empty_folder", "empty_cache")


def test_a_trained_tokenizer_works_here_in_an_export_and_in_transformers(capsys):
    from transformers import AutoTokenizer

    write("a.csv", "id,text\n" + "".join(f'zzzz,"{line}"\n' for line in LINES))
    assert tokenizer.main("a.csv --vocab-size 290 --out words".split()) == 0
    ours = open_tokenizer("words")
    assert ours.vocab_size == 290
    assert len(ours.encode("zzzz")) == 4
    assert len(ours.encode(LINES[0])) < len(LINES[0]) / 2
    assert ours.decode(ours.encode(TEXT)) == TEXT
    assert run("--data a.csv --tokenizer words --steps 1 --out run") == 0
    assert export.main("--model run --out hf".split()) == 0
    for folder in ("words", "hf"):
        assert AutoTokenizer.from_pretrained(folder).encode(TEXT) == ours.encode(TEXT).tolist()
    assert tokenizer.main("a.csv --vocab-size 290 --out words".split()) == 2
    assert tokenizer.main("a.csv --vocab-size 9000 --out more".split()) == 0
    assert "too few different words" in capsys.readouterr().err


def test_a_character_vocabulary_is_nanogpts():
    from transformers import AutoTokenizer

    write("input.txt", text := "\n".join(LINES))
    assert tokenizer.main("input.txt --characters --out chars".split()) == 0
    characters, ours = sorted(set(text)), open_tokenizer("chars")
    ids = list(map(characters.index, text))
    assert tokens_of("input.txt", tokenizer=ours) == ids
    assert ours.decode(ids) == text
    assert AutoTokenizer.from_pretrained("chars").encode(text) == ids
    assert ours.end_of_text == len(characters)
    assert ours.cuts is not None
    with pytest.raises(UserError, match="no token for 'Q'"):
        ours.encode("the Q")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("a.txt", "either --vocab-size or --characters"),
        ("a.txt --vocab-size 200", "from 257"),
        ("empty.txt --vocab-size 300", "holds no text"),
        ("a.npy --characters", "made from files of text"),
        ("a.jsonl --vocab-size 300", "line 1 of a.jsonl is not JSON"),
    ],
)
def test_a_tokenizer_that_cannot_be_made_leaves_nothing(flags, message, capsys):
    for name, content in {"a.txt": "words", "empty.txt": "", "a.jsonl": "{oops"}.items():
        write(name, content)
    np.save("a.npy", [1, 2])
    assert tokenizer.main(f"{flags} --out words".split()) == 2
    assert message in capsys.readouterr().err
    assert not Path("words").exists()
