"""The code around an accelerated Hugging Face model works as before."""

import copy
import inspect

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import torchx_ops as tx
from tests.builds import python
from tests.drop_in.models import OnAConstant
from tests.hugging_face.mapped import (
    MASKS,
    RIGHT,
    assert_same,
    batch,
    build,
    config_of,
    gradients,
    labelled,
    rows_through_blocks,
    transformers,
    twins,
)
from tests.ops.harness import kernels

T5 = {
    "vocab_size": 50,
    "d_model": 16,
    "d_kv": 4,
    "d_ff": 8,
    "num_layers": 1,
    "num_heads": 4,
    "decoder_start_token_id": 0,
}
NEOX = {
    "vocab_size": 50,
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 8,
}


@pytest.mark.parametrize(("name", "sizes"), [("bert", {}), ("gpt_neox", NEOX)])
def test_the_config_and_the_models_that_share_it_stay(name, sizes):
    config = config_of(name, **sizes)
    first, second = (transformers.AutoModel.from_config(config).eval() for _ in range(2))
    before, inputs = copy.deepcopy(vars(config)), batch(RIGHT)
    tx.accelerate(first)
    assert vars(config) == before and first.config is second.config
    assert "attention" in kernels(lambda: first(**inputs)) and not kernels(lambda: second(**inputs))


def test_other_families_get_linear_layers_norms_and_attention(our_kernels):
    (ours, theirs), inputs = (
        twins(build("t5", "ForSeq2SeqLM", **T5), skip_padding=True),
        labelled(RIGHT),
    )
    assert {"linear", "norm", "attention"} <= kernels(lambda: ours(**inputs))
    assert_same(gradients(ours, ours(**inputs).loss), gradients(theirs, theirs(**inputs).loss))
    verdict = tx.acceleration_report(ours)[""]
    assert "module by module" in verdict and "skip_padding has no effect" in verdict


def test_a_model_that_is_not_on_sdpa_keeps_its_attention():
    model = tx.accelerate(build("gpt_neox", attention="eager", **NEOX))
    assert "its attention is eager" in tx.acceleration_report(model)["layers.0.attention"]
    assert "attention" not in kernels(lambda: model(**batch(RIGHT)))


def test_restore_is_the_exact_inverse():
    model = build("gpt2", "ForCausalLM")
    before = [(type(each), set(vars(each))) for each in model.modules()]
    tx.restore(tx.accelerate(model, skip_padding=True, skip_logits=True))
    assert [(type(each), set(vars(each))) for each in model.modules()] == before
    assert not kernels(lambda: model(**batch(RIGHT)))


def test_pickles_run_on_our_kernels_in_a_new_process(tmp_path):
    models = [
        build("bert", "ForMaskedLM"),
        build("gpt2"),
        build("llama"),
        build("gpt_neox", **NEOX),
    ]
    inputs = batch(RIGHT)
    pairs = [(tx.accelerate(model), model(**inputs)[0].detach()) for model in models]
    torch.save((pairs, inputs), tmp_path / "models.pt")
    code = f"""
import torch
pairs, inputs = torch.load({str(tmp_path / "models.pt")!r}, weights_only=False)
from tests.ops.harness import kernels
for model, expected in pairs:
    assert model(**inputs)[0].equal(expected) and "attention" in kernels(lambda: model(**inputs))
"""
    result = python("-c", code)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("name", ["bert", "llama", "gpt2"])
def test_save_pretrained_writes_the_same_files(name, tmp_path):
    ours, theirs = twins(build(name, "ForSequenceClassification"), skip_padding=True)
    written = []
    for folder, model in (("ours", ours), ("theirs", theirs)):
        model.save_pretrained(tmp_path / folder)
        written.append({path.name: path.read_bytes() for path in (tmp_path / folder).iterdir()})
    assert written[0] == written[1] and len(written[0]) >= 2
    assert inspect.signature(ours.forward) == inspect.signature(theirs.forward)
    inputs = batch(RIGHT)
    assert_same(
        type(ours).from_pretrained(tmp_path / "ours")(**inputs).logits, theirs(**inputs).logits
    )


@pytest.mark.parametrize(
    "path", ["layers.0", "layers.1.mlp", "layers.1.self_attn.q_proj", "layers.0.input_layernorm"]
)
def test_hooks_and_patches_see_what_they_would_have_seen(path):
    (ours, theirs), inputs = twins(build("llama"), skip_padding=True), batch(RIGHT)

    def mixing(module, args, output):
        return output + output.mean(1, keepdim=True)

    for model in (ours, theirs):
        model.get_submodule(path).register_forward_hook(mixing)
        mlp = model.layers[0].mlp
        mlp.forward = lambda x, forward=mlp.forward: forward(x.roll(1, 1))
    assert_same(ours(**inputs)[0], theirs(**inputs)[0] * RIGHT[..., None])


