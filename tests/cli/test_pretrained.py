"""--from, on tiny random models in a folder."""

import json
import random
import shutil
import string

import pytest
import torch
import transformers
from torch.testing import assert_close

from tests.cli.commands import files, kill_after, metrics, one_line, printed, write_table
from tests.reviews import FILLER, MOODS
from torchx_ops.cli import main
from torchx_ops.training import generate, load
from torchx_ops.training.pretrained_codec import PretrainedCodec, download_files

pytestmark = pytest.mark.usefixtures("no_curve")
SIZES = {
    "hidden_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 32,
}
TEXTS = ["great, lovely and superb", "The plot was dull and dull, " * 9]


def save_tiny(folder, kind, **others):
    words = [*FILLER[:5], *MOODS["neg"], *MOODS["pos"], "meet", "in", ".", *string.ascii_lowercase]
    tokens = [
        "[PAD]",
        "[UNK]",
        "[CLS]",
        "[SEP]",
        "[MASK]",
        *words,
        *(f"##{x}" for x in words[-26:]),
    ]
    transformers.BertTokenizer({x: i for i, x in enumerate(tokens)}).save_pretrained(folder)
    options = {"max_position_embeddings": 24, "pad_token_id": 0, "initializer_range": 0.1, **SIZES}
    if kind == "llama":
        options["tie_word_embeddings"] = True
    config = transformers.AutoConfig.for_model(kind, vocab_size=len(tokens), **options, **others)
    transformers.AutoModel.from_config(config).save_pretrained(folder)
    return folder


@pytest.fixture
def encoder(tmp_path):
    return save_tiny(tmp_path / "encoder", "bert")


def command(task, data, run, source, options=""):
    settings = f"--from {source} --learning-rate 3e-3 --batch-size 8 --device cpu {options}"
    return f"train {task} {data} --out {run} {settings}".split()


def exported(run, kind):
    folder = run.parent / "exported"
    assert main(["export", str(run), str(folder)]) == 0
    return kind.from_pretrained(folder), transformers.AutoTokenizer.from_pretrained(folder)


def logits_of_export(run, *texts):
    model, tokenizer = exported(run, transformers.AutoModelForSequenceClassification)
    with torch.no_grad():
        inputs = tokenizer(*texts, padding=True, truncation=True, return_tensors="pt")
        return model(**inputs).logits, model.config


@pytest.mark.filterwarnings("ignore:1 text was cut")
@pytest.mark.parametrize("kind", ["bert", "roberta"])
def test_classifier_resumes_and_exports_without_its_source(kind, data, tmp_path):
    source, whole, run = save_tiny(tmp_path / kind, kind), tmp_path / "whole", tmp_path / "run"
    options = "--epochs 8 --checkpoint-seconds 0"
    assert main(command("classifier", data, whole, source, "--epochs 8")) == 0
    assert metrics(whole)[-1]["test_accuracy"] > 0.9
    kill_after(4, command("classifier", data, run, source, options))
    shutil.rmtree(source)
    assert (
        main(["train", "classifier", str(data), "--out", str(run), "--resume", "--device=cpu"]) == 0
    )
    assert files(run) == files(whole)

    logits, config = logits_of_export(run, TEXTS)
    chances, indices = logits.softmax(1).max(1)
    labels, confidences = zip(*load(run)(TEXTS), strict=True)
    assert list(labels) == [config.id2label[index] for index in indices.tolist()] == ["pos", "neg"]
    assert_close(torch.tensor(confidences), chances)
    assert load(run)("☃").confidence == pytest.approx(0.5)


def test_regression_on_pairs_exports(encoder, tmp_path):
    rows = [("great", "dull", 50), ("dull", "great", 70)] * 30
    data = write_table(tmp_path / "a.csv", "text other label", rows)
    options = "--regression --pair-column other --epochs 8"
    assert main(command("classifier", data, tmp_path / "run", encoder, options)) == 0
    values = load(tmp_path / "run")([row[:2] for row in rows[:2]])
    assert values == pytest.approx([50, 70], abs=3)
    logits, _ = logits_of_export(tmp_path / "run", ["great", "dull"], ["dull", "great"])
    assert_close(logits[:, 0], torch.tensor(values))
    assert (
        main(command("classifier", data, tmp_path / "again", tmp_path / "exported", options)) == 0
    )
    assert metrics(tmp_path / "again")[0]["train_loss"] < 2  # its head is new


