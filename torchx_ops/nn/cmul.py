from torch import Tensor, nn

from torchx_ops.ops.cmul import cmul


class CMul(nn.Module):
    """`torchx_ops.cmul` as a module."""

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        return cmul(a, b)
