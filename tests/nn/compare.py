import torch

from torchx_ops.check.accuracy import outputs_and_gradients


def randomize(module):
    """Biases start at 0 and gains at 1, which would hide a mistake in using them."""
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.add_(0.2 * torch.randn_like(parameter))
    return module


def results(module, call, inputs):
    """Outputs, then gradients of the inputs and of every parameter."""
    names, parameters = zip(*sorted(module.named_parameters()), strict=True)

    def function(*tensors):
        weights = dict(zip(names, tensors[len(inputs) :], strict=True))

        def bound(*args, **kwargs):
            return torch.func.functional_call(module, weights, args, kwargs)

        return call(bound, *tensors[: len(inputs)])

    return outputs_and_gradients(function, [*inputs, *parameters])
