"""The kinds of label for a whole text: one class, several labels, or a number.

A network learns only how a text departs from the labels' prior, which is added to its scores.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchx_ops.training import calibration
from torchx_ops.training.records import Calibration, Settings
from torchx_ops.training.tasks import Observed


def as_scores(outputs: Tensor, count: int) -> Tensor:
    """At least float32. One logit for two classes is the second's, against 0 for the first."""
    outputs = outputs.to(torch.promote_types(outputs.dtype, torch.float32))
    return F.pad(outputs, (1, 0)) if outputs.shape[1] < count else outputs


class TextObjective:
    target: Any
    prior: Tensor  # the scores that fit the labels best if the texts are not read
    unit, zero = 1.0, 0.0  # of the labels, in which scores are measured

    def encode(self, labels: Sequence[Any]) -> Tensor:
        raise NotImplementedError

    def training_loss(self, departures: Tensor, targets: Tensor) -> Tensor:
        raise NotImplementedError

    def held_out_loss(self, scores: Tensor, targets: Tensor) -> Tensor:
        """What calibration minimises: a negative log-likelihood, summed."""
        raise NotImplementedError

    def linear_problems(self, targets: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """For each of a linear model's outputs, every row's target and weight."""
        raise NotImplementedError

    def hits(self, scores: Tensor, targets: Tensor) -> Tensor | None:
        return None

    def loss(self, network: Any, *batch: Tensor) -> Tensor:
        return self.training_loss(*self.observe(network, *batch))

    def observe(self, network: Any, *batch: Tensor) -> Observed:
        return as_scores(network(*batch[:-1]), len(self.prior)), batch[-1]

    def test_metrics(self, observed: Observed) -> dict[str, Any]:
        scores, targets = observed[0] + self.prior, observed[1]
        hits = self.hits(scores, targets)
        return {
            "test_loss": self.held_out_loss(scores, targets).item() / len(targets) * self.unit**2,
            "test_accuracy": None if hits is None else hits.double().mean().item(),
            "test_count": len(targets),
        }

    def validation_loss(self, observed: Observed) -> float:
        """After calibration, or an early and timid epoch would win."""
        return calibration.fit_alone(self, *observed).loss / len(observed[1])

    def stored(
        self, network: float = 1, ngrams: float = 0, bias: Tensor | None = None
    ) -> Calibration:
        """In the labels' own unit."""
        bias, prior = (
            x * self.unit + self.zero for x in (self.prior if bias is None else bias, self.prior)
        )
        return Calibration(network * self.unit, ngrams * self.unit, bias.tolist(), prior.tolist())


class _Named(TextObjective):
    """Rare labels weigh more in training. With `balance`, all weigh alike, in calibration too."""

    def __init__(self, names: Sequence[str], counts: Sequence[int], settings: Settings) -> None:
        self.indices = {name: index for index, name in enumerate(names)}
        self.counts = torch.tensor(counts, dtype=torch.float32)
        self.weights = self._weights(1 if settings.balance else settings.rarity_power or 0)
        self.held_out_weights = self._weights(1 if settings.balance else 0)

    def _weights(self, power: float) -> Tensor:
        weights = self.counts**-power
        return weights * (self.counts.sum() / (weights @ self.counts))


class Classes(_Named):
    target = "class"

    def __init__(self, names: Sequence[str], counts: Sequence[int], settings: Settings) -> None:
        super().__init__(names, counts, settings)

        def prior(weights: Tensor) -> Tensor:
            if not settings.rarity_power:  # a run of format 1, whose network learns the prior too
                return torch.zeros_like(weights)
            scores = (self.counts * weights).log()
            return scores - scores.mean()

        self.prior, self.training_prior = prior(self.held_out_weights), prior(self.weights)

    def encode(self, labels: Sequence[str]) -> Tensor:
        return torch.tensor([self.indices[label] for label in labels], dtype=torch.int64)

    def training_loss(self, departures: Tensor, targets: Tensor) -> Tensor:
        scores = departures + self.training_prior.to(departures)
        return F.cross_entropy(scores, targets, self.weights.to(scores), reduction="sum")

    def held_out_loss(self, scores: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(scores, targets, self.held_out_weights.to(scores), reduction="sum")

    def linear_problems(self, targets: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Each class against the rest; of two classes, only the second."""
        count, weights = len(self.counts), self.weights[targets]
        return (((targets == index) * 2.0 - 1, weights) for index in range(count == 2, count))

    def hits(self, scores: Tensor, targets: Tensor) -> Tensor:
        return scores.argmax(1) == targets


class LabelSets(_Named):
    target = "labels"

    def __init__(
        self, names: Sequence[str], counts: Sequence[int], settings: Settings, rows: int
    ) -> None:
        super().__init__(names, counts, settings)
        self.prior, self.training_prior = (
            ((self.counts + 0.5) * weights / (rows - self.counts + 0.5)).log()
            for weights in (self.held_out_weights, self.weights)
        )

    def encode(self, labels: Sequence[Sequence[str]]) -> Tensor:
        """A label that training never saw has no place."""
        targets = torch.zeros(len(labels), len(self.counts), dtype=torch.bool)
        flags = targets.numpy()
        for row, names in enumerate(labels):
            flags[row, [self.indices[name] for name in names if name in self.indices]] = True
        return targets

    def training_loss(self, departures: Tensor, targets: Tensor) -> Tensor:
        return self._loss(departures + self.training_prior.to(departures), targets, self.weights)

    def held_out_loss(self, scores: Tensor, targets: Tensor) -> Tensor:
        return self._loss(scores, targets, self.held_out_weights)

    def _loss(self, scores: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        return F.binary_cross_entropy_with_logits(
            scores, targets.to(scores), pos_weight=weights.to(scores), reduction="sum"
        )

    def linear_problems(self, targets: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        for has, weight in zip(targets.T, self.weights, strict=True):
            yield has * 2.0 - 1, torch.where(has, weight, 1)

    def hits(self, scores: Tensor, targets: Tensor) -> Tensor:
        return ((scores > 0) == targets).all(1)


class Numbers(TextObjective):
    """Scores are in standard deviations from the mean."""

    target = "number"

    def __init__(self, labels: Sequence[float]) -> None:
        deviation, mean = torch.std_mean(torch.tensor(labels, dtype=torch.float64), correction=0)
        self.unit, self.zero = deviation.item(), mean.item()
        if not 0 < self.unit < math.sqrt(torch.finfo(torch.float64).max):
            raise ValueError("needs labels that differ, by less than 10^150")
        self.prior = torch.zeros(1, dtype=torch.float64)

    def encode(self, labels: Sequence[float]) -> Tensor:
        return ((torch.tensor(labels, dtype=torch.float64) - self.zero) / self.unit).float()

    def training_loss(self, departures: Tensor, targets: Tensor) -> Tensor:
        return (departures[:, 0] - targets).square().sum()

    held_out_loss = training_loss  # type: ignore[assignment]

    def linear_problems(self, targets: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        yield targets, torch.ones_like(targets)
