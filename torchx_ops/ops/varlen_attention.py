from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchx_ops.ops import attention as padded
from torchx_ops.ops.dtypes import any_autocast, autocast_down
from torchx_ops.ops.lengths import offsets_on_device
from torchx_ops.ops.wiring import Gradients, Op


def varlen_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_offsets: Tensor,
    key_offsets: Tensor,
    *,
    max_query_length: int,
    max_key_length: int,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    causal_align: str = "top_left",
) -> Tensor:
    """`attention` on sequences packed end to end as (tokens, heads, dim).

    Sequence i holds tokens `offsets[i]` to `offsets[i + 1]`, and the first offset is 0. Tokens past
    the last offset are padding. The maximum lengths may be any upper bounds.
    """
    op = "varlen_attention"
    if (
        not enable_gqa
        and len(q := query.shape) == len(k := key.shape) == 3
        and k[1] not in (1, q[1])
    ):
        raise RuntimeError(
            f"{op}: grouped heads need enable_gqa=True, got {query.shape[1]} query heads "
            f"and {key.shape[1]} key heads"
        )
    if any_autocast():
        query, key, value = autocast_down(query), autocast_down(key), autocast_down(value)
    return OP(
        query,
        key,
        value,
        offsets_on_device(op, "query_offsets", query_offsets, query, max_query_length),
        offsets_on_device(op, "key_offsets", key_offsets, key, max_key_length),
        max_query_length,
        max_key_length,
        *padded.kernel_options(op, query, dropout_p, scale, is_causal, causal_align),
    )[0]


def _pad(packed: Tensor, offsets: Tensor, max_length: int) -> Tensor:
    """(batch, heads, width, dim), with anything at all past each sequence's length."""
    tokens = packed.shape[0]
    index = offsets[:-1, None] + torch.arange(min(max_length, tokens), device=packed.device)
    return packed[index.clamp(max=tokens - 1)].transpose(1, 2)


def _composite(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_offsets: Tensor,
    key_offsets: Tensor,
    max_query_length: int,
    max_key_length: int,
    *options: Any,
) -> tuple[Tensor]:
    (output,) = padded.composite(
        _pad(query, query_offsets, max_query_length),
        _pad(key, key_offsets, max_key_length),
        _pad(value, key_offsets, max_key_length),
        None,
        query_offsets.diff(),
        key_offsets.diff(),
        *options,
    )
    # Tokens past the last offset read a row of zeros that is added after the batch.
    tokens = torch.arange(query.shape[0], device=query.device)
    sequence = (tokens[:, None] >= query_offsets[1:]).sum(1)
    position = (tokens - query_offsets[sequence]).clamp(max=output.shape[2])
    return (F.pad(output, (0, 0, 0, 1, 0, 0, 0, 1))[sequence, :, position],)


def _backward(grads: Gradients, saved: Sequence[Any], needed: Sequence[bool]) -> Gradients:
    output, *others = saved
    return BACKWARD(grads[0], output.detach(), *others)


OP = Op(
    "varlen_attention",
    composite=_composite,
    fake=padded.fake,
    save=padded.save_all,
    backward=_backward,
    statistics=1,
)
BACKWARD = Op(
    "varlen_attention_backward",
    composite=padded.differentiate(_composite, 3),
    fake=padded.fake_gradients,
)
