"""What goes in front of each of torch's modules: ours, with torch's strides and types.

Each leaves a call to torch's own code wherever someone could tell the difference.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Proxy
from torch.nn.utils.rnn import PackedSequence

from torchx_ops import nn as ours
from torchx_ops.block import plain
from torchx_ops.drop_in import fast_paths
from torchx_ops.nn.attention import hidden_keys
from torchx_ops.nn.recurrent import FusedRecurrence, States
from torchx_ops.nn.transformer import mixes_tokens, zero_hidden
from torchx_ops.ops import routing
from torchx_ops.ops.dtypes import any_autocast, autocast_down, autocast_dtype
from torchx_ops.ops.linear import linear
from torchx_ops.ops.pad import is_as_in_torch, pad
from torchx_ops.ops.tracing import COMPILER, TORCH_ONLY, TRANSFORM, traced_by

_PAD_NAMES = {
    "Constant": "constant",
    "Reflection": "reflect",
    "Replication": "replicate",
    "Circular": "circular",
}
_PAD_MODES = {
    getattr(nn, f"{name}Pad{axes}d"): mode
    for name, mode in _PAD_NAMES.items()
    for axes in (1, 2, 3)
}
_RECURRENT = {"LSTM": nn.LSTM, "GRU": nn.GRU, "RNN_TANH": nn.RNN, "RNN_RELU": nn.RNN}


def _has_our_ops(x: Tensor) -> bool:
    """A subclass, such as a sharded or a traced tensor, knows torch's ops alone."""
    tracers = traced_by(COMPILER | TORCH_ONLY)
    return (
        not tracers & TORCH_ONLY
        and (type(x) in (Tensor, nn.Parameter) or tracers == COMPILER)
        and routing.has_kernels(x)
    )


def on_cpu(x: Any) -> bool:
    """An fx Proxy has `is_cpu` too, but no branch may depend on it."""
    return isinstance(x, Tensor) and x.is_cpu


def runs_ours(module: nn.Module, stock: type, x: Tensor) -> bool:
    return _has_our_ops(x) and plain.is_unpatched(module, stock)


def leaves_layer_to_torch(x: Tensor) -> bool:
    """For a call that skips no padding."""
    return routing.prefers_torch("unpacked layer", x)


