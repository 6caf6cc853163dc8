"""The one training loop."""

import math
import time
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from torchx_ops.training import metrics, run_folder
from torchx_ops.training.inputs import on_device
from torchx_ops.training.job import Job
from torchx_ops.training.networks import load_weights, weights_of
from torchx_ops.training.progress import progress
from torchx_ops.training.records import Record, Run
from torchx_ops.training.run_folder import BEST, HELD_OUT, INITIAL, NETWORK, OPTIMIZER, Tensors
from torchx_ops.training.tasks import (
    Batch,
    Examples,
    HeldOut,
    Objective,
    Observed,
    Schedule,
    Task,
    seed_for,
)

# From a run whose network is trained, and what that made of the validation rows, to the finished
# run and its other tensors.
type Finish = Callable[[Run, HeldOut | None], tuple[Run, Tensors]]

_ANCHORS = 256
_CHECKPOINT_SECONDS = 60
_CHECKPOINT_SHARE = 0.05  # of the time, at most


class Learner(nn.Module):
    """A network with its loss, so that each replica works out its own."""

    def __init__(self, network: nn.Module, objective: Objective) -> None:
        super().__init__()
        self.network, self.objective = network, objective

    def forward(self, *batch: Tensor) -> Any:
        return self.objective.loss(self.network, *batch)[None]


class Observer(Learner):
    def forward(self, *batch: Tensor) -> Observed:
        return self.objective.observe(self.network, *batch)


def make_optimizer(network: Any, learning_rate: float = 1e-3) -> torch.optim.Optimizer:
    has_groups = hasattr(network, "parameter_groups")
    groups = network.parameter_groups() if has_groups else [(network.parameters(), 1)]
    options = [{"params": weights, "multiple": multiple} for weights, multiple in groups]
    return torch.optim.Adam(options, learning_rate, fused=True)


def train_step(
    learner: nn.Module,
    optimizer: torch.optim.Optimizer,
    batch: Batch,
    *,
    rows: float | None = None,
    clip: float | None = None,
    bfloat16: bool = False,
) -> Tensor:
    """Descends the batch's loss as a mean over this many `rows`, by default its own."""
    optimizer.zero_grad()
    with torch.autocast(batch[0].device.type, torch.bfloat16, enabled=bfloat16):
        loss = learner(*batch).sum() / (rows or len(batch[0]))
    loss.backward()
    if clip:
        nn.utils.clip_grad_norm_(learner.parameters(), clip)
    optimizer.step()
    return loss.detach()


def best_step(records: Iterable[Record]) -> int | None:
    """Of equally good ones, the last."""
    losses = [(x.validation_loss, -x.step) for x in records if x.validation_loss is not None]
    return -min(losses)[1] if losses else None


