"""Saves the gradients of one training step, taken by one process and by two ranks."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import save_file

import torchx_ops as tx
from torchx_ops.data import EncodedTexts, TokenDataset
from torchx_ops.training.job import Job
from torchx_ops.training.loop import Trainer
from torchx_ops.training.tasks import Task


def step(rank, ranks, folder):
    if ranks > 1:
        dist.init_process_group("gloo", f"file://{folder}/meeting", world_size=ranks, rank=rank)
    for rows in (5, 1):
        torch.manual_seed(0)
        model = tx.models.LSTMClassifier(9, 3, width=4, dropout=0)
        texts = EncodedTexts(torch.randint(9, (15,)), torch.arange(1, 6)[-rows:])
        examples = TokenDataset(texts, torch.arange(rows) % 3)
        task = Task(examples, examples, batch_size=8, steps=1, seed=0, epochs=1)
        Trainer(model, task, Job(torch.device("cpu"), rank, ranks), folder, {}, 1e-3).run()
        if rank == 0:
            save_file(
                {name: x.grad for name, x in model.named_parameters()}, folder / f"{rows}-{ranks}"
            )
    if ranks > 1:
        dist.destroy_process_group()


if __name__ == "__main__":
    step(0, 1, Path(sys.argv[1]))
    torch.multiprocessing.spawn(step, (2, Path(sys.argv[1])), nprocs=2)
