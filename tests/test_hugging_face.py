import copy

import pytest
import torch
from torch.testing import assert_close

import torchx_ops as tx
from tests.ops.harness import KernelCalls

transformers = pytest.importorskip("transformers")

SIZES = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4}
T5 = {
    "vocab_size": 50,
    "d_model": 16,
    "d_kv": 4,
    "d_ff": 8,
    "num_layers": 1,
    "num_heads": 4,
    "decoder_start_token_id": 0,
}
LEFT = (torch.arange(7) >= torch.tensor([[0], [3], [5]])).long()
MODELS = {
    "bert": ("AutoModelForMaskedLM", {**SIZES, "intermediate_size": 8}),
    "gpt2": ("AutoModelForCausalLM", {**SIZES, "bos_token_id": 0, "eos_token_id": 0}),
    "llama": ("AutoModelForCausalLM", {**SIZES, "intermediate_size": 8, "num_key_value_heads": 2}),
    "t5": ("AutoModelForSeq2SeqLM", T5),
}


def build(name, **options):
    kind, sizes = MODELS[name]
    config = transformers.AutoConfig.for_model(name, **sizes, initializer_range=0.5)
    return getattr(transformers, kind).from_config(config, **options).eval()


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(
    "mask", [LEFT, LEFT.flip(1), torch.ones_like(LEFT)], ids=["left", "right", "none"]
)
def test_outputs_gradients_and_generation_match(name, mask):
    theirs, tokens = build(name), torch.randint(3, 50, (3, 7))
    ours = tx.accelerate(copy.deepcopy(theirs))
    inputs = {"input_ids": tokens, "attention_mask": mask}

    def results(model):
        logits = model(**inputs, labels=tokens).logits[mask.bool()]
        return logits, torch.autograd.grad(logits.sin().mean(), model.parameters())

    with KernelCalls() as mode:
        actual = results(ours)
    assert any("attention" in op.name() for op, _ in mode.calls)
    assert_close(actual, results(theirs), rtol=1e-3, atol=1e-4)
    if name != "bert":
        options = {"max_new_tokens": 8, "do_sample": False, "pad_token_id": 0}
        assert ours.generate(**inputs, **options).equal(theirs.generate(**inputs, **options))


def test_registering_is_enough():
    tx.register_transformers()
    model = build("gpt2", attn_implementation="torchx_ops")
    with KernelCalls() as mode:
        model(LEFT, attention_mask=LEFT)
    assert [args[3].dtype for _, args in mode.calls] == [torch.bool] * 2


def test_capped_scores_are_left_alone_or_refused():
    config = transformers.Gemma2Config(
        **SIZES, intermediate_size=8, num_key_value_heads=2, head_dim=4
    )
    model = tx.accelerate(transformers.AutoModel.from_config(config, attn_implementation="eager"))
    assert (
        "left alone: it caps its scores (attn_logit_softcapping)"
        in tx.acceleration_report(model)[""]
    )
    tx.register_transformers()
    model.set_attn_implementation("torchx_ops")
    with pytest.raises(ValueError, match="no softcap"):
        model(LEFT)


@pytest.mark.parametrize(
    ("attribute", "value", "reason"),
    [
        ("_supports_sdpa", False, "GPT2Model does not support scaled_dot_product_attention"),
        ("_can_set_attn_implementation", lambda: False, "through transformers' AttentionInterface"),
    ],
)
def test_report_says_why_attention_stays(attribute, value, reason):
    model = build("gpt2").transformer
    setattr(model, attribute, value)
    assert reason in tx.acceleration_report(tx.accelerate(model))[""]
