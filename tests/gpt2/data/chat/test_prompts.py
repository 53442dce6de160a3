"""An example is the prompt exactly as inference builds it, followed by the answer.

The templates are our own, each with a habit of a real family's. transformers is the oracle.
"""

import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpt2._data.chat.answers import prompt_ids
from gpt2._data.chat.chat_format import ChatFormat, with_fixed_template
from gpt2._data.chat.example_files import ExampleReader
from gpt2.chatting import Chat
from gpt2.errors import UserError
from gpt2.exporting import export
from tests.gpt2.builders import run
from tests.gpt2.data.builders import opener_of
from tests.gpt2.data.chat.builders import marked_examples
from tests.gpt2.inference.builders import CHATML, saved_llama, write_records
from tests.gpt2.tokenizer.builders import LINES, like_llama_2, open_tokenizer, trained_bpe

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")


def _template(turn, opening, before=""):
    loop = "{% for m in messages %}" + turn + "{% endfor %}"
    return before + loop + "{% if add_generation_prompt %}" + opening + "{% endif %}"


_CUT = "m.content.split('</think>')[-1]"
_TAKE_TURNS = "{% if loop.previtem and loop.previtem.role == m.role %}"
_TAKE_TURNS += "{{ raise_exception('speakers must take turns') }}{% endif %}"
TEMPLATES = {
    "a header that ends in two line ends": _template(
        "<h>{{ m.role }}</h>\n\n{{ m.content | trim }}</s>", "<h>assistant</h>\n\n", "<s>"
    ),
    "the system message in the last question": _template(
        "{% if m.role == 'user' %}<h> {{ messages[0].content ~ '\n' if loop.last and "
        "messages[0].role == 'system' else '' }}{{ m.content }}</h>"
        "{% elif m.role == 'assistant' %} {{ m.content | trim }}</s>{% endif %}",
        "",
        "<s>",
    ),
    "reasoning only in the last answer": _template(
        f"<h>{{{{ m.role }}}}:{{{{ m.content if loop.last else {_CUT} }}}}</s>", "<h>assistant:"
    ),
    "a prompt that opens the reasoning": _template(
        f"<h>{{{{ m.role }}}}:{{{{ {_CUT} }}}}</s>", "<h>assistant:<think>\n"
    ),
    "speakers that take turns": _template(
        _TAKE_TURNS + "<h>{{ m.role }}\n{{ m.content | trim }}</s>{{ '\n' }}", "<h>assistant\n"
    ),
    "a prompt that ends in a space": _template(
        "{{ m.role }}: {{ m.content }}{{ '</s>' if m.role == 'assistant' else '\n' }}",
        "assistant: ",
    ),
}


def _saved_tokenizer(template, is_sentencepiece=False):
    from tokenizers import decoders, pre_tokenizers, trainers
    from transformers import PreTrainedTokenizerFast

    made = like_llama_2() if is_sentencepiece else trained_bpe()
    if is_sentencepiece:
        made.normalizer = None
        made.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        made.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
    else:  # with a token for two line ends, which splits if a word follows
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False)
        made.train_from_iterator([f"{line}\n\n" for line in LINES], trainer)
    made.add_special_tokens(["<s>", "</s>", "<h>", "</h>"])
    named = dict(bos_token="<s>", eos_token="</s>", chat_template=template)
    theirs = PreTrainedTokenizerFast(tokenizer_object=made, **named)
    theirs.save_pretrained("words")
    return theirs


def _read(records, are_pairs=False, **sizes):
    with opener_of() as opener:
        reader = ExampleReader(opener, open_tokenizer("./words"), are_pairs, **sizes)
        return reader.read([write_records(records)]).training


