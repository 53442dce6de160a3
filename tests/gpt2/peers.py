"""Small models of transformers, and their results in our names and layouts."""

import torch

from gpt2._formats.hf_families import family_of
from gpt2._model.sizes import specs


def saved_lively(config, folder="theirs"):
    """A model in which every bias and gain matters, and every weight is exact in 16 bits."""
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config)
    for name, weight in model.named_parameters():
        std = weight.shape[-1] ** -0.5 if weight.ndim > 1 else 0.2
        values = weight.data.normal_("norm.w" in name, std)
        weight.data = (values * 128).round().clip(-250, 250) / 128
    model.save_pretrained(folder)
    return model


def their_results(model, config, rows):
    """Logits, and the gradients of the summed loss."""
    rows, family = torch.tensor(rows).long(), family_of(config)
    logits = model(rows[:, :-1]).logits
    torch.nn.functional.cross_entropy(logits.mT, rows[:, 1:], reduction="sum").backward()
    by_name = {family.plain_name(name): x.grad.numpy() for name, x in model.named_parameters()}
    return logits.detach().numpy(), {
        spec.name: family.to_ours(
            spec, [by_name[family.plain_name(n)] for n in family.tensors(spec)]
        )
        for spec in specs(config)
    }
