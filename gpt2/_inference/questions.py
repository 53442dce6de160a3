"""The records of a file, as the prompts that a model is to answer."""

import itertools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from gpt2._data.chat import conversations, record_files
from gpt2._data.chat.answers import AnswerFinder
from gpt2._data.chat.chat_format import RefusedChatError
from gpt2._data.chat.conversations import Conversation, Form
from gpt2._data.chat.example_files import beyond_limits
from gpt2._data.chat.record_files import Account
from gpt2._data.files import records
from gpt2._data.files.records import Record
from gpt2._data.tokens.corpus import SourceFile
from gpt2._data.tokens.opener import Opener
from gpt2._inference.generation import Prompt
from gpt2._inference.loaded_model import LoadedModel
from gpt2._io import text
from gpt2.errors import UserError, explained


@dataclass(frozen=True)
class Question:
    where: str  # as in "line 3 of a.jsonl"
    record: dict[str, Any]
    text: str = ""  # of the last message before the answer
    prompt: Prompt | None = None  # None if it cannot be asked
    expected: tuple[str, ...] = ()  # the record's own answer, and that as the template writes it
    is_marked_bad: bool = False  # that answer


def _with_answer_as_text(record: dict[str, Any], form: Form) -> dict[str, Any]:
    """The record with an answer that is an object, or a list of values, spelled out in JSON."""
    for name, value in record.items():
        is_answer = [name.casefold()] == [field.casefold() for field in form.fields[1:]]
        is_values = isinstance(value, list) and not any(isinstance(x, dict) for x in value)
        if is_answer and value and (isinstance(value, dict) or is_values):
            return record | {name: json.dumps(value, ensure_ascii=False, default=str)}
    return record


class QuestionReader:
    """Reads the records of files as prompts for a model.

    `uses_template` says whether a lone question goes through the chat template, as chats do.

    With None it does, unless it is a record's "text", which a model continues as in training.
    """

    def __init__(
        self,
        model: LoadedModel,
        opener: Opener,
        uses_template: bool | None,
        system: str | None = None,
    ) -> None:
        self._model, self._opener, self._config = model, opener, opener.config
        self._uses_template, self._system = uses_template, system
        self._text_form = Form((self._config.text_field, ""))
        self._forms = [] if opener.how.is_field_named else conversations.forms_for(self._config)
        if not (self._config.prompt_field or self._config.completion_field):
            self._forms = [*self._forms, self._text_form]

    def read(self, sources: Sequence[SourceFile], limit: int | None = None) -> list[Question]:
        """The first `limit` questions in these files. `account` then has what was left out."""
        questions, self.account = list[Question](), Account(sources[0].name)
        for record in itertools.islice(itertools.chain(*map(self._records, sources)), limit):
            form = record_files.required_form(record, self._forms, needs_answer=False)
            with explained(f"in {record[0]}, "):
                questions.append(self._question(record, form, self.account))
        if not questions:
            raise UserError(f"{sources[0].name} holds no questions")
        return questions

    def _records(self, source: SourceFile) -> Iterator[Record]:
        """A file's records. Each line of a .txt is a question, unless it has a header and tabs."""
        name, is_named = source.name, self._config.prompt_field or self._opener.how.is_field_named
        if name.lower().endswith(".txt") and not is_named:
            with self._opener.read(source) as file:
                lines = list(records.lines(text.decoded(file, name, self._config.encoding), name))
            cells = dict.fromkeys(cell.strip() for cell in lines[0].split("\t"))
            if len(cells) == 1 or not conversations.form_of(cells, self._forms, False):
                return (
                    (f"line {number:,} of {name}", {"prompt": line.removesuffix("\n")})
                    for number, line in enumerate(lines, 1)
                    if line.strip()
                )
        return record_files.records_in(source, self._opener, self._forms)

    def _question(self, record: Record, form: Form, account: Account) -> Question:
        where, fields = record
        whole = conversations.conversation_in(_with_answer_as_text(fields, form), form)
        account.add_record(whole.unused)
        if self._system is not None and all(x["role"] != "system" for x in whole.messages):
            system = {"role": "system", "content": self._system}
            whole = whole._replace(messages=[system, *whole.messages])
        has_answer = bool(whole.messages) and whole.messages[-1]["role"] == "assistant"
        asked = whole.messages[:-1] if has_answer else whole.messages
        problem = beyond_limits(whole)
        if not any(message["content"].strip() for message in asked if message["role"] != "system"):
            problem = "the question is empty"

        prompt = None
        expected: tuple[str, ...] = (whole.messages[-1]["content"],) if has_answer else ()
        is_plain_text = self._uses_template is False
        if self._uses_template is None and form == self._text_form and len(asked) == 1:
            is_plain_text = True
            account.note("A text is continued as it stands, unless --template is given", where)
        if problem is None and is_plain_text and len(asked) == 1:
            prompt = self._model.plain_prompt(asked[0]["content"])
        elif problem is None:
            try:
                prompt = self._chat_prompt(whole._replace(messages=asked), where, account)
                problem = None if prompt else "the question is longer than the model's context"
                if prompt and has_answer:
                    expected += self._as_written(whole)
            except RefusedChatError as error:
                problem = str(error)
        if problem is not None:
            account.note(f"There is no answer to a record in which {problem}", where)
            return Question(where, fields)
        expected = tuple(each.strip() for each in expected if each.strip())
        return Question(where, fields, asked[-1]["content"], prompt, expected, whole.is_marked_bad)

    def _chat_prompt(self, asked: Conversation, where: str, account: Account) -> Prompt | None:
        chat = self._model.chat_format
        finder = AnswerFinder(chat, asked)
        marked = finder.prompt(len(asked.messages))
        for part in sorted(finder.left_out):
            account.note(f"The model's chat template leaves out {part}", where)
        for token in chat.kept_as_text(marked):
            account.note(f"A message spells out {token}, which stays text", where)
        return self._model.chat_prompt(chat.encode_marked(marked)[0])

    def _as_written(self, whole: Conversation) -> tuple[str, ...]:
        """The last answer as training teaches it, with any reasoning and calls of tools."""
        last, chat = whole.messages[-1], self._model.chat_format
        if not (last["content"].strip() or "tool_calls" in last):
            return ()
        finder = AnswerFinder(chat, whole._replace(answers=[len(whole.messages) - 1]))
        return tuple(chat.without_end(answer) for _, answer in finder.exchanges())
