import sys
from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader
from tqdm import tqdm

from torchx_ops.data.batching import TokenDataset, pad_batch

Batch = tuple[Tensor, Tensor, Tensor]

_WARM_UP_SHARE = 0.06


def classification_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Softmax cross-entropy, or sigmoid cross-entropy where there is one logit."""
    if logits.shape[1] == 1:
        return F.binary_cross_entropy_with_logits(logits[:, 0], labels.to(logits.dtype))
    return F.cross_entropy(logits, labels)


def make_optimizer(model: nn.Module, learning_rate: float = 1e-3) -> torch.optim.Optimizer:
    return torch.optim.Adam(model.parameters(), learning_rate, fused=True)


def train_step(
    model: nn.Module, optimizer: torch.optim.Optimizer, batch: Batch, clip: float | None = None
) -> Tensor:
    tokens, lengths, labels = batch
    optimizer.zero_grad()
    loss = classification_loss(model(tokens, lengths), labels)
    loss.backward()
    if clip:
        nn.utils.clip_grad_norm_(model.parameters(), clip)
    optimizer.step()
    return loss.detach()


def train(
    model: nn.Module,
    dataset: TokenDataset,
    *,
    epochs: int,
    batch_size: int,
    learning_rate: float,
    clip: float | None,
) -> None:
    """Adam with a short warm-up and a linear decay, shuffled by torch's generator."""
    batches = DataLoader(dataset, batch_size, shuffle=True, collate_fn=pad_batch)
    steps = epochs * len(batches)
    warm_up = int(steps * _WARM_UP_SHARE)
    optimizer = make_optimizer(model, learning_rate)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / (warm_up + 1), (steps - step) / (steps - warm_up))
    )
    model.train()
    for epoch in range(epochs):
        with _progress(batches, f"epoch {epoch + 1}/{epochs}") as bar:
            for batch in bar:
                loss = train_step(model, optimizer, batch, clip)
                if not loss.isfinite():
                    raise FloatingPointError(f"the loss became {loss:.3f}; lower the learning rate")
                schedule.step()
                bar.set_postfix(loss=f"{loss:.3f}", refresh=False)


@torch.inference_mode()
def probabilities(model: nn.Module, dataset: TokenDataset, batch_size: int = 64) -> Tensor:
    """(texts, classes), in the dataset's order, which must not be empty."""
    model.eval()
    batches = DataLoader(dataset, batch_size, collate_fn=pad_batch)
    with _progress(batches, "classifying", delay=2) as bar:
        logits = torch.cat([model(tokens, lengths) for tokens, lengths, _ in bar])
    # One logit is the second class's, against 0 for the first.
    return (F.pad(logits, (1, 0)) if logits.shape[1] == 1 else logits).softmax(1)


def _progress(batches: Iterable[Batch], title: str, delay: float = 0) -> "tqdm[Batch]":
    interval = 0.1 if sys.stderr.isatty() else 10  # a log keeps every redraw
    return tqdm(batches, title, unit="batch", mininterval=interval, delay=delay)
