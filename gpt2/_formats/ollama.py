"""A Modelfile, with which Ollama asks a GGUF file as the model was trained to be asked.

Ollama's templates are Go's, and not Jinja's. So the model's own is run on a few made-up chats, and
what it writes around their messages becomes the pieces of a Go template.
"""

import contextlib
import uuid
from typing import Any

from gpt2._data.chat.chat_format import ChatTemplate, RefusedChatError
from gpt2._formats.gguf_tokenizer import Vocabulary
from gpt2._tokenizer.tokenizer_files import TEMPLATE
from gpt2._tokenizer.tokenizers import Tokenizer

MARK = b"# Written by `gpt2 export`."
_PARAMETERS = {"repetition_penalty": "repeat_penalty"}  # the other names are ours
# Without these, Ollama would sample, and would penalise tokens that an answer has to repeat.
_DEFAULTS: dict[str, Any] = {"temperature": 0, "top_k": 0, "top_p": 1, "repetition_penalty": 1}
_GO = """\
{{ if le (len $.Messages) %(count)d }}%(before_only)s{{ else }}%(before_first)s{{ end }}\
{{ range $i, $message := $.Messages }}{{ $left := len (slice $.Messages $i) }}\
{{ if eq .Role "user" }}{{ .Content }}\
{{ if eq $left 1 }}%(after_last)s{{ else }}%(after_question)s{{ end }}\
{{ else if eq .Role "assistant" }}{{ .Content }}\
{{ if eq $left 2 }}%(before_last)s{{ else }}%(after_answer)s{{ end }}\
{{ end }}{{ end }}"""


def _quoted(text: str) -> str:
    """Go's code that writes the text. Nothing in that text can end the string or the template."""
    letters = (x if x.isprintable() and x not in '"\\{}' else f"\\U{ord(x):08x}" for x in text)
    return '{{ "' + "".join(letters).replace("\\U0000000a", "\\n") + '" }}'


def _go_template(template: ChatTemplate, has_system: bool, added_by_ollama: str) -> str:
    stand_in = uuid.uuid4().hex
    system = stand_in if has_system else None
    before_only, after_last = template.around("user", system=system)
    turns = "user", "assistant", "user", "assistant", "user"
    before_first, after_question, after_answer, _, before_last, _ = template.around(
        *turns, system=system
    )
    pieces = {
        "before_only": before_only.removeprefix(added_by_ollama),
        "before_first": before_first.removeprefix(added_by_ollama),
        "after_question": after_question,
        "after_answer": after_answer,
        "before_last": before_last,
        "after_last": after_last,
    }
    code = {
        name: "{{ $.System }}".join(map(_quoted, x.split(stand_in))) for name, x in pieces.items()
    }
    return _GO % {"count": 1 + has_system, **code}


def modelfile(gguf_name: str, tokenizer: Tokenizer, vocabulary: Vocabulary) -> bytes | None:
    """The Modelfile of a GGUF file beside it. A model with no template just continues a prompt."""
    start = tokenizer.decode(tokenizer.start_ids) if vocabulary.fields["add_bos_token"] else ""
    code, settings = "{{ .Prompt }}", {"temperature": 0.8}
    if vocabulary.chat_templates:
        changed = {TEMPLATE: vocabulary.chat_templates.get("default", "").encode()}
        template, settings = ChatTemplate(tokenizer.with_files(changed)), {}
        # A template may take no system message, or may not write each message just once.
        try:
            code = _go_template(template, False, start)
        except (RefusedChatError, ValueError):
            return None
        with contextlib.suppress(RefusedChatError, ValueError):
            with_system = _go_template(template, True, start)
            code = "{{ if .System }}" + with_system + "{{ else }}" + code + "{{ end }}"
    lines = [MARK.decode(), f'FROM "./{gguf_name}"', f'TEMPLATE """{code}"""']
    parameters: dict[str, Any] = _DEFAULTS | settings | vocabulary.conventions.sampling
    for name, value in parameters.items():
        values = [f'"""{x}"""' for x in value if '"' not in x] if name == "stop" else [value]
        lines += [f"PARAMETER {_PARAMETERS.get(name, name)} {each}" for each in values]
    return "".join(f"{line}\n" for line in lines).encode()
