from torch import Tensor


def maxout(input: Tensor, pieces: int, dim: int = 1) -> Tensor:
    """The maximum of each run of `pieces` adjacent channels. Ties share the gradient."""
    if not -input.dim() <= dim < input.dim() or pieces < 1 or input.shape[dim] % pieces:
        raise RuntimeError(
            f"maxout: needs a positive number of pieces that divides axis {dim}, "
            f"got {pieces} and shape {tuple(input.shape)}"
        )
    dim %= input.dim()
    return input.unflatten(dim, (input.shape[dim] // pieces, pieces)).amax(dim + 1)
