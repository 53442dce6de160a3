"""Exact match: the share of questions to which the model writes the very answer of the record."""

import dataclasses
import logging
import textwrap
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gpt2._data.chat import record_files
from gpt2._data.tokens.opener import Opener
from gpt2._evals.scorer import Report, share_with_error
from gpt2._inference.answer_files import Lines, fields_for
from gpt2._inference.loaded_model import LoadedModel
from gpt2._inference.questions import Question, QuestionReader
from gpt2._io import files
from gpt2.config import SampleConfig
from gpt2.errors import UserError

log = logging.getLogger(__name__)

_SHOWN_ROWS, _SHOWN_CHARACTERS = 5, 300


def are_answers(path: Path) -> bool:
    """Whether a file is one that `evaluate` has written, and so may be replaced."""
    with files.reading(path), path.open("rb") as file:
        ends = b'"exact_match": true}\n', b'"exact_match": false}\n', b"exact_match\r\n"
        return file.readline(2**24).endswith(ends)


def questions_in(
    model: LoadedModel, opener: Opener, patterns: Sequence[str], limit: int | None
) -> list[Question]:
    """The questions that have an answer. What is left out was reported with their loss."""
    found = record_files.files_of(patterns, opener)
    found = [source for source in found if source.is_validation] or found
    questions = QuestionReader(model, opener, uses_template=None).read(found, limit)
    if not (questions := [each for each in questions if each.expected and not each.is_marked_bad]):
        raise UserError("--generate needs records that end with an answer to compare with")
    return questions


def evaluate(
    model: LoadedModel,
    questions: list[Question],
    max_tokens: int | None,
    out: Path | None,
    report: Report,
) -> dict[str, Any]:
    """Answer greedily, show the first wrong answers, and save all of them to any `out`."""
    prompts = {}
    for number, question in enumerate(questions):
        assert question.prompt is not None
        # An answer that is far longer than the right one is wrong, however it would go on.
        enough = max_tokens or 2 * len(model.tokenizer.encode(question.expected[-1])) + 16
        most = min(enough, question.prompt.most_tokens)
        prompts[number] = dataclasses.replace(question.prompt, most_tokens=most)
    longest = max(prompt.most_tokens for prompt in prompts.values())
    penalty = model.conventions.sampling.get("repetition_penalty", 1.0)
    config = SampleConfig(max_tokens=longest, temperature=0, repetition_penalty=penalty)

    added = fields_for(model)
    lines_of = Lines(
        out or Path(), [question.record for question in questions], [*added, "exact_match"]
    )
    lines, wrong = list[bytes](), list[tuple[Question, str]]()
    for question, answer in zip(questions, model.answers(prompts, config), strict=True):
        is_right = answer.text.strip() in question.expected
        lines.append(lines_of.of(question.record, [*answer[: len(added)], is_right]))
        if not is_right:
            wrong.append((question, answer.text))
        report(len(lines), len(questions))
    if out is not None:
        files.write_bytes(out, lines_of.header + b"".join(lines))
    _show(wrong, len(questions), is_saved=out is not None)
    share = 1 - len(wrong) / len(questions)
    metrics: dict[str, Any] = share_with_error("exact_match", share, len(questions))
    if labels := model.conventions.labels:
        metrics |= share_with_error("accuracy", share, len(questions))
        metrics |= _by_label(labels, questions, wrong)
    return metrics


def _by_label(
    labels: Sequence[str], questions: list[Question], wrong: list[tuple[Question, str]]
) -> dict[str, Any]:
    """Precision is the share of a label's answers that are right, and recall that of its rows."""
    rows, per_label = Counter(question.expected[0] for question in questions), {}
    confusions = Counter((question.expected[0], answer) for question, answer in wrong)
    for label in sorted({*labels, *rows}):
        right = rows[label] - sum(n for (own, _), n in confusions.items() if own == label)
        given = right + sum(n for (_, answer), n in confusions.items() if answer == label)
        per_label[label] = {
            "precision": right / max(given, 1),
            "recall": right / max(rows[label], 1),
            "examples": rows[label],
        }
    commonest = confusions.most_common(_SHOWN_ROWS)
    listed = [{"label": own, "answer": answer, "count": n} for (own, answer), n in commonest]
    return {"per_label": per_label, "confusions": listed}


def _show(wrong: list[tuple[Question, str]], count: int, is_saved: bool) -> None:
    if not wrong:
        return
    lines = [f"{len(wrong):,} of {count:,} answers are wrong. The first:"]
    for question, answer in wrong[:_SHOWN_ROWS]:
        lines.append(question.where)
        parts = {"asked": question.text, "expected": question.expected[0], "got": answer}
        for label, text in parts.items():
            shown = text[:_SHOWN_CHARACTERS] + " (...)" * (len(text) > _SHOWN_CHARACTERS)
            lines.append(f"  {label:10}{textwrap.indent(shown, ' ' * 12).removeprefix(' ' * 12)}")
    if len(wrong) > _SHOWN_ROWS and not is_saved:
        lines.append("--out FILE saves every answer, and whether it is right.")
    log.info("%s", "\n".join(lines))
