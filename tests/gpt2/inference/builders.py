"""A small model with a chat template."""

import json
from pathlib import Path

from gpt2._model.architecture import ModelConfig
from tests.gpt2.builders import write_huggingface, write_tokenizer

_CHATML = """{% for m in messages %}
{{ '<|im_start|>' + m.role + '\\n' }}{% generation %}{{ m.content }}<|im_end|>{% endgeneration %}
{{ '\\n' }}{% endfor %}
{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"""
IM_START, IM_END = 260, 261


def chat_model(template=_CHATML):
    config = ModelConfig(n_layer=1, n_head=2, n_embd=16, vocab_size=262, context=128)
    folder = write_tokenizer(Path(write_huggingface(Path("model"), model=config)))
    stored = {
        "additional_special_tokens": ["<|im_start|>", "<|im_end|>"],
        "chat_template": template,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(stored))
    return "./model"
