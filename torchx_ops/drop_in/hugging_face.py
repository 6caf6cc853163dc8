"""Our attention inside Hugging Face transformers 5."""

import math
import sys
from typing import Any

import torch
from torch import Tensor, nn

from torchx_ops.ops.attention import attention

NAME = "torchx_ops"


def register_transformers() -> None:
    """Makes `attn_implementation="torchx_ops"` known to transformers."""
    from transformers import AttentionInterface, AttentionMaskInterface
    from transformers.masking_utils import sdpa_mask

    AttentionInterface.register(NAME, attend)
    AttentionMaskInterface.register(NAME, sdpa_mask)  # or padding would be ignored


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """From (batch, heads, length, dim) to (batch, length, heads, dim)."""
    for name in ("softcap", "s_aux", "output_attentions"):
        if options.get(name) is not None and options[name] is not False:
            raise ValueError(f'torchx_ops attention has no {name}; use attn_implementation="eager"')
    mask, causal = attention_mask, False
    if mask is None and query.shape[2] > 1:
        causal = bool(getattr(module, "is_causal", True) if is_causal is None else is_causal)
    if position_bias is not None:
        if mask is None:
            mask = position_bias
        else:
            mask = (
                position_bias.where(mask, -math.inf)
                if mask.dtype == torch.bool
                else position_bias + mask
            )
    output = attention(query, key, value, mask, dropout, causal, scale=scaling, enable_gqa=True)
    return output.transpose(1, 2).contiguous(), None


def is_model(module: nn.Module) -> bool:
    modeling = sys.modules.get("transformers.modeling_utils")
    return modeling is not None and isinstance(module, modeling.PreTrainedModel)


def is_switched(model: Any) -> bool:
    return model.config._attn_implementation == NAME


def objection(model: Any) -> str | None:
    for part in filter(is_model, model.modules()):
        name = type(part).__name__
        if getattr(part.config, "attn_logit_softcapping", None):
            return "it caps its scores (attn_logit_softcapping), which our attention cannot do"
        if part.config.output_attentions:
            return "it returns its attention weights (output_attentions), which ours never forms"
        if not hasattr(part, "_can_set_attn_implementation"):
            return "this release of transformers cannot switch a model's attention"
        if not part._supports_sdpa:
            return f"{name} does not support scaled_dot_product_attention, which ours stands in for"
        if not part._can_set_attn_implementation():
            return f"{name} does not call its attention through transformers' AttentionInterface"
        if part.config._attn_implementation not in ("eager", "sdpa", NAME):
            return f"it was set to use {part.config._attn_implementation}"
    return None


def switch(model: Any) -> None:
    if not objection(model):
        register_transformers()
        model.set_attn_implementation(NAME)
