import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchx_ops.nn.attention import MultiheadAttention
from torchx_ops.nn.layout import Layout, Packed, layout_for
from torchx_ops.ops.dropout import dropout
from torchx_ops.ops.dropout_add_layer_norm import dropout_add_layer_norm


class TransformerEncoderLayer(nn.TransformerEncoderLayer):
    """`torch.nn.TransformerEncoderLayer`, which given `lengths` works on the real tokens alone."""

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
        layout: Layout | None = None,
    ) -> Tensor:
        """Positions past `lengths` come out as 0. With an encoder's `layout`, src is its tokens."""
        masks = {
            "attn_mask": src_mask,
            "key_padding_mask": src_key_padding_mask,
            "is_causal": is_causal,
        }
        if lengths is None:
            return self._encode(src, masks if layout is None else {**masks, "layout": layout})
        axis = _batch_axis("TransformerEncoderLayer", self, src)
        layout = layout_for("TransformerEncoderLayer", lengths, src.movedim(axis, 0))
        tokens = self._encode(layout.pack(src.movedim(axis, 0)), {**masks, "layout": layout})
        return layout.unpack(tokens).movedim(0, axis).contiguous()

    def _encode(self, x: Tensor, options: dict[str, Any]) -> Tensor:
        def attend(x: Tensor) -> Tensor:
            return self.self_attn(x, x, x, need_weights=False, **options)[0]

        def feed_forward(x: Tensor) -> Tensor:
            return self.linear2(_drop(self.dropout, self.activation(self.linear1(x))))

        if self.norm_first:
            normal, x = _add_norm(self.dropout1, self.norm2, attend(self.norm1(x)), x)
            return x + _drop(self.dropout2, feed_forward(normal))
        x = _add_norm(self.dropout1, self.norm1, attend(x), x)[0]
        return _add_norm(self.dropout2, self.norm2, feed_forward(x), x)[0]


class TransformerEncoder(nn.TransformerEncoder):
    """`torch.nn.TransformerEncoder`, which given `lengths` packs the real tokens once."""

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
    ) -> Tensor:
        """Positions past `lengths` are never read, and come out as 0."""
        padding = src_key_padding_mask
        if lengths is not None:
            axis = _batch_axis("TransformerEncoder", self.layers[0], src)
            layout = layout_for("TransformerEncoder", lengths, src.movedim(axis, 0))
            tokens = self._run(layout.pack(src.movedim(axis, 0)), mask, padding, is_causal, layout)
            return layout.unpack(self._finish(tokens)).movedim(0, axis).contiguous()
        if padding is not None and mask is None and self._torch_skips_padding(src, padding):
            layout = Packed(padding.logical_not(), src.device)
            return self._finish(
                layout.unpack(self._run(layout.pack(src), None, None, is_causal, layout))
            )
        return self._finish(self._run(src, mask, padding, is_causal, None))

    def _run(
        self,
        x: Tensor,
        mask: Tensor | None,
        padding: Tensor | None,
        is_causal: bool | None,
        layout: Layout | None,
    ) -> Tensor:
        masks = {"src_mask": mask, "src_key_padding_mask": padding, "is_causal": bool(is_causal)}
        for layer in self.layers:
            if layout is None:
                x = layer(x, **masks)
            elif _takes_layout(layer):
                x = layer(x, **masks, layout=layout)
            else:
                x = _run_padded(layer, x, layout, masks)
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
        hidden = padding if padding.dtype == torch.bool else padding.isneginf()
        if padding.dtype != torch.bool and (
            torch.compiler.is_compiling() or ((padding != 0) != hidden).any()
        ):
            return False  # torch would take a finite bias for padding
        return not (self.mask_check and (hidden[:, :-1] > hidden[:, 1:]).any())


def _batch_axis(owner: str, layer: Any, src: Tensor) -> int:
    if src.dim() != 3:
        raise RuntimeError(f"{owner}: lengths need a batched src of 3 axes, got {tuple(src.shape)}")
    return 0 if layer.self_attn.batch_first else 1


def _takes_layout(layer: nn.Module) -> bool:
    return (
        type(layer).forward is TransformerEncoderLayer.forward
        and type(layer.self_attn).forward is MultiheadAttention.forward  # type: ignore[union-attr]
    )


def _run_padded(layer: Any, tokens: Tensor, layout: Layout, masks: dict[str, Any]) -> Tensor:
    """Runs a layer of torch's, or the user's own, which needs the padding and a mask for it."""
    hidden = ~layout.real.to(tokens.device)
    padding = masks["src_key_padding_mask"]
    if padding is not None:
        hidden = padding.masked_fill(hidden, True if padding.dtype == torch.bool else -torch.inf)
    padded = layout.unpack(tokens)
    axis = _batch_axis("TransformerEncoder", layer, padded)
    output = layer(padded.movedim(0, axis), **{**masks, "src_key_padding_mask": hidden})
    return layout.pack(output.movedim(axis, 0))


def _is_plain(module: nn.Module, kind: type) -> bool:
    """Whether a kernel may stand in for the module: nobody has replaced it or hooked into it."""
    hooks = (module._forward_hooks, module._forward_pre_hooks, module._backward_hooks)
    return type(module) is kind and not any(hooks)


def _drop(module: nn.Dropout, x: Tensor) -> Tensor:
    return dropout(x, module.p, module.training) if _is_plain(module, nn.Dropout) else module(x)


def _add_norm(drop: nn.Dropout, norm: nn.LayerNorm, x: Tensor, residual: Tensor) -> Any:
    """The norm of drop(x) + residual, and that sum."""
    if not (_is_plain(drop, nn.Dropout) and _is_plain(norm, nn.LayerNorm)):
        total = residual + _drop(drop, x)
        return norm(total), total
    options: dict[str, Any] = {"p": drop.p, "training": drop.training, "eps": norm.eps}
    return dropout_add_layer_norm(x, residual, norm.weight, norm.bias, **options, return_sum=True)
