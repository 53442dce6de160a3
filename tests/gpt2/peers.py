"""Small models of transformers, and their results in our names and layouts."""

import torch

from gpt2._formats.hf_families import family_of
from gpt2._model.transformer import specs


def saved_lively(config, folder="theirs"):
    """A model in which every bias and gain matters, and every weight is exact in 16 bits."""
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config)
    for name, weight in model.named_parameters():
        std = weight.shape[-1] ** -0.5 if weight.ndim > 1 else 0.2
        values = weight.data.normal_("norm.w" in name and "gemma" not in config.model_type, std)
        weight.data = (values * 128).round().clip(-250, 250) / 128
    model.save_pretrained(folder)
    return model


def small_model(model_type, **settings):
    """One of each family, saved in the folder "theirs"."""
    from transformers import AutoConfig

    sizes = dict(num_hidden_layers=2, num_attention_heads=2, hidden_size=48, vocab_size=67)
    sizes |= dict(max_position_embeddings=40, attn_implementation="eager")
    if model_type == "gpt2":
        sizes |= dict(bos_token_id=0, eos_token_id=0, attn_pdrop=0, embd_pdrop=0, resid_pdrop=0)
    else:
        sizes |= dict(intermediate_size=28)
    if model_type == "qwen3":
        sizes |= dict(num_attention_heads=6, num_key_value_heads=2, head_dim=16)
    return saved_lively(AutoConfig.for_model(model_type, **sizes | settings))


def their_gradients(model, config):
    family = family_of(config)
    by_name = {family.plain_name(name): x.grad.numpy() for name, x in model.named_parameters()}
    return {
        spec.name: family.to_ours(
            spec, [by_name[family.plain_name(n)] for n in family.tensors(spec)]
        )
        - (spec.mean == 1 and family.model_type == "gemma3_text")  # `to_ours` adds 1 to its norms
        for spec in specs(config)
    }


def their_results(model, config, rows):
    """Logits, and the gradients of the summed loss."""
    rows = torch.tensor(rows).long()
    logits = model(rows[:, :-1]).logits
    torch.nn.functional.cross_entropy(logits.mT, rows[:, 1:], reduction="sum").backward()
    return logits.detach().numpy(), their_gradients(model, config)
