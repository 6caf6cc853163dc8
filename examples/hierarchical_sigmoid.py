"""A loss over many classes that costs log2(classes) products for each sample."""

import torch
import torch.nn.functional as F
from torch import Tensor

import torchx_ops as tx


def hierarchical_sigmoid_loss(
    x: Tensor, labels: Tensor, weight: Tensor, bias: Tensor | None = None
) -> Tensor:
    """-log p(label) for each row of x. The weight is (classes - 1, features).

    The classes are the leaves of a binary heap whose root is node 1, so label y is node
    y + classes. Inner node m turns right with probability sigmoid(weight[m - 1] @ x + bias[m - 1]).
    """
    classes = len(weight) + 1
    wrong = labels[(labels < 0) | (labels >= classes)]
    if len(wrong):
        raise ValueError(
            f"hierarchical_sigmoid_loss: labels must be between 0 and {classes - 1}, got {wrong[0]}"
        )
    depth = (classes - 1).bit_length()
    path = (labels[:, None] + classes) >> torch.arange(depth, device=labels.device)
    rows = (path >> 1) - 1  # -1 once a short path has passed the root
    logits = tx.selective_linear(x, rows, weight, bias, ignore_index=-1).clamp(-40, 40)
    turns = (path & 1).to(logits.dtype)
    losses = F.binary_cross_entropy_with_logits(logits, turns, reduction="none")
    return losses.where(rows >= 0, 0).sum(1)
