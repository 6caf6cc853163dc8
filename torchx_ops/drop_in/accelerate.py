from typing import Any, TypeVar

from torch import nn
from torch.nn.utils.parametrize import is_parametrized

from torchx_ops import nn as ours
from torchx_ops.drop_in import hugging_face
from torchx_ops.drop_in.classes import REPLACEMENTS, Transformer, original_of, replacement_for

Model = TypeVar("Model", bound=nn.Module)

_OURS = tuple(set(REPLACEMENTS.values()))
_ENCODERS = (ours.TransformerEncoder, ours.TransformerEncoderLayer)


def accelerate(model: Model, *, skip_padding: bool = False) -> Model:
    """Runs the model's attention, encoder, recurrent, dropout and padding modules on our kernels.

    Only their classes change, so parameters, hooks and the `state_dict` stay as they are. With
    `skip_padding`, encoders do no work on tokens that a key-padding mask hides, and give 0 there.
    """
    for module in model.modules():
        if hugging_face.is_model(module):
            hugging_face.switch(module)
        elif original_of(type(module)) and not isinstance(module, _OURS) and not _objection(module):
            kind: type = type(module)
            module.__class__ = replacement_for(kind)
    if skip_padding:
        for module in model.modules():
            if _is_plain_transformer(module):
                module.__class__ = Transformer
        if not _has_readers_of_padding(model):
            for encoder in _outermost_encoders(model):
                encoder.skip_padding = True
    return model


def acceleration_report(model: nn.Module) -> dict[str, str]:
    """For each module that `accelerate` looks at: "accelerated", or why it is not."""
    report, encoders, readers = {}, _outermost_encoders(model), _has_readers_of_padding(model)
    for name, module in model.named_modules():
        if hugging_face.is_model(module):
            report[name] = _verdict(
                hugging_face.is_switched(module), hugging_face.objection(module)
            )
        elif isinstance(module, _OURS) or original_of(type(module)):
            report[name] = _verdict(isinstance(module, _OURS), _objection(module))
        if isinstance(module, Transformer):
            report[name] = "skips the padding that memory_key_padding_mask hides too"
        elif module in encoders and (module.skip_padding or readers):
            report[name] += (
                ", and skips padding"
                if module.skip_padding
                else ", but other attention may read its padding, so it skips none"
            )
    return report


def _verdict(accelerated: bool, objection: str | None) -> str:
    return (
        "accelerated" if accelerated else f"left alone: {objection or 'accelerate was not called'}"
    )


def _objection(module: nn.Module) -> str | None:
    if is_parametrized(module):
        return "it has parametrizations"
    original = original_of(type(module))
    if "forward" in vars(module) or (original and type(module).forward is not original.forward):
        return "it has its own forward"
    if isinstance(module, nn.Dropout) and module.inplace:
        return "it works in place"
    return None


def _is_plain_transformer(module: nn.Module) -> bool:
    return (
        type(module) is nn.Transformer
        and isinstance(module.encoder, ours.TransformerEncoder)
        and type(module.decoder) is nn.TransformerDecoder
        and all(type(layer) is nn.TransformerDecoderLayer for layer in module.decoder.layers)
    )


def _outermost_encoders(module: nn.Module) -> list[Any]:
    if isinstance(module, _ENCODERS):
        return [module]
    # Code that is not ours may read what these hold in any way.
    if isinstance(module, nn.Transformer | nn.TransformerEncoder | nn.TransformerEncoderLayer):
        return []
    return [encoder for child in module.children() for encoder in _outermost_encoders(child)]


def _has_readers_of_padding(module: nn.Module) -> bool:
    """Attention outside the encoders may take their padded rows as keys or as queries."""
    if isinstance(module, _ENCODERS):
        return False
    return isinstance(module, nn.MultiheadAttention) or any(
        map(_has_readers_of_padding, module.children())
    )