def run_original(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return plain.original_class(module).forward(module, *args, **kwargs)


class Linear(ours.Linear):
    def forward(self, input: Tensor) -> Tensor:
        if on_cpu(input) and runs_ours(self, nn.Linear, input):
            return linear(input, self.weight, self.bias)
        return run_original(self, input)


def norm_pays(x: Tensor, weight: Any) -> bool:
    """A GPU has fused norms already, and the compiler fuses them with their neighbours."""
    return on_cpu(x) and not (isinstance(weight, Proxy) or traced_by(COMPILER | TRANSFORM))


class LayerNorm(ours.LayerNorm):
    def forward(self, input: Tensor) -> Tensor:
        if (
            norm_pays(input, self.weight)
            and runs_ours(self, nn.LayerNorm, input)
            and not routing.is_small("LayerNorm module", input)
        ):
            return super().forward(input)
        return run_original(self, input)


class RMSNorm(ours.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        if runs_ours(self, nn.RMSNorm, x) and norm_pays(x, self.weight):
            return super().forward(x)
        return run_original(self, x)


class Dropout(ours.Dropout):
    def forward(self, input: Tensor) -> Tensor:
        is_ours = self.training and self.p and runs_ours(self, nn.Dropout, input)
        if not is_ours or routing.is_small("Dropout module", input):
            return run_original(self, input)
        if input.is_nested or input.layout != torch.strided or input.is_contiguous():
            return super().forward(input)
        if torch.compiler.is_compiling() or 0 in input.stride():
            return run_original(self, input)
        order = sorted(range(input.dim()), key=input.stride, reverse=True)
        return super().forward(input.permute(order)).movedim(tuple(range(input.dim())), order)


class Padding(nn.Module):
    padding: tuple[int, ...]

    def forward(self, input: Tensor) -> Tensor:
        stock = next(kind for kind in type(self).__mro__ if kind in _PAD_MODES)
        mode = _PAD_MODES[stock]
        if runs_ours(self, stock, input) and self._is_usual(input, mode):
            return pad(input, self.padding, mode, vars(self).get("value"))
        return run_original(self, input)

    def _is_usual(self, x: Tensor, mode: str) -> bool:
        if x.is_nested or x.is_quantized or routing.is_small("padding module", x):
            return False
        return is_as_in_torch(x, self.padding, mode)


class MultiheadAttention(ours.MultiheadAttention):
    def forward(self, query: Tensor, *args: Any, **kwargs: Any) -> Any:
        if runs_ours(self, nn.MultiheadAttention, query) and not leaves_layer_to_torch(query):
            return super().forward(query, *args, **kwargs)
        return run_original(self, query, *args, **kwargs)

    forward.__wrapped__ = nn.MultiheadAttention.forward  # type: ignore[attr-defined]

    def _stores_time_major(self, *arguments: Any) -> bool:
        return not fast_paths.attention_takes_it(self, *arguments)


def _runs_layers(module: nn.Module, stock: type, src: Tensor, skips: bool) -> bool:
    return runs_ours(module, stock, src) and (skips or not leaves_layer_to_torch(src))


def _run_torchs_encoder(module: Any, layer: Any, skips: bool, *args: Any) -> Tensor:
    """It gives what skipping the padding would have given."""
    output, hidden = run_original(module, *args), args[2]
    layers, norm = ([layer], None) if module is layer else (module.layers, module.norm)
    if not skips or hidden is None or output.dim() != 3 or mixes_tokens(layers, norm):
        return output
    only_hides = ((hidden != 0) == hidden_keys(hidden)).all()
    return zero_hidden(layer, output, hidden_keys(hidden) & only_hides)


def _like_torchs(output: Tensor, src: Tensor, layers: Any, norm: nn.Module | None) -> Tensor:
    if output.is_nested:
        return output
    # Torch's fused layer is one op to autocast.
    if any_autocast() and any(fast_paths.layer_takes_it(layer, src) for layer in layers):
        output = autocast_down(output)
    if src.is_contiguous() or norm is not None:
        return output
    # Off that path, a pre-norm layer's sums keep the order that src has in memory.
    if all(
        getattr(x, "norm_first", False) and not fast_paths.layer_takes_it(x, src) for x in layers
    ):
        laid_out = torch.empty_like(src, dtype=output.dtype)
        return output if output.stride() == laid_out.stride() else laid_out.copy_(output)
    return output.contiguous()


class TransformerEncoderLayer(ours.TransformerEncoderLayer):
    def forward(
        self,
        src: Tensor,
        src_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool = False,
        *,
        lengths: Tensor | None = None,
    ) -> Tensor:
        arguments = src, src_mask, src_key_padding_mask, is_causal
        skips = self.skip_padding and src_key_padding_mask is not None
        if lengths is None and not _runs_layers(self, nn.TransformerEncoderLayer, src, skips):
            return _run_torchs_encoder(self, self, self.skip_padding, *arguments)
        return _like_torchs(super().forward(*arguments, lengths=lengths), src, [self], None)


class TransformerEncoder(ours.TransformerEncoder):
    def forward(
        self,
        src: Tensor,
        mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool | None = None,
        *,
        lengths: Tensor | None = None,
        skip_padding: bool = False,
    ) -> Tensor:
        arguments = src, mask, src_key_padding_mask, is_causal
        skips = (skip_padding or self.skip_padding) and src_key_padding_mask is not None
        if lengths is None and (
            not _runs_layers(self, nn.TransformerEncoder, src, skips) or src.is_nested
        ):
            return _run_torchs_encoder(self, self.layers[0], self.skip_padding, *arguments)
        output = super().forward(*arguments, lengths=lengths, skip_padding=skip_padding)
        return _like_torchs(output, src, self.layers, self.norm)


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
        for_decoder: dict[str, Any] = {
            "tgt_mask": tgt_mask,
            "memory_mask": memory_mask,
            "tgt_key_padding_mask": tgt_key_padding_mask,
            "memory_key_padding_mask": memory_key_padding_mask,
            "tgt_is_causal": tgt_is_causal,
            "memory_is_causal": memory_is_causal,
        }
        if not (
            runs_ours(self, nn.Transformer, src)
            and isinstance(self.encoder, ours.TransformerEncoder)
            and has_plain_decoder(self)
            and _hides_all(memory_key_padding_mask, src_key_padding_mask)
        ):
            original = getattr(self, "_torchx_ops_original", nn.Transformer)
            for_encoder: dict[str, Any] = {
                "src_key_padding_mask": src_key_padding_mask,
                "src_is_causal": src_is_causal,
            }
            return original.forward(self, src, tgt, src_mask, **for_encoder, **for_decoder)
        memory = self.encoder(src, src_mask, src_key_padding_mask, src_is_causal, skip_padding=True)
        return self.decoder(tgt, memory, **for_decoder)


def has_plain_decoder(model: nn.Transformer) -> bool:
    """Whether the memory is read through masked attention alone."""
    decoder: Any = model.decoder
    return (
        plain.is_plain(model.encoder, nn.TransformerEncoder)
        and plain.is_plain(decoder, nn.TransformerDecoder)
        and all(
            plain.is_plain(layer, nn.TransformerDecoderLayer)
            and plain.is_plain(layer.multihead_attn, nn.MultiheadAttention)
            for layer in decoder.layers
        )
    )


def _hides_all(mask: Tensor | None, padding: Tensor | None) -> bool:
    if mask is None or padding is None or mask is padding:
        return mask is padding is not None
    if traced_by(COMPILER | TRANSFORM) or mask.shape != padding.shape:
        return False
    return bool((hidden_keys(mask) >= hidden_keys(padding)).all())


def _promoted(result: Tensor, state: Tensor) -> Tensor:
    """Under autocast torch's gates are 16-bit, but their sum with a float32 state is float32."""
    return result.to(torch.promote_types(result.dtype, state.dtype))


def _autocasts_on_gpu(x: Tensor) -> bool:
    return not x.is_cpu and autocast_dtype(x) is not None


class Recurrent(FusedRecurrence):
    def forward(
        self, input: Tensor | PackedSequence, hx: Any = None, *, lengths: Tensor | None = None
    ) -> tuple[Any, Any]:
        is_packed, is_lstm = isinstance(input, PackedSequence), self.mode == "LSTM"
        x = input.data if isinstance(input, PackedSequence) else input
        # There cuDNN or oneDNN chooses the types, by what the device can do.
        library_casts = any_autocast() and (
            _autocasts_on_gpu(x) or (is_lstm and not is_packed and not self.proj_size)
        )
        if lengths is None and (
            library_casts
            or not runs_ours(self, _RECURRENT[self.mode], x)
            or self.prefers_torch(x, is_dense=not is_packed)
        ):
            return run_original(self, input, hx)
        output, final = super().forward(input, hx, lengths=lengths)
        if not any_autocast() or self.mode.startswith("RNN"):
            return output, final
        state = x if hx is None else hx[1] if is_lstm else hx
        if self.proj_size:
            return output, (final[0], _promoted(final[1], state))
        final = tuple(_promoted(h, state) for h in final) if is_lstm else _promoted(final, state)
        if is_packed:
            return output._replace(data=_promoted(output.data, state)), final
        return _promoted(output, state), final

    def _run_dense(self, x: Tensor, states: States | None, axis: int) -> tuple[Tensor, States]:
        """Torch's output is time-major in memory, even with `batch_first`."""
        output, states = super()._run_dense(x if axis else x.transpose(0, 1), states, 1)
        return output if axis else output.transpose(0, 1), states


def _runs_cell(module: nn.Module, stock: type, x: Tensor) -> bool:
    return runs_ours(module, stock, x) and not (
        _autocasts_on_gpu(x) or routing.prefers_torch("recurrent cell", x)
    )


class LSTMCell(ours.LSTMCell):
    def forward(self, input: Tensor, hx: Any = None) -> tuple[Tensor, Tensor]:
        if not _runs_cell(self, nn.LSTMCell, input):
            return run_original(self, input, hx)
        h, c = super().forward(input, hx)
        state = input if hx is None else hx[1]
        return (_promoted(h, state), _promoted(c, state)) if any_autocast() else (h, c)


class GRUCell(ours.GRUCell):
    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        if not _runs_cell(self, nn.GRUCell, input):
            return run_original(self, input, hx)
        h = super().forward(input, hx)
        return _promoted(h, input if hx is None else hx) if any_autocast() else h


STAND_INS: dict[type[nn.Module], type[nn.Module]] = {
    nn.Linear: Linear,
    nn.LayerNorm: LayerNorm,
    nn.RMSNorm: RMSNorm,
    nn.Dropout: Dropout,
    nn.MultiheadAttention: MultiheadAttention,
    nn.TransformerEncoderLayer: TransformerEncoderLayer,
    nn.TransformerEncoder: TransformerEncoder,
    nn.Transformer: Transformer,
    nn.LSTMCell: LSTMCell,
    nn.GRUCell: GRUCell,
    **dict.fromkeys(_RECURRENT.values(), Recurrent),
    **dict.fromkeys(_PAD_MODES, Padding),
}
for _stock, _stand_in in STAND_INS.items():
    plain.register(_stock, _stand_in)
plain.register(nn.TransformerDecoder)
plain.register(nn.TransformerDecoderLayer)


def stock_base(kind: type) -> type[nn.Module] | None:
    return next((stock for stock in kind.__mro__ if stock in STAND_INS), None)