def test_patches_on_classes_and_modeling_files_run(monkeypatch):
    (ours, theirs), inputs = twins(build("llama")), batch(RIGHT)
    modeling = transformers.models.llama.modeling_llama
    patches = [
        (modeling.LlamaMLP, "forward", lambda self, x: x),
        (modeling.LlamaRMSNorm, "forward", lambda self, x: x),
        (modeling, "apply_rotary_pos_emb", lambda query, key, *tables: (query, key)),
    ]
    for patch in patches:
        with monkeypatch.context() as context:
            context.setattr(*patch)
            assert_same(ours(**inputs)[0], theirs(**inputs)[0])
    assert rows_through_blocks(lambda: ours(**inputs))


@pytest.mark.parametrize("name", ["bert", "gpt2", "mpnet", "llama"])
def test_attention_weights_are_recorded_and_do_not_switch_us_off(name):
    (ours, theirs), inputs = twins(build(name, attention="eager")), batch(RIGHT)
    actual, expected = (
        model(**inputs, output_attentions=True).attentions for model in (ours, theirs)
    )
    assert_same(torch.stack(actual), torch.stack(expected))
    assert rows_through_blocks(lambda: ours(**inputs))


@pytest.mark.parametrize("name", ["bert", "gpt_neox"])
def test_a_keyword_that_changes_attention_is_honoured(name):
    (ours, theirs), inputs = twins(build(name, **NEOX)), batch(RIGHT)
    bias = torch.randn(3, 2, 8, 8)
    assert_same(ours(**inputs, position_bias=bias)[0], theirs(**inputs, position_bias=bias)[0])
    assert not theirs(**inputs)[0].allclose(theirs(**inputs, position_bias=bias)[0])