@dataclass
class Trainer:
    """Adam, by the task's schedules.

    A step's examples, dropout and learning rate depend on its number alone. So a checkpoint's
    tensors are all that a resumed run needs to end where an unbroken one would.
    """

    network: nn.Module
    task: Task
    job: Job
    folder: Path
    run: Run
    finish: Finish | None = None
    compile: bool = False
    checkpoint_seconds: float | None = None
    kept: Tensors = field(default_factory=dict)  # beside the weights and the optimizer's state

    def __post_init__(self) -> None:
        self.learner = Learner(self.network.to(self.job.device), self.task.objective)
        self.optimizer = make_optimizer(self.network)
        self.step, self.records = self.run.step, list(self.run.metrics)
        self._plan()
        self.bfloat16 = self.run.settings.precision == "bf16"

    def restore(self, checkpoint: run_folder.Checkpoint) -> None:
        with run_folder.reporting_damage(checkpoint.path):
            self.kept = checkpoint.tensors()
            load_weights(self.network, self.kept.pop(NETWORK))
            state: dict[int, dict[str, Tensor]] = {}
            for name, tensor in self.kept.pop(OPTIMIZER, {}).items():
                index, key = name.split(".")
                state.setdefault(int(index), {})[key] = tensor
            self.optimizer.load_state_dict({**self.optimizer.state_dict(), "state": state})

    def train(self) -> Run:
        """Up to the last step."""
        if self.step == 0 and self.task.refits:
            self.kept[INITIAL] = self._copy_of_weights()
        if self.step in (0, self.steps):
            self._save()  # a folder that cannot be written should not cost a training
        if self.step < self.steps:
            is_main, silence = self.job.is_main, nullcontext(lambda record: None)
            with metrics.log(self.folder, self.records) if is_main else silence as log:
                self._take_steps(log)
            held_out = self._held_out()
            if is_main:
                self._conclude(held_out)
        return self.run

    def _take_steps(self, log: Callable[[Record], object]) -> None:
        job, is_ours = self.job, self.run.pretrained is None
        learner: Any = self.learner
        if self.compile:
            is_whole = is_ours and self.run.task != "tagger"
            learner = torch.compile(learner, fullgraph=is_whole, dynamic=True)
        learner = job.parallel(learner, has_unused_weights=not is_ours)
        interval = min(math.ceil(self.task.steps() / 200), 20)
        due, losses = self._next_checkpoint(time.monotonic()), []
        with progress(
            None, "training", "batch", initial=self.step, total=self.steps, disable=not job.is_main
        ) as bar:
            while self.step < self.steps:
                schedule, step = self._place()
                losses.append(self._train_step(learner.train()))
                bar.update()
                tests = (step + 1) % schedule.steps_between_tests == 0 or self.step == self.steps
                if self.step % interval and not tests:
                    continue  # nothing waits for the device between records
                log(record := self._record(losses, tests))
                losses = []
                bar.set_postfix(loss=f"{record.train_loss:.3f}", refresh=False)
                if self.step == self.task.fit.steps:
                    self._end_fit()
                    bar.total = self.steps
                if self.step < self.steps and (start := time.monotonic()) >= due:
                    self._save()
                    due = self._next_checkpoint(start)

    def _place(self) -> tuple[Schedule, int]:
        """The next step's schedule, and its number there."""
        fit = self.task.fit
        if self.refit is None or self.step < fit.steps:
            return fit, self.step
        return self.refit, self.step - fit.steps

    def _next_checkpoint(self, start_of_last: float) -> float:
        now = time.monotonic()
        if self.checkpoint_seconds is not None:
            return now + self.checkpoint_seconds
        return now + max(_CHECKPOINT_SECONDS, (now - start_of_last) / _CHECKPOINT_SHARE)

    def _train_step(self, learner: nn.Module) -> Tensor:
        job, settings = self.job, self.run.settings
        schedule, step = self._place()
        # Our dropout differs between ranks by itself. Some of a GPU's, and of a pretrained
        # model's, is torch's.
        own_rank = [job.rank] if job.rank and self.run.pretrained else []
        torch.manual_seed(seed_for(settings.seed, 2, step, *own_rank))
        for index, generator in enumerate(torch.cuda.default_generators):
            generator.manual_seed(seed_for(settings.seed, 2, step, job.rank, index))
        for group in self.optimizer.param_groups:
            group["lr"] = settings.learning_rate * schedule.rate_share(step) * group["multiple"]
        rows = schedule.rows(step)
        own = rows[job.rank :: job.ranks]
        self.step += 1
        # Ranks average their gradients, so each divides by the average number of rows. One with
        # no rows left must still take part, and so takes a row that counts for nothing.
        return train_step(
            learner,
            self.optimizer,
            on_device(self.task.train.batch(own if len(own) else rows[:1]), job.device),
            rows=len(rows) / job.ranks if len(own) else math.inf,
            clip=settings.clip,
            bfloat16=self.bfloat16,
        )

    def _record(self, losses: list[Tensor], tests: bool) -> Record:
        task, job = self.task, self.job
        fields = {"train_loss": job.total([torch.stack(losses).mean().item()])[0] / job.ranks}
        self._require_finite("loss is", fields.values())
        validation = None
        if tests and task.validation is not None and self.step <= task.fit.steps:
            validation = self._observe(task.train, task.validation)
            self._require_finite("loss is", (x.sum().item() for x in validation))
            fields["validation_loss"] = task.objective.validation_loss(validation)
        # `finish` tests the model that is kept.
        if tests and task.test and not (self.finish and self.step == self.steps):
            observed = self._observe(task.test, torch.arange(len(task.test)))
            fields |= task.objective.test_metrics(observed)
        self._require_finite("loss is", filter(None, fields.values()))
        rate = self.optimizer.param_groups[0]["lr"]
        self.records.append(Record(step=self.step, learning_rate=rate, **fields))  # type: ignore[arg-type]
        if validation and best_step(self.records) == self.step:
            self.kept[HELD_OUT] = {str(index): x for index, x in enumerate(validation)}
            self.kept[BEST] = self._copy_of_weights()
        return self.records[-1]

    def _require_finite(self, subject: str, values: Iterable[float]) -> None:
        if not all(map(math.isfinite, values)):
            raise FloatingPointError(
                f"the {subject} no longer finite at step {self.step}; lower the learning rate"
            )

    @torch.no_grad()
    def _observe(self, examples: Examples, rows: Tensor) -> Observed:
        """Each row counts once, on one rank, and all ranks get them all, in order."""
        job, alone = self.job, Observer(self.network, self.task.objective).eval()
        observer = alone if job.ranks > 1 else job.parallel(alone)
        parts = []
        if len(own := rows.tensor_split(job.ranks)[job.rank]):
            for chunk in own.split(self.task.fit.batch_size):
                with torch.autocast(job.device.type, torch.bfloat16, enabled=self.bfloat16):
                    observed = observer(*on_device(examples.batch(chunk), job.device))
                parts.append([x.cpu() for x in observed])
        return tuple(map(torch.cat, zip(*job.gather(parts), strict=True)))

    def _end_fit(self) -> None:
        """Goes back to the best weights, and then for a refit to the first."""
        self._plan()
        self.optimizer.state.clear()
        if weights := self.kept.get(BEST):
            load_weights(self.network, weights)
        if self.refit:
            self.kept[HELD_OUT]["anchors"] = self._observe_anchors()
            load_weights(self.network, self.kept.pop(INITIAL))

    def _plan(self) -> None:
        """The refit's length is known once the first fit has ended."""
        best = best_step(self.records) if self.step >= self.task.fit.steps else None
        self.refit, self.steps = self.task.refit(best), self.task.steps(best)

    def _observe_anchors(self) -> Tensor:
        """Rows that both fits train on show how the scale of their scores differs."""
        return self._observe(self.task.train, self.task.fit.sample(_ANCHORS))[0]

    def _held_out(self) -> HeldOut | None:
        if (kept := self.kept.pop(HELD_OUT, None)) is None:
            return None
        anchors = (kept.pop("anchors"), self._observe_anchors()) if self.refit else None
        return HeldOut(tuple(x for _, x in sorted(kept.items())), anchors)

    def _conclude(self, held_out: HeldOut | None) -> None:
        self.optimizer.state.clear()
        self.kept.clear()
        if self.finish:
            self.run, self.kept = self.finish(self._run_so_far(), held_out)
            self.records = self.run.metrics
        self._save()

    def _copy_of_weights(self) -> dict[str, Tensor]:
        return {name: x.to("cpu", copy=True) for name, x in weights_of(self.network).items()}

    def _run_so_far(self) -> Run:
        """Raises if its weights are not fit to keep."""
        weights = self.network.parameters()
        self._require_finite("weights are", (x.detach().abs().max().item() for x in weights))
        return replace(self.run, step=self.step, steps=self.steps, metrics=list(self.records))

    def _save(self) -> None:
        if not self.job.is_main:
            return
        self.run = self._run_so_far()
        state = {
            f"{index}.{key}": x
            for index, each in self.optimizer.state_dict()["state"].items()
            for key, x in each.items()
        }
        tensors = {NETWORK: weights_of(self.network), OPTIMIZER: state, **self.kept}
        run_folder.write(self.folder, self.run, tensors)
        if self.step == self.steps:
            metrics.write_all(self.folder, self.records)
        if self.records:
            metrics.draw(self.folder, self.records)
