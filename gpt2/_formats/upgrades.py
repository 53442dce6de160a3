"""Upgrading what earlier releases stored, so that the rest of the code knows only today's format.

An old run resumes by today's rules for reading data. Those may give other tokens than it had, which
the checksum of its rows shows, and the run then says so and goes on. What must not change is what
it held out. Earlier formats chose that by rules of their own and did not store the result, so the
steps here turn each rule into the list that today's checkpoints have.
"""

import dataclasses
import zlib
from typing import Any

import numpy as np

from gpt2._data.chat import conversations
from gpt2._data.chat.answers import AnswerFinder
from gpt2._data.chat.batches import hold_out
from gpt2._data.chat.chat_format import Message
from gpt2._data.chat.conversations import Conversation, Fields, Form, looks_like_messages, parsed
from gpt2._data.chat.example_files import MOST_HELD_OUT, Example, ExampleReader
from gpt2._data.source import ALL_FILES, DataState
from gpt2._data.tokens.holding_out import inputs_of
from gpt2._data.tokens.opener import Opener
from gpt2._settings import settings_of
from gpt2._tokenizer.tokenizers import Tokenizer, parsed_files
from gpt2.config import TrainConfig

Json = dict[str, Any]


def upgrade(manifest: Json) -> Json:
    """The content of a checkpoint.json of any version, as today's release would write it."""
    for step in (_from_format_1, _from_format_2, _from_format_3)[manifest["format_version"] - 1 :]:
        manifest = step(manifest)
    if manifest["data"]["began_in_format"] == 1:  # even if a later release has saved it since
        manifest = _with_held_out_start(manifest)
    return manifest


def upgrade_settings(settings: Json) -> Json:
    """Format 1 could store `true` for a count of 1."""
    numbers = [name for name, each in settings_of(TrainConfig).items() if bool not in each.kinds]
    return settings | {name: 1 for name in numbers if settings.get(name) is True}


def _from_format_1(manifest: Json) -> Json:
    """Format 1 had one feed, no fingerprints of its files, no adapters and no local steps."""
    data = {
        "began_in_format": 1,
        "feeds": [{"shard_rows": manifest["shard_rows"], "held_out": [], "is_one_shard": False}],
        "files": [],
        "last_rows_sha256": manifest["last_rows_sha256"],
    }
    return manifest | {"data": data, "settings": upgrade_settings(manifest["settings"])}


def _from_format_2(manifest: Json) -> Json:
    """Keys that came later get the values that mean "none"."""
    absent = dict.fromkeys(("lora", "base", "began_as", "validation_checksum"))
    return absent | {"replicas": [], "generation_config": {}} | manifest


def _from_format_3(manifest: Json) -> Json:
    """Format 3 had only samples of a large file in its digest, and no time for a small one."""
    data = manifest["data"]
    files = [
        [name, size, "" if time else digest, time] for name, size, digest, time in data["files"]
    ]
    by_speeches = bool(manifest["settings"].get("new_tokenizer"))
    data = data | {"files": files, "splits_by_speeches": by_speeches}
    settings = manifest["settings"] | {"products": "float"}
    return manifest | {"data": data, "settings": settings, "given_to_minutes": None}


def _with_held_out_start(manifest: Json) -> Json:
    """Format 1 held out the first tenth of all its data, which is a ninth of what it trained on."""
    settings, data = manifest["settings"], manifest["data"]
    if not settings["val_every"] or settings["val_data"] or settings["overfit_single_batch"]:
        return manifest
    feeds = [
        feed | {"held_out": [[0, ALL_FILES, sum(feed["shard_rows"]) * settings["seq_len"] // 9]]}
        for feed in data["feeds"]
    ]
    return manifest | {"data": data | {"feeds": feeds}}


def with_held_out_examples(
    saved: DataState, opener: Opener, config: TrainConfig, tokenizer: Tokenizer
) -> DataState:
    """The state of a run of format 2 or 3, with a list of the records that it held out.

    They were the tenth of each input with the lowest checksums of the tokens before an answer: the
    first answer in format 2, and the last in format 3. This step needs the run's files, so it waits
    until the run is resumed.
    """
    if not saved.is_upgraded or saved.holds_out_examples is not True:
        return saved
    assert config.seq_len is not None
    reader_class = _ReaderOfFormat2 if saved.began_in_format == 2 else _ReaderOfFormat3
    reader, held_out = reader_class(opener, tokenizer, config.dpo_beta is not None), []
    for patterns in inputs_of(config):
        found = reader.read(patterns)
        found.training = [x for x in found.training if x.seq_len <= config.seq_len]
        if saved.began_in_format == 2:
            marks = [example.checksum(example.answer_start) for example in found.training]
            limit = sorted(marks)[min(len(marks) // 10, MOST_HELD_OUT)]
            held_out += [x for x, mark in zip(found.training, marks, strict=True) if mark < limit]
        else:
            held_out += hold_out(found, True)
    return dataclasses.replace(saved, holds_out_examples=[example.record for example in held_out])


class _ReaderOfFormat2(ExampleReader):
    """Gives each record as one example, which is as format 2 had it up to its first answer."""

    def _examples_in(self, record: dict[str, Any], form: Form, where: str) -> list[Example]:
        words, fields = self.tokenizer, Fields(record)
        if not parsed_files(words).special_token("bos_token"):
            start = words.decode(words.start_ids or [words.end_of_text])
            self.chat.template.tokens["bos_token"] = start
        further = ("system", "input") if form == conversations.ALPACA else ("system",)
        read = {name: fields.peek(name) for name in (*form.fields, *further)}
        read |= {name: parsed(value) for name, value in read.items() if looks_like_messages(value)}
        whole = conversations.conversation_in(read, form)
        plain: list[Message] = [
            {"role": each["role"], "content": each["content"]} for each in whole.messages
        ]
        self._account.add_record([])
        return self._examples(whole._replace(messages=plain), where, None)[:1]


class _ReaderOfFormat3(ExampleReader):
    """Format 3 took an answer's prompt from the text of the whole chat, unless it had reasoning."""

    def _examples(
        self, conversation: Conversation, where: str, question_field: str | None
    ) -> list[Example]:
        examples = super()._examples(conversation, where, question_field)
        if not examples:
            return []
        finder, last = AnswerFinder(self.chat, conversation), conversation.answers[-1]
        answer = finder.answer(last, prompt := finder.prompt(last))
        if "</think>" not in answer:
            whole, examples = finder.render(finder.messages[: last + 1]), examples[-1:]
            prompt = prompt if whole.startswith(prompt) else whole.rpartition(answer)[0]
        ids, offsets = self.chat.encode_marked(prompt + answer)
        asked = ids[: sum(stop <= len(prompt) for _, stop in offsets)]
        question = zlib.crc32(np.array(asked, "<i4").data)
        return [dataclasses.replace(example, question=question) for example in examples]
