from torch import Tensor, nn

from torchx_ops.ops.sequence_pool import mode_number, sequence_pool


class SequencePool(nn.Module):
    """`torchx_ops.sequence_pool` as a module."""

    def __init__(self, mode: str = "mean") -> None:
        super().__init__()
        mode_number("SequencePool", mode)
        self.mode = mode

    def forward(
        self, input: Tensor, lengths: Tensor | None = None, *, offsets: Tensor | None = None
    ) -> Tensor:
        return sequence_pool(input, self.mode, lengths=lengths, offsets=offsets)

    def extra_repr(self) -> str:
        return repr(self.mode)
