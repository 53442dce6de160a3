"""A small model with a chat template."""

import json
from pathlib import Path

from gpt2._model.architecture import ModelConfig
from tests.gpt2.builders import write_huggingface, write_tokenizer
from tests.gpt2.tokenizer.builders import LINES, trained_bpe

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


CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role + '\\n' + m.content }}<|im_end|>{{ '\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}{% endif %}"
)


def saved_llama(template=CHATML, spare_tokens=0, spread=0.15, tied=False, **named):
    """A base model in ./model, saved by transformers, whose template ends a turn with <|im_end|>.

    With `spare_tokens`, the rows of all special tokens but end-of-text are as if never trained.
    """
    import torch
    import transformers

    spares = [f"<|spare_{n}|>" for n in range(spare_tokens)]
    made = trained_bpe()
    made.add_special_tokens([*spares, "<|im_start|>", "<|im_end|>"])
    words = transformers.PreTrainedTokenizerFast(
        tokenizer_object=made, chat_template=template, **{"eos_token": "<|endoftext|>"} | named
    )
    sizes = dict(hidden_size=64, intermediate_size=96, num_hidden_layers=2, num_attention_heads=2)
    config = transformers.LlamaConfig(
        vocab_size=len(words), max_position_embeddings=128, initializer_range=spread, **sizes,
        tie_word_embeddings=tied, bos_token_id=words.bos_token_id, eos_token_id=words.eos_token_id,
    )  # fmt: skip
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(config).eval()
    if spares:
        first = words.convert_tokens_to_ids(spares[0])
        for weight in (model.lm_head.weight, model.model.embed_tokens.weight):
            weight.data[first:] = weight.data[:first].mean(0)
    model.save_pretrained("model")
    words.save_pretrained("model")
    return model, words


def write_records(records, name="data.jsonl"):
    Path(name).write_text("".join(json.dumps(record) + "\n" for record in records))
    return name


def kite_answers(count=40, answer="blue kite"):
    """A file of questions that all have one answer."""
    return write_records({"prompt": x[:20], "completion": answer} for x in LINES[:count])
