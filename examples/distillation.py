"""Distillation: a small model learns more from a teacher's probabilities than from the text.

    python examples/distillation.py [TEXT_FILE]

With no file it learns from Python's own help texts. Two students start alike and see the same rows.
One is told only which byte came next. The other is told how likely the teacher found every byte.
"""

import sys
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

from gpt2.config import TrainConfig
from gpt2.trainer import Trainer

SEQ_LEN, BATCH_SIZE = 64, 16


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(axis=1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))


def distillation_step(student: Trainer, teacher: Trainer, rows: np.ndarray) -> None:
    """A step down the KL divergence from the teacher's probabilities to the student's."""
    teacher_logits = teacher.logits(rows[:, :-1])
    teacher_logits = teacher_logits.reshape(-1, teacher_logits.shape[-1])

    def divergence(logits: np.ndarray, targets: np.ndarray, places: np.ndarray) -> tuple:
        log_p, log_q = log_softmax(teacher_logits[places]), log_softmax(logits)
        p, q = np.exp(log_p), np.exp(log_q)
        return (p * (log_p - log_q)).sum(axis=1), q - p  # each target's loss, and the gradient

    student.step(rows, loss=divergence)


def trainer_of(n_layer: int, n_embd: int, steps: int) -> Trainer:
    config = TrainConfig(
        architecture="qwen3", n_layer=n_layer, n_head=4, n_embd=n_embd, tokenizer="byte",
        seq_len=SEQ_LEN, batch_size=BATCH_SIZE, steps=steps, optimizer="muon", lr=5e-3,
    )  # fmt: skip
    return Trainer(config)


def main(text: bytes) -> None:
    ids = np.frombuffer(text, np.uint8)
    rows = ids[: len(ids) - len(ids) % (SEQ_LEN + 1)].reshape(-1, SEQ_LEN + 1)
    training, held_out = np.split(rows, [len(rows) * 9 // 10])
    rng = np.random.default_rng(0)

    with trainer_of(n_layer=3, n_embd=128, steps=1000) as teacher:
        for _ in range(1000):
            teacher.step(rng.choice(training, BATCH_SIZE))
        print(f"held-out loss of the teacher: {teacher.loss(held_out):.3f}")

        with trainer_of(2, 64, steps=400) as alone, trainer_of(2, 64, steps=400) as taught:
            for _ in range(400):
                batch = rng.choice(training, BATCH_SIZE)
                alone.step(batch)
                distillation_step(taught, teacher, batch)
            print(f"held-out loss of the student of the text: {alone.loss(held_out):.3f}")
            print(f"held-out loss of the student of the teacher: {taught.loss(held_out):.3f}")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        main(Path(sys.argv[1]).read_bytes())
    else:
        main("\n".join(dict.fromkeys(topics.values())).encode())
