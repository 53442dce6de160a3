"""Models that transformers has saved, and opening models as `--model` does."""

import json
from pathlib import Path

import torch

from gpt2._formats.sources import open_model
from gpt2._model.model import Model
from gpt2._model.predictions import logits_of
from tests.gpt2.builders import backend_for

__all__ = ["logits_of", "open_model"]


def logits_of_source(source, ids):
    """The float32 logits of a model from `open_model`."""
    model = Model(source.config, backend_for(("numpy", "float32")))
    model.parameters.load(source.weights())
    return logits_of(model, ids)


def saved_model(vocab_size=320, folder="model", neox=False, **options):
    import transformers

    torch.manual_seed(0)
    sizes = dict(num_hidden_layers=1, num_attention_heads=2, hidden_size=16, vocab_size=vocab_size)
    sizes |= dict(max_position_embeddings=32, initializer_range=0.5, **options)
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    if neox:
        config = transformers.GPTNeoXConfig(**sizes, intermediate_size=64)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    model.save_pretrained(folder)
    return model


def update_json(name, folder="model", **content):
    path = Path(folder, name)
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | content))
