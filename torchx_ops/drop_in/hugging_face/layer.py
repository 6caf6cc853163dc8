"""A mapped family's layer: it packs its tokens, runs one block, and unpacks them."""

import functools
import inspect
import operator
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from torchx_ops.block import plain
from torchx_ops.block.description import Attention, Block
from torchx_ops.block.layout import Packed
from torchx_ops.block.parts import NOTHING
from torchx_ops.block.run import Cache, Context, run_block
from torchx_ops.drop_in.families.family import Family
from torchx_ops.drop_in.hugging_face import attention, library
from torchx_ops.drop_in.hugging_face.call import (
    CURRENT,
    KEYWORD,
    Call,
    arrange,
    rotation,
    starts_each_row,
)
from torchx_ops.drop_in.hugging_face.obstacles import RECORDERS, obstacle_in
from torchx_ops.drop_in.torch_modules import leaves_layer_to_torch, runs_ours

# The arguments that a block honours, and those that neither "sdpa" nor "eager" reads.
_KNOWN = frozenset(
    [
        *(
            "hidden_states",
            "attention_mask",
            "position_embeddings",
            "position_bias",
            "cache",
            "is_causal",
        ),
        *("position_ids", "use_cache", "output_hidden_states", "return_dict", "token_type_ids"),
        *("labels", "shift_labels", "num_items_in_batch", "seq_idx"),
        *("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"),
    ]
)
# Where the probe hears why a layer ran its own code.
REFUSALS: ContextVar[list[str] | None] = ContextVar("refusals", default=None)


class RefusedError(Exception):
    """Before anything has changed."""


def positional_names(function: Callable[..., Any]) -> list[str]:
    parameters = list(inspect.signature(function).parameters.values())[1:]
    return [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]


def methods_for(kind: Any, family: Family) -> dict[str, Any]:
    names, attention_of = positional_names(kind.forward), operator.attrgetter(family.attention)

    @functools.wraps(kind.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        call = kwargs.pop(KEYWORD, None)
        if torch.compiler.is_compiling():
            return kind.forward(self, *args, **kwargs)
        if not family.passes_keywords:
            call = CURRENT.get()
        arguments = dict(zip(names, args, strict=False), **kwargs)
        try:
            x = arguments.get("hidden_states")
            if not (isinstance(x, Tensor) and runs_ours(self, kind, x) and x.dim() == 3):
                raise RefusedError("its code is patched, or is being traced")
            if call is not None and call.kept is not None:  # its model has looked for obstacles
                block = family.block(self)
            elif leaves_layer_to_torch(x):
                raise RefusedError("it skips no padding on this device")
            else:
                block = describe(self, family, RECORDERS if call else ())
            rule, context = prepare(
                block.attention, attention_of(self), x, arguments, call or Call()
            )
        except RefusedError as reason:
            if (refusals := REFUSALS.get()) is not None:
                refusals.append(str(reason))
        else:
            layout, block = context.layout, Block(rule, *block[1:])
            output = layout.unpack(run_block(block, layout.pack(x), context))
            return (output,) if family.returns_tuple else output
        return kind.forward(self, *args, **kwargs)

    return {"forward": forward}


def describe(layer: Any, family: Family, allowed_hooks: tuple[str, ...] = RECORDERS) -> Block:
    if obstacle := obstacle_in(layer, allowed_hooks):
        raise RefusedError(f"its {obstacle}")
    try:
        return family.block(layer)
    except AttributeError as error:
        raise RefusedError(f"a part of it is replaced ({error})") from None


def obstacle(layer: Any, kind: type, family: Family) -> str | None:
    """Why the layer would run its own code, whatever the call."""
    if "forward" in vars(layer) or not plain.is_unpatched(layer, kind):
        return "its code is patched"
    try:
        describe(layer, family)
    except RefusedError as reason:
        return str(reason)
    return None


def prepare(
    rule: Attention,
    module: Any,
    x: Tensor,
    arguments: dict[str, Any],
    call: Call,
    may_pack: bool = True,
) -> tuple[Attention, Context]:
    """The attention that this call asks of the module, and the rest of what a block needs."""
    for name in arguments.keys() - _KNOWN:
        if arguments[name] is not None and arguments[name] is not False:
            raise RefusedError(f"it is given {name}")
    config = vars(module).get("config")  # a family with none has only eager attention
    implementation = "eager" if config is None else config._attn_implementation
    mask, bias = arguments.get("attention_mask"), arguments.get("position_bias")
    if call.records_attention or not call.once(attention.is_stock, implementation):
        raise RefusedError(f"its attention is {implementation}, or is recorded")
    is_sdpa = implementation == "sdpa"
    if mask is not None and not (
        type(mask) is Tensor
        and mask.dim() == 4
        and (mask.is_floating_point() or (is_sdpa and mask.dtype == torch.bool))
    ):
        raise RefusedError("its mask is of an unknown kind")
    if (is_sdpa and rule.softcap is not None) or (bias is not None and config is not None):
        raise RefusedError("its attention function treats a cap or a bias in its own way")

    batch, width, _ = x.shape
    causal = rule.causal if arguments.get("is_causal") is None else bool(arguments["is_causal"])
    window = rule.window and (rule.window[0], 0 if causal else rule.window[0])
    source = mask if may_pack else None
    layout, follows_rule = call.once(arrange, batch, width, source, call.kept, causal, window)
    position_bias: Any = None
    if bias is not None:  # the same for each row
        follows_rule = follows_rule and call.once(starts_each_row, layout)
        if follows_rule:
            position_bias = call.once(operator.getitem, bias, 0)
        else:
            mask = bias if mask is None else call.once(operator.add, bias, mask)
    cache = arguments.get("cache")
    if cache is not None and not _is_unused(cache, module.layer_idx):
        follows_rule = follows_rule and not isinstance(layout, Packed)
    if follows_rule:
        mask = None
    else:
        causal, window = causal and is_sdpa and mask is None and width > 1, None

    rotate, key_type = NOTHING, None
    if (tables := arguments.get("position_embeddings")) is not None:
        rotate, key_type = call.once(rotation, layout, *tables), tables[0].dtype  # type: ignore[assignment]
        if rotate is None:
            raise RefusedError("its rotary tables are of an unknown kind")
    store = None
    if cache is not None:
        store = _storing(
            cache, module.layer_idx, key_type, follows_rule and isinstance(layout, Packed)
        )
    if (causal, window) != (rule.causal, rule.window):
        rule = rule._replace(causal=causal, window=window)
    return rule, Context(layout, mask, position_bias, rotate, store)


def _is_unused(cache: Any, index: int) -> bool:
    """If so, it gives back just the keys and values that it is given."""
    is_dynamic = type(cache) is library.load("cache_utils").DynamicCache
    return is_dynamic and cache.get_seq_length(index) == 0


def _storing(cache: Any, index: int, key_type: torch.dtype | None, is_enough: bool) -> Cache:
    if type(cache).__module__ != "transformers.cache_utils" or not hasattr(cache, "layers"):
        raise RefusedError(f"its cache is a {type(cache).__name__}")

    def store(key: Tensor, value: Tensor) -> tuple[Tensor, ...] | None:
        if key_type is not None and key_type != key.dtype:  # autocast does not round the rotation
            key = key.to(torch.promote_types(key.dtype, key_type))
        seen = cache.update(key, value, index)
        return None if is_enough else seen

    return store
