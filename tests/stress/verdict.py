"""The one accuracy rule, for calls that nobody chose."""

import torch

from torchx_ops.check.accuracy import composites, faults, outputs_and_gradients


def _faults(case, inputs, results):
    """Mixed types are as exact as the narrowest, and the rule cannot judge the wider results."""
    coarsest = max(torch.finfo(x.dtype).eps for x in inputs if x.is_floating_point())
    wider = [i for i, x in enumerate(results) if torch.finfo(x.dtype).eps < coarsest]
    if len({x.dtype for x in inputs if x.is_floating_point()}) == 1:
        wider = []
    excused = [f"result {i} is off" for i in wider if results[i].isfinite().all()]
    return [x for x in faults(case, inputs, results) if not any(each in x for each in excused)]


def _nudged(inputs, seed):
    """The same layout, with values that round another way."""
    generator = torch.Generator().manual_seed(seed)
    for x in inputs:
        if x.is_floating_point():
            dense = x.detach() * (0.5 + torch.rand(x.shape, generator=generator))
            fresh = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype)
            x = dense.to(x.dtype) if 0 in x.stride() else fresh.copy_(dense)
        yield x


def assert_accurate(case, inputs, results, run=None):
    """`run(inputs)` gave the results, and is by default the case with its gradients.

    The rule allows twice plain PyTorch's error, which in a call of a few numbers can be 0 by luck.
    So a miss counts if it is no small one, or if it returns with other values.
    """
    if not any(x.numel() for x in results) or not (found := _faults(case, inputs, results)):
        return
    with composites():
        plain = outputs_and_gradients(case, inputs)
    if not all(x.isfinite().all() for x in plain):
        return  # as with a scale of NaN
    size = max(x.abs().max().item() for x in plain if x.numel())
    near = size * max(torch.finfo(x.dtype).eps for x in plain) ** 0.5
    torch.testing.assert_close(list(results), plain, rtol=0, atol=near, msg=str(found))
    run = run or (lambda inputs: outputs_and_gradients(case, inputs))
    again = [list(_nudged(inputs, seed)) for seed in range(5)]
    assert sum(bool(_faults(case, each, run(each))) for each in again) <= 2, found
