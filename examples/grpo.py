"""GRPO: a chat model learns from a reward function alone, with no answer shown.

    python examples/grpo.py [SEED]

It writes eight answers to each question. Each becomes more or less likely by how its reward
compares with those of the other seven. This downloads the model, and needs no GPU.
"""

import sys

import numpy as np

from gpt2.config import TrainConfig
from gpt2.trainer import Trainer

MODEL, STEPS, GROUP = "HuggingFaceTB/SmolLM2-135M-Instruct", 12, 8


def reward(a: int, b: int, answer: str) -> float:
    """The right sum earns the most, and each further character costs a little."""
    return (str(a + b) in answer.replace(".", " ").split()) - len(answer) / 50


def play(trainer: Trainer, sums: np.ndarray, temperature: float) -> tuple[list, np.ndarray]:
    """A chat about each sum, and its reward."""
    chats = [[{"role": "user", "content": f"What is {a} plus {b}?"}] for a, b in sums]
    answers = trainer.generate(chats, temperature=temperature, max_tokens=14)
    for chat, answer in zip(chats, answers, strict=True):
        chat.append({"role": "assistant", "content": answer})
    return chats, np.array([reward(*pair, x) for pair, x in zip(sums, answers, strict=True)])


def main(seed: int) -> None:
    rng = np.random.default_rng(seed)
    held_out, training = np.split(rng.permutation(np.argwhere(np.ones((12, 12)))), [32])
    config = TrainConfig(model=MODEL, lora_rank=8, batch_size=1, steps=STEPS, seed=seed)
    with Trainer(config) as trainer:
        print(f"held-out reward before: {play(trainer, held_out, 0)[1].mean():.2f}")
        for _ in range(STEPS):
            chats, rewards = play(trainer, rng.choice(training, 2).repeat(GROUP, 0), 1)
            groups = rewards.reshape(-1, GROUP)
            deviations = groups.std(1, keepdims=True) + 1e-4
            advantages = (groups - groups.mean(1, keepdims=True)) / deviations
            trainer.step(chats, weights=advantages.ravel())
        print(f"held-out reward after: {play(trainer, held_out, 0)[1].mean():.2f}")


if __name__ == "__main__":
    main(seed=int(sys.argv[1]) if len(sys.argv) > 1 else 0)
