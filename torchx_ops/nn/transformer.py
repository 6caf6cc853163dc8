import warnings
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchx_ops.nn.attention import MultiheadAttention, check_mask, hidden_keys
from torchx_ops.nn.dropout import Dropout
from torchx_ops.nn.layout import Layout, Packed, has_fixed_shapes, layout_for
from torchx_ops.nn.plain import is_plain, run_add_norm, run_dropout, run_linear


class _Masks(NamedTuple):
    attention: Tensor | None
    padding: Tensor | None
    is_causal: bool


class TransformerEncoderLayer(nn.TransformerEncoderLayer):
    """`torch.nn.TransformerEncoderLayer`, which given `lengths` works on the real tokens alone."""

    skip_padding = False  # whether to treat what a key-padding mask hides as `lengths` would

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | Callable[[Tensor], Tensor] = F.relu,
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        head_dim: int | None = None,
    ) -> None:
        shared: dict[str, Any] = {
            "batch_first": batch_first,
            "bias": bias,
            "device": device,
            "dtype": dtype,
        }
        heads = nhead if head_dim is None else 1
        options = (dim_feedforward, dropout, activation, layer_norm_eps)
        super().__init__(d_model, heads, *options, norm_first=norm_first, **shared)
        if head_dim is None:
            self.self_attn.__class__ = MultiheadAttention  # one seed gives torch's weights
        else:
            self.self_attn = MultiheadAttention(
                d_model, nhead, dropout, head_dim=head_dim, **shared
            )

    def forward(
        self,
        src: Tensor,
        src_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool = False,
        *,
        lengths: Tensor | None = None,
    ) -> Tensor:
        """Positions past `lengths` are never read, and come out as 0."""
        masks = _Masks(src_mask, src_key_padding_mask, is_causal)
        if src.is_nested:  # from torch's encoder, in inference
            sizes = [len(row) for row in src.unbind()]
            padded = self.forward(src.to_padded_tensor(0), *masks, lengths=torch.tensor(sizes))
            return torch.nested.as_nested_tensor(
                [x[:n] for x, n in zip(padded, sizes, strict=True)]
            )
        if lengths is None:
            if self.skip_padding and _may_skip([self], None, src, masks):
                return _on_visible_tokens(self, src, masks, self._encode)
            return self._encode(src, masks, None)
        return _on_real_tokens(
            self, self, src, lengths, lambda x, layout: self._encode(x, masks, layout)
        )

    def _encode(self, x: Tensor, masks: _Masks, layout: Layout | None) -> Tensor:
        """With a layout, x is its tokens."""
        if _has_own_blocks(self):
            return _run_padded(
                partial(nn.TransformerEncoderLayer.forward, self), self, x, masks, layout
            )
        if self.norm_first:
            attended = self._attend(self.norm1(x), masks, layout)
            normal, x = run_add_norm(self.dropout1, self.norm2, attended, x, return_sum=True)
            return x + run_dropout(self.dropout2, self._feed_forward(normal))
        x = run_add_norm(self.dropout1, self.norm1, self._attend(x, masks, layout), x)
        return run_add_norm(self.dropout2, self.norm2, self._feed_forward(x), x)

    def _attend(self, x: Tensor, masks: _Masks, layout: Layout | None) -> Tensor:
        attention: Any = self.self_attn
        if is_plain(attention, MultiheadAttention):
            if layout is None:
                return attention.forward(
                    x, x, x, masks.padding, False, masks.attention, is_causal=masks.is_causal
                )[0]
            if attention.bias_k is None and not attention.add_zero_attn:
                return attention.attend_to_tokens(x, layout, *masks)

        def attend(x: Tensor, src_mask: Any, src_key_padding_mask: Any, is_causal: bool) -> Tensor:
            options = {"attn_mask": src_mask, "key_padding_mask": src_key_padding_mask}
            return attention(x, x, x, need_weights=False, is_causal=is_causal, **options)[0]

        return _run_padded(attend, self, x, masks, layout)

    def _feed_forward(self, x: Tensor) -> Tensor:
        first, activation = self.linear1, self.activation
        hidden = run_linear(first, x)
        in_place = activation is F.relu and not hidden.requires_grad and is_plain(first, nn.Linear)
        hidden = hidden.relu_() if in_place else activation(hidden)
        return run_linear(self.linear2, run_dropout(self.dropout, hidden))


