"""Reading examples as a run does."""

from gpt2._data.chat.example_files import ExampleReader
from gpt2._data.chat.record_files import kind_of
from tests.gpt2.data.builders import opener_of
from tests.gpt2.tokenizer.builders import open_tokenizer


def marked_examples(name, tokenizer="byte", **reading):
    """Each example as text, with its scored parts in brackets."""
    opened = open_tokenizer(tokenizer)
    with opener_of(**reading) as opener:
        assert kind_of([name], opener) == "examples"
        examples = ExampleReader(opener, opened).read([name]).training
    texts = []
    for example in examples:
        pieces = [opened.decode([token]) for token in example.ids.tolist()]
        marked = [f"[{x}]" if on else x for x, on in zip(pieces, example.is_scored, strict=True)]
        texts.append("".join(marked).replace("][", ""))
    return texts
