"""GRPO: a model learns to add from rewards alone, with no answer shown. It needs no GPU or data.

    python examples/grpo.py [SEED]

Rewards can only strengthen what a model sometimes does. So it first imitates a careless teacher,
who mostly forgets to carry. Then it writes eight answers to each question, and each one becomes
more or less likely by how its reward compares with those of the other seven.
"""

import sys

import numpy as np

from gpt2.config import TrainConfig
from gpt2.trainer import Trainer

QUESTION_LENGTH, ANSWER_LENGTH = len("47+38="), len("085")
GROUP = 8  # answers to each question


def reward(question: str, answer: str) -> float:
    return float(answer == f"{int(question[:2]) + int(question[3:5]):03}")


def careless_answer(question: str, rng: np.random.Generator) -> str:
    a, b = int(question[:2]), int(question[3:5])
    forgets = a % 10 + b % 10 >= 10 and rng.random() < 0.7
    return f"{a + b - 10 * forgets:03}"


def rows_of(questions: list[str], answers: list[list[int]]) -> tuple[np.ndarray, np.ndarray]:
    """Each question's bytes with an answer's, and which of the targets are the answer's."""
    rows = np.hstack([[list(question.encode()) for question in questions], answers])
    is_answer = np.zeros((len(rows), rows.shape[1] - 1), bool)
    is_answer[:, -ANSWER_LENGTH:] = True
    return rows, is_answer


def answer(trainer: Trainer, questions: list[str], temperature: float) -> list[list[int]]:
    prompts = [list(question.encode()) for question in questions]
    return trainer.generate(
        prompts, temperature=temperature, max_tokens=ANSWER_LENGTH, stop_at_end=False
    )


def rewards_of(questions: list[str], answers: list[list[int]]) -> np.ndarray:
    texts = ["".join(map(chr, ids)) for ids in answers]
    return np.array([reward(*pair) for pair in zip(questions, texts, strict=True)])


def grpo_step(
    trainer: Trainer, questions: list[str], answers: list[list[int]], rewards: np.ndarray
) -> None:
    """Cross-entropy on the model's own answers, each weighted by its advantage in its group."""
    groups = rewards.reshape(-1, GROUP)
    mean, deviation = groups.mean(1, keepdims=True), groups.std(1, ddof=1, keepdims=True)
    advantages = (groups - mean) / (deviation + 1e-4)
    rows, is_answer = rows_of(questions, answers)
    trainer.step(rows, scored=is_answer, weights=advantages.ravel(), lr=2e-4)


def main(seed: int) -> None:
    rng = np.random.default_rng(seed)
    everything = rng.permutation([f"{a:02}+{b:02}=" for a in range(100) for b in range(100)])
    held_out, training = everything[:500].tolist(), everything[500:]
    config = TrainConfig(
        n_layer=2, n_head=4, n_embd=64, seq_len=QUESTION_LENGTH + ANSWER_LENGTH - 1,
        tokenizer="byte", optimizer="muon", lr=3e-3, batch_size=128, steps=600, seed=seed,
    )  # fmt: skip
    with Trainer(config) as trainer:
        for _ in range(config.steps):
            questions = rng.choice(training, config.batch_size).tolist()
            answers = [list(careless_answer(question, rng).encode()) for question in questions]
            rows, is_answer = rows_of(questions, answers)
            trainer.step(rows, scored=is_answer)

        for step in range(201):
            if step % 50 == 0:
                accuracy = rewards_of(held_out, answer(trainer, held_out, temperature=0)).mean()
                print(f"after {step} steps of GRPO, {accuracy:.0%} of the held-out sums are right")
            questions = rng.choice(training, config.batch_size // GROUP).repeat(GROUP).tolist()
            answers = answer(trainer, questions, temperature=1)
            grpo_step(trainer, questions, answers, rewards_of(questions, answers))


if __name__ == "__main__":
    main(seed=int(sys.argv[1]) if len(sys.argv) > 1 else 0)