def _chat(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": x} for n, x in enumerate(texts)]


def _answers_in(examples):
    """Each scored stretch's ids, by the ids that come before it."""
    found = {}
    for example in examples:
        marks = "".join(map(str, example.is_scored.astype(int)))
        for stretch in re.finditer("1+", marks):
            start, stop = stretch.span()
            found[tuple(example.ids[:start].tolist())] = example.ids[start:stop].tolist()
    return found


_texts = st.lists(st.sampled_from(["the", "otter", "7", "東京", ".", "\nmill"]), min_size=1)
_texts = _texts.map(" ".join).map(str.strip)
_exchanges = st.lists(st.tuples(_texts, st.none() | _texts, _texts), min_size=1, max_size=3)


@pytest.mark.parametrize("is_sentencepiece", [False, True])
@pytest.mark.parametrize("name", TEMPLATES)
def test_each_answer_follows_the_prompt_that_transformers_builds(name, is_sentencepiece):
    theirs = _saved_tokenizer(TEMPLATES[name], is_sentencepiece)
    ours = ChatFormat(open_tokenizer("./words"))

    @settings(max_examples=8)
    @given(system=st.none() | _texts, exchanges=_exchanges, are_pairs=st.booleans())
    def check(system, exchanges, are_pairs):
        messages = [{"role": "system", "content": system}] if system else []
        for question, reasoning, answer in exchanges:
            messages += _chat(question, f"<think>{reasoning}</think>" * bool(reasoning) + answer)
        answers = [n for n, message in enumerate(messages) if message["role"] == "assistant"]
        record = {"messages": messages}
        if are_pairs:
            record, answers = record | {"rejected_response": "no"}, answers[-1:]
        found = _answers_in(_read([record], are_pairs))
        assert len(found) == len(answers)
        for index in answers:
            asked = theirs.apply_chat_template(messages[:index], add_generation_prompt=True)
            assert prompt_ids(ours, messages[:index]) == asked["input_ids"]
            written = theirs.decode(found[tuple(asked["input_ids"])]).strip()
            wanted = f"{messages[index]['content']}</s>"
            assert written == (wanted.removeprefix("<think>") if "opens" in name else wanted)

    check()


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_pair_that_has_been_through_the_template_is_not_wrapped_again(name):
    theirs = _saved_tokenizer(TEMPLATES[name])
    prompt = theirs.apply_chat_template(_chat("otter"), add_generation_prompt=True, tokenize=False)
    expected = _answers_in(_read([{"prompt": "otter", "completion": "mill"}]))
    for text in (prompt, prompt.removeprefix("<s>").rstrip()):
        assert _answers_in(_read([{"prompt": text, "completion": "mill</s>\n"}])) == expected


def test_chats_that_part_early_are_compared_on_the_answers_that_differ():
    theirs = _saved_tokenizer(TEMPLATES["reasoning only in the last answer"])
    chosen, rejected = (_chat("a", f"<think>b</think>{x}", "c", "d") for x in ("yes", "no"))
    (pair,) = _read([{"chosen": chosen, "rejected": rejected}], are_pairs=True)
    answers = [theirs.decode(side.ids[side.is_scored]) for side in pair.sides]
    assert answers == ["<think>b</think>yes</s>", "<think>b</think>no</s>"]


def test_a_few_chats_that_the_template_refuses_are_left_out_and_counted(caplog):
    _saved_tokenizer(TEMPLATES["speakers that take turns"])
    good, bad = {"messages": _chat("a", "b")}, {"messages": _chat("a") + _chat("a", "b")}
    assert len(_read([good] * 10 + [bad])) == 10
    assert "speakers must take turns: 1 of 11 records, first at line 11" in caplog.text
    with pytest.raises(UserError, match=r"line 2 of .* speakers must take turns"):
        _read([good, bad])


def test_all_that_fits_the_context_is_learnt_and_losing_much_is_an_error(caplog):
    _saved_tokenizer(TEMPLATES["speakers that take turns"])
    long = "mill " * 2200
    assert _read([{"messages": _chat(long, "b")}], context=4096)[0].seq_len > 2200
    (start,) = _read([{"messages": _chat("a", "b", long, "c")}], context=99)
    assert start.is_scored.sum() == 2 and "the rest of each chat" in caplog.text
    records = [{"messages": _chat(question, "b")} for question in ("a", long)]
    with pytest.raises(UserError, match=r"--seq-len 22\d\d for line 2 .* --seq-len 99 goes on"):
        _read(records, context=99)
    assert len(_read(records, seq_len=99)) == 1


def test_a_system_message_may_be_a_list_of_parts():
    record = {"system": [{"type": "text", "text": "Be brief"}], "messages": _chat("a", "b")}
    assert marked_examples(write_records([record]))[0].startswith("### System:\nBe brief\n")


def test_a_run_and_its_export_keep_one_date_and_every_template():
    from transformers import AutoTokenizer

    dated = "{{ strftime_now('%d %b %Y') }}" + CHATML
    saved_llama({"default": dated, "tool_use": "{{ tools[0].function.name }} " + dated})
    tools = [{"type": "function", "function": {"name": "tide"}}]
    data = write_records([{"messages": _chat("a", "b"), "tools": tools}])
    fixed = with_fixed_template(open_tokenizer("./model"))
    with opener_of() as opener:
        (example,) = ExampleReader(opener, fixed).read([data]).training
    assert fixed.decode(example.ids.tolist()).startswith("tide 26 Jul 2024<|im_start|>user")

    assert run(f"--data {data} --steps 1 --out run", base="--model ./model --kernels numpy") == 0
    export(Path("run"), "hf")
    theirs = AutoTokenizer.from_pretrained("hf")
    assert theirs.apply_chat_template(_chat("a"), tools, tokenize=False).startswith("tide 26 Jul")
    asked = theirs.apply_chat_template(_chat("a"), add_generation_prompt=True)["input_ids"]
    assert theirs.decode(asked).startswith("26 Jul 2024")
    assert prompt_ids(Chat("./run", kernels="numpy")._model.chat_format, _chat("a")) == asked
