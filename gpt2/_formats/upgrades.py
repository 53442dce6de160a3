"""Upgrading what earlier releases stored, so that the rest of the code knows only today's format.

An old run resumes by today's rules for reading data. Those may give other tokens than it had, which
the checksum of its rows shows, and the run then says so and goes on. What must not change is what
it held out. Formats 1 and 2 chose that by rules of their own and did not store the result, so the
steps here turn each rule into the list that today's checkpoints have.
"""

import dataclasses
from typing import Any

from gpt2._data.chat import conversations
from gpt2._data.chat.chat_format import Message
from gpt2._data.chat.conversations import Fields, Form, looks_like_messages, parsed
from gpt2._data.chat.example_files import MOST_HELD_OUT, Example, ExampleReader
from gpt2._data.chat.record_files import Account
from gpt2._data.files.records import Record
from gpt2._data.source import ALL_FILES, DataState
from gpt2._data.tokens.holding_out import inputs_of
from gpt2._data.tokens.opener import Opener
from gpt2._settings import settings_of
from gpt2._tokenizer.tokenizer_files import TokenizerFiles
from gpt2._tokenizer.tokenizers import Tokenizer
from gpt2.config import TrainConfig

Json = dict[str, Any]


def upgrade(manifest: Json) -> Json:
    """The content of a checkpoint.json of any version, as today's release would write it."""
    for step in (_from_format_1, _from_format_2)[manifest["format_version"] - 1 :]:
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
    """The state of a run of format 2, with a list of the records that it held out.

    They were the tenth of each input with the lowest checksums of the tokens before the first
    answer. This step needs the run's files, so it waits until the run is resumed.
    """
    if saved.began_in_format != 2 or not saved.holds_out_examples:
        return saved
    assert config.seq_len is not None
    held_out: list[int] = []
    for patterns in inputs_of(config):
        found = _OpeningsOfFormat2(opener, tokenizer).read(patterns)
        examples = [example for example in found.training if example.seq_len <= config.seq_len]
        marks = [example.checksum(example.answer_start) for example in examples]
        limit = sorted(marks)[min(len(marks) // 10, MOST_HELD_OUT)]
        held_out += [x.record for x, mark in zip(examples, marks, strict=True) if mark < limit]
    return dataclasses.replace(saved, holds_out_examples=held_out)


class _OpeningsOfFormat2(ExampleReader):
    """Gives each record as one example, which is as format 2 had it up to its first answer."""

    def __init__(self, opener: Opener, tokenizer: Tokenizer) -> None:
        super().__init__(opener, tokenizer, 2**32)
        tokens = self.chat.template.tokens
        if not TokenizerFiles(tokenizer.description, tokenizer.files()).special_token("bos_token"):
            tokens["bos_token"] = tokenizer.decode(tokenizer.start_ids or [tokenizer.end_of_text])

    def _examples_in(self, record: Record, form: Form, account: Account) -> list[Example]:
        where, fields = record[0], Fields(record[1])
        further = ("system", "input") if form == conversations.ALPACA else ("system",)
        read = {name: fields.peek(name) for name in (*form.fields, *further)}
        read |= {name: parsed(value) for name, value in read.items() if looks_like_messages(value)}
        whole = conversations.conversation_in(read, form)
        plain: list[Message] = [
            {"role": each["role"], "content": each["content"]} for each in whole.messages
        ]
        examples = self._examples(whole._replace(messages=plain), form, where, Account(where))
        return sorted(examples, key=lambda example: example.answer_start)[:1]