@pytest.mark.parametrize("name", ["bert", "llama", "gpt2", "modernbert"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_recomputes_the_same_layout_and_masks(name, reentrant):
    task = "ForMaskedLM" if "bert" in name else "ForCausalLM"
    model, inputs, found = (
        tx.accelerate(build(name, task), skip_padding=True).train(),
        labelled(RIGHT),
        [],
    )
    for _ in range(2):
        torch.manual_seed(1)
        model.zero_grad()
        model(**inputs).loss.backward()
        found.append(torch.cat([weight.grad.flatten() for weight in model.parameters()]))
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same(*found)
    assert rows_through_blocks(lambda: model(**inputs).loss.backward()) == {15}


def test_a_replica_uses_its_own_weights():
    """As DataParallel makes them."""
    model, inputs = tx.accelerate(build("bert", "ForSequenceClassification")), batch(RIGHT)
    other = build("bert", "ForSequenceClassification")

    def replica(module, source):
        copied = module._replicate_for_data_parallel()
        for name, weight in source._parameters.items():
            setattr(copied, name, None if weight is None else weight * 1)
        for name, child in module._modules.items():
            copied._modules[name] = replica(child, source._modules[name])
        return copied

    assert_same(replica(model, other)(**inputs).logits, other(**inputs).logits)
    assert rows_through_blocks(lambda: replica(model, other)(**inputs)) == {15}


def test_distributed_data_parallel(tmp_path):
    (ours, theirs), inputs = (
        twins(build("llama", "ForCausalLM"), skip_padding=True, skip_logits=True),
        labelled(RIGHT),
    )
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        wrapped = nn.parallel.DistributedDataParallel(ours.train())
        for _ in range(2):
            ours.zero_grad()
            wrapped(**inputs).loss.backward()
    finally:
        torch.distributed.destroy_process_group()
    found = torch.cat([weight.grad.flatten() for weight in ours.parameters()])
    assert_same(found, gradients(theirs, theirs(**inputs).loss))


@pytest.mark.parametrize("name", ["bert", "llama"])
def test_compilers_and_flop_counters_get_the_models_own_code(name):
    (ours, theirs), inputs = twins(build(name), skip_padding=True), batch(RIGHT)
    torch.compiler.reset()
    assert_same(
        torch.compile(ours, fullgraph=True, backend="eager")(**inputs)[0], ours(**inputs)[0]
    )
    counts = []
    for model in (ours, theirs):
        with FlopCounterMode(display=False) as counter:
            model(**inputs)
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0


class HiddenStates(nn.Module):
    """The older exporter passes every default by position, which transformers cannot take."""

    def __init__(self):
        super().__init__()
        self.model = build("bert")

    def forward(self, input_ids, attention_mask):
        return self.model(input_ids, attention_mask).last_hidden_state


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [False, True])
def test_onnx_export_is_not_tied_to_the_examples_padding(dynamo, tmp_path):
    reference = pytest.importorskip("onnx.reference")
    ours, path = tx.accelerate(HiddenStates().eval(), skip_padding=True), tmp_path / "model.onnx"
    example, inputs = tuple(batch(RIGHT).values()), batch(MASKS["holes"])
    torch.onnx.export(ours, example, path, input_names=list(inputs), dynamo=dynamo)
    arrays = {name: x.numpy() for name, x in inputs.items()}
    states = reference.ReferenceEvaluator(str(path)).run(None, arrays)[0]
    assert_same(torch.from_numpy(states), ours(**inputs))


def test_continuous_batching_works_as_before():
    ours, theirs = twins(build("llama", "ForCausalLM"))
    options = {
        "generation_config": transformers.GenerationConfig(
            max_new_tokens=4, eos_token_id=-1, pad_token_id=1
        ),
        "continuous_batching_config": transformers.ContinuousBatchingConfig(
            num_blocks=16, max_batch_tokens=32
        ),
        "progress_bar": False,
    }
    actual, expected = (
        [
            result.generated_tokens
            for result in model.generate_batch([[3, 4, 5], [6, 7]], **options).values()
        ]
        for model in (ours, theirs)
    )
    assert actual == expected and list(map(len, actual)) == [4, 4]


def test_an_old_transformers_is_left_alone_or_refused(monkeypatch):
    model = build("bert")
    monkeypatch.setattr("transformers.__version__", "5.0.0")
    report = tx.acceleration_report(tx.accelerate(model))
    assert report == {
        "": "left alone: torchx_ops needs transformers 5.27 or newer, and this is 5.0.0"
    }
    assert not kernels(lambda: model.train()(**batch(RIGHT)))
    with pytest.raises(ImportError, match=r"needs transformers 5\.27"):
        tx.register_transformers()


@pytest.mark.parametrize("when", ["loading", "later"])
def test_the_attention_can_be_chosen_by_name(when):
    tx.register_transformers()
    theirs, inputs = build("gpt2"), batch(MASKS["left"])
    ours = build("gpt2", attention="torchx_ops" if when == "loading" else "eager")
    if when == "later":
        ours.set_attn_implementation("torchx_ops")
    ours.load_state_dict(theirs.state_dict())
    assert kernels(lambda: ours(**inputs)) == {"attention"}
    assert_same(ours(**inputs)[0], theirs(**inputs)[0])
    assert tx.acceleration_report(ours)["h.0.attn"] == "accelerated"


@pytest.mark.parametrize("name", ["mpnet", "gemma2"])
def test_a_family_without_sdpa_is_refused_by_name(name):
    tx.register_transformers()
    with pytest.raises(ValueError, match="does not support scaled_dot_product_attention"):
        build(name, attention="torchx_ops")


def test_a_config_from_release_0_1_still_runs():
    tx.register_transformers()
    (ours, theirs), inputs = (build("bert") for _ in range(2)), batch(RIGHT)
    ours.load_state_dict(theirs.state_dict())
    ours.config._attn_implementation = "torchx_ops"
    assert_same(ours(**inputs)[0], theirs(**inputs)[0])


@pytest.mark.parametrize("holder", [nn.Sequential, OnAConstant])
@pytest.mark.parametrize(
    "make",
    [
        lambda: transformers.pytorch_utils.Conv1D(5, 8),
        lambda: transformers.activations.NewGELUActivation(),
        lambda: transformers.models.llama.modeling_llama.LlamaRMSNorm(8),
        lambda: transformers.models.gemma2.modeling_gemma2.Gemma2RMSNorm(8),
    ],
    ids=["Conv1D", "GELU", "Llama's norm", "Gemma's norm"],
)
def test_fx_traces_through_the_modules_of_transformers(make, holder):
    ours, theirs = twins(holder(make()).double())
    assert "accelerated" in tx.acceleration_report(ours).values()
    traced, x = torch.fx.symbolic_trace(ours), torch.randn(3, 6, 8).double()
    assert "torchx_ops" not in traced.code
    assert_same(traced(x), theirs(x))