def test_tagger_tags_every_word_of_a_long_sentence(encoder, tmp_path, capsys):
    data, run = tmp_path / "a.txt", tmp_path / "run"
    words, tags = ["meet", "Ada", "in", "Bo", "."], ["O", "B-PER", "O", "B-LOC", "O"]
    lines = [f"{word} {tag}\n" for word, tag in zip(words, tags, strict=True)]
    data.write_text(
        "".join("".join(random.Random(i).choices(lines, k=12)) + "\n" for i in range(60))
    )
    assert (
        main(
            command(
                "tagger",
                data,
                run,
                encoder,
                "--epochs 4",
            )
        )
        == 0
    )
    assert float(capsys.readouterr().out.split("test span F1: ")[1].strip("%\n")) > 90
    short, long = load(run).tag([words, ["\u200b", *words * 9]])
    assert [x.label for x in short] == tags and [x.label for x in long[1:]] == tags * 9
    model, _ = exported(run, transformers.AutoModelForTokenClassification)
    assert model.config.id2label[0] == "B-LOC" and (tmp_path / "exported/crf.safetensors").exists()


def test_language_model_learns_and_exports(tmp_path):
    source, run = save_tiny(tmp_path / "decoder", "llama"), tmp_path / "run"
    (tmp_path / "a.txt").write_text("the film was great and the plot dull .\n" * 60)
    options = "--steps 60 --max-length 16 --learning-rate 0.02"
    assert main(command("lm", tmp_path / "a.txt", run, source, options)) == 0
    assert metrics(run)[-1]["test_loss"] < 0.3
    assert generate(run, "the film", 30, temperature=0).startswith("the film was great and the")
    model, tokenizer = exported(run, transformers.AutoModelForCausalLM)
    tokens = torch.tensor([tokenizer.encode("the film was", add_special_tokens=False)])
    assert tokenizer.decode(model(tokens).logits[0, -1].argmax()) == "great"


@pytest.mark.parametrize(
    ("task", "options", "message"),
    [
        ("classifier", "--width 8", "--width does not apply to --from"),
        ("classifier", "--model lstm", "--model does not go with --from"),
        ("classifier", "--max-length 25", "--max-length must be from 5 to 24"),
        ("classifier", "--from {}/nothing/here", "cannot load it"),
        ("lm", "", "needs a decoder"),
    ],
)
def test_mistakes(task, options, message, encoder, tmp_path, capsys):
    data = write_table(tmp_path / "a.csv", "text label", [("a", "x"), ("b", "y")])
    capsys.readouterr()
    assert main(command(task, data, tmp_path / "run", encoder, options.format(tmp_path))) == 1
    assert message in one_line(capsys) and not (tmp_path / "run").exists()


def test_export_needs_a_pretrained_run_and_a_new_folder(run, tmp_path, capsys):
    assert main(["export", str(run), str(tmp_path)]) == 1 and "--from" in one_line(capsys)
    assert main(["export", str(run), str(run)]) == 1 and "already exists" in one_line(capsys)


def test_stored_tokenizer_stays_in_its_folder(encoder, data, tmp_path, capsys):
    printed(capsys, *command("classifier", data, tmp_path / "run", encoder, "--epochs 1"))
    description = json.loads((tmp_path / "run/run.json").read_text())
    description["pretrained"]["tokenizer_files"][f"{tmp_path}/stray.json"] = "{}"
    (tmp_path / "run/run.json").write_text(json.dumps(description))
    assert main(["predict", str(tmp_path / "run"), "texts.txt"]) == 1
    assert "no name for a tokenizer" in one_line(capsys) and not (tmp_path / "stray.json").exists()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["answerdotai/ModernBERT-base", "FacebookAI/roberta-base"])
def test_byte_level_tokenizers_see_where_words_start(name):
    codec = PretrainedCodec(download_files(name, "tagger"), 16)
    inputs = codec.encode_words([["announced", "yesterday"]])
    assert codec.decode(inputs.tokens[0].tolist()) == " announced yesterday"
    assert inputs.others[0][0].tolist() == [1, 2]
