"""Our kernels in a model of Hugging Face's transformers, by one call: `patch(model)`."""

from dataclasses import dataclass, field

import torch

__all__ = ["Patched", "patch"]


@dataclass
class Patched:
    """What `patch` has done."""

    replaced: dict[str, int] = field(default_factory=dict)  # how many modules of each kind
    left: dict[str, str] = field(default_factory=dict)  # why each other kind is as it was

    def __str__(self) -> str:
        replaced = ", ".join(f"{kind} ({count})" for kind, count in self.replaced.items())
        left = [f"Left {kind}: {reason}." for kind, reason in self.left.items()]
        return " ".join([f"Replaced {replaced or 'nothing'}.", *left])


def patch(
    model: torch.nn.Module,
    *,
    attention: bool = True,
    norms: bool = True,
    activation: bool = True,
    fused_head: bool = True,
) -> Patched:
    """Change a GPT-2, GPT-NeoX, Llama, Qwen2 or Qwen3 in place. It may be wrapped, as by PEFT.

    Its parameters and `state_dict` stay as they are, and no other model changes. With `fused_head`,
    a call with `labels` in training returns the loss, and None for the logits.
    """
    from kernels_triton import _transformers_parts as parts

    inner, report = parts.find_model(model), Patched()
    for kind, is_wanted, replace in (
        ("attention", attention, parts.replace_attention),
        ("norms", norms, parts.replace_norms),
        ("activation", activation, parts.replace_activation),
        ("head and loss", fused_head, parts.replace_head),
    ):
        try:
            if is_wanted:
                report.replaced[kind] = replace(inner)
        except parts.UnsuitedError as reason:
            report.left[kind] = str(reason)
    return report
