"""Which of our classes stands in for which of torch's."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import padding

from torchx_ops import nn as ours
from torchx_ops.nn.attention import hidden_keys
from torchx_ops.ops.pad import pad

_PAD_MODES = {
    padding._ConstantPadNd: "constant",
    padding._ReflectionPadNd: "reflect",
    padding._ReplicationPadNd: "replicate",
    padding._CircularPadNd: "circular",
}


class Padding(nn.Module):
    """Goes in front of any of torch's padding modules."""

    padding: tuple[int, ...]

    def forward(self, input: Tensor) -> Tensor:
        if (
            input.is_nested or input.is_quantized or input.numel() < 2**17
        ):  # torch's call costs less
            return super().forward(input)
        mode = next(mode for kind, mode in _PAD_MODES.items() if isinstance(self, kind))
        return pad(
            input, self.padding, mode, getattr(self, "value", None) if mode == "constant" else None
        )


class Transformer(nn.Transformer):
    """Lets the encoder skip its padding in the calls whose decoder cannot see it."""

    def forward(
        self,
        src: Tensor,
        tgt: Tensor,
        src_mask: Tensor | None = None,
        tgt_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        tgt_key_padding_mask: Tensor | None = None,
        memory_key_padding_mask: Tensor | None = None,
        src_is_causal: bool | None = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
    ) -> Tensor:
        unseen = _hides_all(memory_key_padding_mask, src_key_padding_mask)
        memory = self.encoder(
            src,
            mask=src_mask,
            src_key_padding_mask=src_key_padding_mask,
            is_causal=src_is_causal,
            skip_padding=unseen,
        )
        return self.decoder(
            tgt,
            memory,
            tgt_mask=tgt_mask,
            memory_mask=memory_mask,
            tgt_key_padding_mask=tgt_key_padding_mask,
            memory_key_padding_mask=memory_key_padding_mask,
            tgt_is_causal=tgt_is_causal,
            memory_is_causal=memory_is_causal,
        )


def _hides_all(mask: Tensor | None, padding: Tensor | None) -> bool:
    if mask is None or padding is None or mask is padding:
        return mask is padding
    if (
        torch.compiler.is_compiling()
        or torch._C._are_functorch_transforms_active()
        or mask.shape != padding.shape
    ):
        return False
    return bool((hidden_keys(mask) >= hidden_keys(padding)).all())


REPLACEMENTS: dict[type[nn.Module], type[nn.Module]] = {
    nn.MultiheadAttention: ours.MultiheadAttention,
    nn.TransformerEncoderLayer: ours.TransformerEncoderLayer,
    nn.TransformerEncoder: ours.TransformerEncoder,
    nn.LSTM: ours.LSTM,
    nn.GRU: ours.GRU,
    nn.RNN: ours.RNN,
    nn.LSTMCell: ours.LSTMCell,
    nn.GRUCell: ours.GRUCell,
    nn.Dropout: ours.Dropout,
    **dict.fromkeys(_PAD_MODES, Padding),
}


def original_of(kind: type) -> type[nn.Module] | None:
    return next((original for original in REPLACEMENTS if issubclass(kind, original)), None)


@functools.cache
def replacement_for(kind: type) -> type[nn.Module]:
    """For a subclass of one of torch's, a class that extends both it and ours."""
    if kind in REPLACEMENTS:
        return REPLACEMENTS[kind]
    original = original_of(kind)
    assert original is not None

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _blank, (kind,), self.__getstate__()  # pickle cannot find this class by its name

    members = {"__reduce_ex__": reduce, "__init__": kind.__init__}  # type: ignore[misc]
    return type(kind.__name__, (REPLACEMENTS[original], kind), members)


def _blank(kind: type) -> nn.Module:
    return object.__new__(replacement_for(kind))
