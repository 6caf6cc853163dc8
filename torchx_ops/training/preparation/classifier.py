from collections import Counter
from collections.abc import Hashable
from functools import partial
from typing import Any

from torchx_ops.data.labelled import Examples, Reader
from torchx_ops.errors import InputError
from torchx_ops.training.evaluation import evaluate_classifier
from torchx_ops.training.inputs import Labelled
from torchx_ops.training.objectives import TextObjective
from torchx_ops.training.preparation import common
from torchx_ops.training.preparation.common import Preparation, Request
from torchx_ops.training.preparation.conclusion import Conclusion, calibrate_classifier
from torchx_ops.training.preparation.labels import objective_for
from torchx_ops.training.records import Columns

_SHOWN_LABELS = 8
_MANY_NEW_WORDS = 0.05  # the share of texts with no known token, as among names or product codes


def reader_for(columns: Columns, encoding: str, regression: bool) -> Reader:
    label_column = columns.label_column or "label"
    pair_column, separator = columns.pair_column, columns.label_separator
    return Reader(columns.text_column, label_column, encoding, pair_column, separator, regression)


def as_target(target: str, examples: Examples, source: object) -> Examples:
    """A file whose rows each have one label may still be for a run that takes several."""
    is_several = bool(examples) and isinstance(examples[0][1], tuple)
    if is_several and target != "labels":
        raise InputError(f"{source}: has lists of labels, but the run takes one for each text")
    if target == "labels" and not is_several:
        return [(text, (str(label),)) for text, label in examples]
    return examples


def _strata(examples: Examples) -> list[Hashable]:
    """Numbers and sets of labels are mostly unlike each other, so they form one stratum."""
    return [label if isinstance(label, str) else None for _, label in examples]


def _read(request: Request) -> tuple[Examples, Examples]:
    if request.settings.regression and request.columns.label_separator:
        raise InputError("--label-separator does not go with --regression")
    reader = reader_for(request.columns, request.encoding, bool(request.settings.regression))
    train, test = reader.examples(request.data)
    if request.test:
        first, second = reader.examples(request.test)
        return train, second or first
    if test is None:
        return common.split_off_test(train, _strata(train), request.settings)
    return train, test


def prepare(request: Request) -> Preparation:
    train, test = _read(request)
    texts, labels = [text for text, _ in train], [label for _, label in train]
    objective, counts = objective_for(request, labels)
    test_source, is_auto = request.test or request.data, request.settings.model == "auto"
    test = as_target(objective.target, test, test_source)
    if objective.target == "class" and (unseen := {x for _, x in test} - counts.keys()):
        raise InputError(f"{test_source}: the test label {min(unseen)!r} is on no training text")

    if request.settings.source:
        start = common.start_from_pretrained(request, len(objective.prior))
    else:
        sides = [x for text in texts for x in ([text] if isinstance(text, str) else text)]
        start = common.start_from_texts(request, sides)
    codec, length = start.codec, start.settings.max_length
    inputs, targets = codec.encode_texts(texts, length), objective.encode(labels)
    test_texts, test_targets = [text for text, _ in test], objective.encode([x for _, x in test])
    sets = Labelled(inputs, targets), Labelled(codec.encode_texts(test_texts, length), test_targets)
    # For a pretrained model, a test after each epoch could take longer than the training.
    watched = None if request.settings.source else sets[1]
    task = common.task_in_epochs(request, objective, sets[0], watched, _strata(train))
    new_words = (~codec.knows_a_token(inputs) & (inputs.tokens.lengths > 0)).float().mean()
    # The n-grams see all of a text, and words that the network does not know.
    tensors = sets[0].tensors() + sets[1].tensors()
    run = start.describe(
        request,
        task,
        common.fingerprint(*tensors, texts=texts if is_auto else ()),
        labels=list(counts),
        always_labelled=all(labels) if objective.target == "labels" else None,
        reads_spelling=(is_auto and bool(new_words > _MANY_NEW_WORDS)) or None,
        calibration=objective.stored(),
    )
    network = start.network(run)

    def test_with(predictor: Any) -> Any:
        return evaluate_classifier(predictor, test, test_texts)

    calibrate = partial(calibrate_classifier, objective, task, texts, targets)
    conclusion = Conclusion(codec, network, request.device, test_with if test else None, calibrate)
    ids, cut = inputs.tokens.ids, sum(each.inputs.tokens.truncated for each in sets)
    unknown = int(codec.is_unknown(ids).sum()) / max(len(ids), 1)
    summary = [
        f"{len(train):,} training texts, {len(test):,} test texts, {len(codec):,} tokens in the "
        "vocabulary",
        _describe_labels(objective, counts),
        f"{cut:,} texts cut short at {length:,} tokens",
        f"{unknown:.1%} of the training tokens are unknown",
        common.describe_plan(task),
    ]
    return Preparation(run, network, task, summary, conclusion.verdict, conclusion.finish)


def _describe_labels(objective: TextObjective, counts: Counter[str]) -> str:
    if objective.target == "number":
        return f"numbers with a mean of {objective.zero:.4g}, give or take {objective.unit:.4g}"
    shown = [f"{name!r} {counts[name]:,}" for name in list(counts)[:_SHOWN_LABELS]]
    shown += ["..."] * (len(counts) > _SHOWN_LABELS)
    kind = "labels, several for a text" if objective.target == "labels" else "classes"
    return f"{len(counts):,} {kind}: {', '.join(shown)}"
