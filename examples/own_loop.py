"""Teach a small GPT to sort digits, with a training loop of your own. It needs no GPU and no data.

    python examples/own_loop.py

Each row is six random digits, a separator, and the same digits in order. Only the sorted half
counts towards the loss, since nobody can predict the random half.
"""

import numpy as np

from gpt2.config import TrainConfig
from gpt2.trainer import Trainer

DIGITS, SEPARATOR = 6, 10
rng = np.random.default_rng(0)


def make_rows(count: int) -> np.ndarray:
    digits = rng.integers(0, 10, (count, DIGITS))
    return np.hstack([digits, np.full((count, 1), SEPARATOR), np.sort(digits)])


config = TrainConfig(
    n_layer=2, n_head=4, n_embd=64, vocab_size=11, seq_len=2 * DIGITS, batch_size=64, steps=300
)
is_answer = np.zeros((config.batch_size, config.seq_len), bool)
is_answer[:, DIGITS:] = True

with Trainer(config) as trainer:
    for step in range(1, config.steps + 1):
        record = trainer.step(make_rows(config.batch_size), scored=is_answer)
        if step % 50 == 0:
            print(f"step {step}: loss {record['loss']:.4f}")

    # Ask new questions, and let the model write the likeliest answer to each.
    questions, expected = np.split(make_rows(200), [DIGITS + 1], axis=1)
    answers = np.array(trainer.generate(questions, temperature=0, max_tokens=DIGITS))
    print(f"{questions[0, :DIGITS]} sorted is {answers[0]}")
    print(f"{(answers == expected).all(axis=1).mean():.0%} of 200 answers are right")
    print(f"The model is saved in {trainer.save()}")
