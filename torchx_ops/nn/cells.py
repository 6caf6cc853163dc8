from typing import Any

import torch
from torch import Tensor, nn

from torchx_ops.ops.lstm_cell import one_step
from torchx_ops.ops.recurrent import GRU, GRU_RESET_BEFORE, LSTM, Weights


def new_peephole(beside: Tensor) -> nn.Parameter:
    """For an LSTM with these recurrent weights, drawn as torch draws those."""
    hidden = beside.shape[0] // 4
    return nn.Parameter(beside.new_empty(3, hidden).uniform_(-(hidden**-0.5), hidden**-0.5))


class LSTMCell(nn.LSTMCell):
    """`torch.nn.LSTMCell`, whose gates may see the cell state through `weight_peephole`."""

    peephole = False

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        peephole: bool = False,
    ) -> None:
        super().__init__(input_size, hidden_size, bias, device, dtype)
        self.peephole = peephole
        if peephole:
            self.weight_peephole = new_peephole(self.weight_hh)

    def forward(
        self, input: Tensor, hx: tuple[Tensor, Tensor] | None = None
    ) -> tuple[Tensor, Tensor]:
        peephole = self.weight_peephole if self.peephole else None
        weights = Weights(
            self.weight_ih, self.weight_hh, self.bias_ih, self.bias_hh, None, peephole
        )
        h, c = one_step("LSTMCell", LSTM, input, hx, weights)
        return h, c

    def extra_repr(self) -> str:
        return super().extra_repr() + ", peephole=True" * self.peephole


class GRUCell(nn.GRUCell):
    """`torch.nn.GRUCell`. With `reset_before`, the reset gate acts on h before its product."""

    reset_before = False

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        reset_before: bool = False,
    ) -> None:
        super().__init__(input_size, hidden_size, bias, device, dtype)
        self.reset_before = reset_before

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        weights = Weights(self.weight_ih, self.weight_hh, self.bias_ih, self.bias_hh)
        cell = GRU_RESET_BEFORE if self.reset_before else GRU
        return one_step("GRUCell", cell, input, None if hx is None else [hx], weights)[0]

    def extra_repr(self) -> str:
        return super().extra_repr() + ", reset_before=True" * self.reset_before