class TransformerEncoder(nn.TransformerEncoder):
    """`torch.nn.TransformerEncoder`, which given `lengths` packs the real tokens once."""

    skip_padding = False  # whether to treat what a key-padding mask hides as `lengths` would

    def __init__(
        self,
        encoder_layer: nn.TransformerEncoderLayer,
        num_layers: int,
        norm: nn.Module | None = None,
        enable_nested_tensor: bool = True,
        mask_check: bool = True,
    ) -> None:
        with warnings.catch_warnings():
            # Torch warns when its one fast path is ruled out. The kernels here run regardless.
            warnings.filterwarnings("ignore", "enable_nested_tensor is True")
            super().__init__(encoder_layer, num_layers, norm, enable_nested_tensor, mask_check)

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
        """Positions past `lengths` are never read, and come out as 0."""
        padding = src_key_padding_mask
        masks = _Masks(mask, padding, bool(is_causal))
        if lengths is not None:
            return _on_real_tokens(
                self,
                self.layers[0],
                src,
                lengths,
                lambda x, layout: self._finish(self._run(x, masks, layout)),
            )
        if (skip_padding or self.skip_padding) and _may_skip(self.layers, self.norm, src, masks):
            return _on_visible_tokens(
                self.layers[0], src, masks, lambda *call: self._finish(self._run(*call))
            )
        if padding is not None and mask is None and self._torch_skips_padding(src, padding):
            layout = Packed(padding.logical_not(), src.device)
            tokens = self._run(layout.pack(src), masks._replace(padding=None), layout)
            return self._finish(layout.unpack(tokens))
        return self._finish(self._run(src, masks, None))

    def _run(self, x: Tensor, masks: _Masks, layout: Layout | None) -> Tensor:
        layer: Any
        for layer in self.layers:
            if is_plain(layer, TransformerEncoderLayer):
                x = layer._encode(x, masks, layout)
            else:
                x = _run_padded(layer, layer, x, masks, layout)
        return x

    def _finish(self, x: Tensor) -> Tensor:
        return x if self.norm is None else self.norm(x)

    def _torch_skips_padding(self, src: Tensor, padding: Tensor) -> bool:
        """Whether torch would use nested tensors, which give 0 at the padding before `norm`."""
        first = self.layers[0]
        if (
            first.training
            or not (self.use_nested_tensor and torch.backends.mha.get_fastpath_enabled())
            or src.dim() != 3
            or padding.shape != src.shape[:2]
            or torch.is_autocast_enabled()
            or (
                torch.is_grad_enabled() and any(x.requires_grad for x in (src, *first.parameters()))
            )
            or (torch.compiler.is_compiling() and self.mask_check)
            or torch._C._are_functorch_transforms_active()
            or src.is_meta
        ):
            return False
        if not _only_hides(padding):
            return False  # torch would take a finite bias for padding
        hidden = hidden_keys(padding)
        return not (self.mask_check and (hidden[:, :-1] > hidden[:, 1:]).any())


def _on_real_tokens(
    owner: nn.Module,
    layer: Any,
    src: Tensor,
    lengths: Tensor,
    run: Callable[[Tensor, Layout], Tensor],
) -> Tensor:
    name = type(owner).__name__
    if src.dim() != 3:
        raise RuntimeError(f"{name}: lengths need a batched src of 3 axes, got {tuple(src.shape)}")
    axis = 0 if layer.self_attn.batch_first else 1
    layout = layout_for(name, lengths, src, axis)
    return layout.unpack(run(layout.pack(src, axis), layout), axis)


def _only_hides(padding: Tensor) -> bool:
    """Whether the mask is known to hold no finite bias."""
    if padding.dtype == torch.bool:
        return True
    return not (
        torch.compiler.is_compiling()
        or padding.requires_grad
        or ((padding != 0) != hidden_keys(padding)).any()
    )


def _has_own_blocks(layer: Any) -> bool:
    kind, torchs = type(layer), nn.TransformerEncoderLayer
    return kind._sa_block is not torchs._sa_block or kind._ff_block is not torchs._ff_block


def _acts_on_each_token(module: Any) -> bool:
    kinds = (
        nn.Linear,
        nn.LayerNorm,
        nn.RMSNorm,
        nn.Dropout,
        nn.Identity,
        nn.ReLU,
        nn.GELU,
        nn.SiLU,
        Dropout,
        MultiheadAttention,
    )
    return module is None or any(type(module).forward is kind.forward for kind in kinds)


def _may_skip(layers: Iterable[Any], norm: Any, src: Tensor, masks: _Masks) -> bool:
    """Whether the padding is plain, and nothing but masked attention passes between tokens."""
    return (
        masks.padding is not None
        and src.dim() == 3
        and not has_fixed_shapes(src)
        and _acts_on_each_token(norm)
        and all(
            type(layer).forward is TransformerEncoderLayer.forward
            and not _has_own_blocks(layer)
            and all(map(_acts_on_each_token, layer.children()))
            for layer in layers
        )
        and _only_hides(masks.padding)
    )


def _on_visible_tokens(
    layer: Any, src: Tensor, masks: _Masks, run: Callable[..., Tensor]
) -> Tensor:
    assert masks.padding is not None
    axis = 0 if layer.self_attn.batch_first else 1
    check_mask("src_key_padding_mask", masks.padding, (src.shape[axis], src.shape[1 - axis]))
    layout = Packed(~hidden_keys(masks.padding), src.device)
    if masks.attention is None:  # any other mask puts the tokens back among their padding
        masks = masks._replace(padding=None)
    return layout.unpack(run(layout.pack(src, axis), masks, layout), axis)


def _run_padded(
    run: Callable[..., Tensor], layer: Any, x: Tensor, masks: _Masks, layout: Layout | None
) -> Tensor:
    """Calls code that is not ours as torch would: on the padded batch, with float masks."""

    def additive(mask: Tensor | None) -> Tensor | None:
        if mask is None or mask.dtype != torch.bool:
            return mask
        return x.new_zeros(mask.shape).masked_fill(mask, -torch.inf)

    padding = additive(masks.padding)
    run = partial(run, src_mask=additive(masks.attention), is_causal=masks.is_causal)
    if layout is None:
        return run(x, src_key_padding_mask=padding)
    if layout.real is not None:
        real = layout.real.to(x.device)
        padding = (x.new_zeros(()) if padding is None else padding).where(real, -torch.inf)
    axis = 0 if layer.self_attn.batch_first else 1
    return layout.pack(run(layout.unpack(x, axis), src_key_padding_mask=padding), axis)
