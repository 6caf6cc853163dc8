from collections.abc import Sequence, Sized

from torch import Tensor, nn

from torchx_ops.ops.pad import mode_code, pad


class Pad(nn.Module):
    """`torchx_ops.pad` as a module."""

    def __init__(
        self, pad: Sequence[int], mode: str = "constant", value: complex | None = None
    ) -> None:
        super().__init__()
        mode_code("Pad", mode, value)
        if not isinstance(pad, Sized) or len(pad) % 2:
            raise ValueError(f"Pad: needs two widths for each padded axis, got {pad}")
        self.pad, self.mode, self.value = tuple(pad), mode, value

    def forward(self, input: Tensor) -> Tensor:
        return pad(input, self.pad, self.mode, self.value)

    def extra_repr(self) -> str:
        return f"{self.pad}, mode={self.mode!r}, value={self.value}"
