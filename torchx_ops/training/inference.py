"""Uses trained runs."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

from torchx_ops.data.labelled import Reader
from torchx_ops.training.job import choose_device
from torchx_ops.training.loop import progress
from torchx_ops.training.text_model import TextModel


@torch.inference_mode()
def predict(
    run: str | Path,
    texts: str | Path | Iterable[str],
    *,
    text_column: str | None = None,
    encoding: str = "utf-8",
    device: str | None = None,
) -> list[tuple[str, float]]:
    """The likeliest label of each text, and its probability. `texts` may be a file's path."""
    loaded, place = TextModel.load(run, "classifier"), choose_device(device)
    if isinstance(texts, str | Path):
        texts = Reader(text_column, encoding=encoding).texts(Path(texts))
    encoded, model = loaded.codec.encode(texts, loaded.max_length), loaded.model.to(place)
    predictions: list[tuple[str, float]] = []
    for start in progress(range(0, len(encoded), 64), "classifying", delay=2):
        tokens, lengths = encoded.padded(torch.arange(start, min(start + 64, len(encoded))))
        logits = model(tokens.to(place), lengths)
        # One logit is the second class's, against 0 for the first.
        confidences, indices = (
            (F.pad(logits, (1, 0)) if logits.shape[1] == 1 else logits).softmax(1).max(1)
        )
        predictions += zip(
            (loaded.labels[i] for i in indices.tolist()), confidences.tolist(), strict=True
        )
    return predictions


def generate(
    run: str | Path,
    prompt: str = "",
    tokens: int = 500,
    *,
    seed: int | None = None,
    device: str | None = None,
    **sampling: Any,
) -> str:
    """The prompt and its continuation. `sampling` is temperature, top_k, top_p and use_cache."""
    loaded, place = TextModel.load(run, "lm"), choose_device(device)
    codec = loaded.codec
    given = codec.encode([prompt]).ids.tolist() or codec.encode(["\n"]).ids.tolist() or [0]
    generator = None if seed is None else torch.Generator(place).manual_seed(seed)
    banned = [] if codec.vocabulary is None else [0]  # <unk>
    ids = loaded.model.to(place).generate(
        torch.tensor([given], device=place), tokens, banned=banned, generator=generator, **sampling
    )
    # Decoded together, since a tokenizer may put a space between the two.
    return prompt + codec.decode(ids[0].tolist())[len(codec.decode(given)) :]
