"""The ops, the composites and the examples' layers."""

from functools import partial
from itertools import product

import torch

import torchx_ops as tx
from examples import recurrent_cells as cells
from examples.hierarchical_sigmoid import hierarchical_sigmoid_loss
from examples.lstm2d import lstm2d
from examples.nce import nce_loss
from tests.catalogue import formulas as naive
from tests.catalogue.case import N, case, chances, each, ids, normal, offsets_of, uniform

RAGGED = offsets_of(13, 0, 1, 40, 2, 44)
OUTER = offsets_of(2, 0, 3, 1)  # groups six sub-sequences
LENGTHS = torch.tensor([7, 0, 1, 4])


def pools():
    for mode in ("max", "sum", "mean", "sqrt", "first", "last"):

        def pool(x, offsets, mode):
            return tx.sequence_pool(x, mode, offsets=offsets)

        for offsets in (RAGGED, RAGGED[OUTER]):
            yield case("sequence_pool", pool, naive.sequence_pool, normal(N, 10), offsets, mode)
        yield case(
            "sequence_pool_twice",
            lambda x, mode: pool(pool(x, RAGGED, mode), OUTER, mode),
            lambda x, mode: naive.sequence_pool(naive.sequence_pool(x, RAGGED, mode), OUTER, mode),
            normal(N, 10),
            mode,
        )


def crfs():
    mask = torch.tensor([[1, 1, 1, 1], [1, 1, 0, 0], [1, 0, 0, 0], [1, 0, 1, 1]]).bool()
    parameters = normal(10, 10), normal(10), normal(10)
    yield case(
        "crf_log_likelihood",
        lambda x, tags, mask, *rest: tx.crf_log_likelihood(x, tags, *rest, mask=mask),
        each(naive.crf_log_likelihood, 3),
        *(normal(4, 4, 10), ids(10, 4, 4), mask, *parameters),
    )
    yield case(
        "crf_decode",
        lambda x, mask, *rest: tx.crf_decode(x, *rest, mask=mask),
        each(naive.crf_decode, 2),
        *(normal(4, 4, 10), mask, *parameters),
    )


def context_windows():
    def layer(x, offsets, start, size, padding):
        return tx.context_window(x, start, size, padding=padding, offsets=offsets)

    # Sequences of each of these lengths, in one batch.
    offsets = offsets_of(1, 2, 0, 5, 20, 50)
    for start, size in product((-5, -3, -1, 0, 3), (1, 2, 5, 7)):
        for padding in (None, normal(max(0, -start) + max(0, start + size - 1), 10)):
            arguments = normal(78, 10), offsets, start, size, padding
            yield case("context_window", layer, naive.context_window, *arguments)


def composites():
    inner = offsets_of(4, 0, 1, 12, 2, 11)
    for offsets in (inner, inner[OUTER], OUTER):
        rows = normal(len(offsets) - 1, 10)
        yield case("sequence_expand", tx.sequence_expand, naive.sequence_expand, rows, offsets)
    arguments = normal(N, 10), RAGGED, normal(30, 10), offsets_of(0, 0, 9, 1, 20, 0)
    yield case("sequence_concat", tx.sequence_concat, naive.sequence_concat, *arguments)
    for width, taps in ((10, 3), (10, 1), (3, 9)):
        arguments = normal(N, width), normal(N, taps)
        yield case("circular_conv1d", tx.circular_conv1d, naive.circular_conv1d, *arguments)
    yield case("maxout", tx.maxout, naive.maxout, normal(10, 4, 32, 32), 2)
    pyramids = [(normal(4, 16, 20, 10), levels) for levels in (1, 2, 3)] + [(normal(1, 2, 5, 3), 4)]
    for (images, levels), mode in product(pyramids, ("max", "mean")):
        both = tx.spatial_pyramid_pool2d, naive.spatial_pyramid_pool2d
        yield case("spatial_pyramid_pool2d", *both, images, levels, mode)
    both = tx.selective_linear, each(naive.selective_linear, 2)
    yield case(
        "selective_linear", *both, normal(N, 16), ids(256, N, 8), normal(256, 16), normal(256)
    )
    ragged = torch.tensor([[4, 4, 0], [-100, 2, -100], [-100] * 3])
    yield case("selective_linear", *both, normal(3, 4), ragged, normal(6, 4), normal(6))


def sampled_losses():
    both = hierarchical_sigmoid_loss, each(naive.hierarchical_sigmoid_loss, 2)
    for classes in (2, 5, 8):
        arguments = normal(N, 50), ids(classes, N), uniform(classes - 1, 50, low=-0.9)
        yield case("hierarchical_sigmoid_loss", *both, *arguments, normal(classes - 1))

    def layer(x, targets, w, b, sample_weight, noise, textbook):
        options = {"log_score": torch.clone} if textbook else {}
        options["generator"] = torch.Generator().manual_seed(1)
        return nce_loss(x, targets, w, b, noise=noise, sample_weight=sample_weight, **options)

    def formula(x, targets, w, b, sample_weight, noise, textbook):
        noise = x.new_full((4,), 0.25) if noise is None else noise
        drawn = noise.multinomial(N * 10, True, generator=torch.Generator().manual_seed(1))
        weights = [1] * N if sample_weight is None else sample_weight
        score = torch.exp if textbook else naive.sigmoid
        return each(naive.nce_loss, 4)(x, targets, drawn.view(N, 10), weights, w, b, noise, score)

    targets = torch.tensor([[0, 3], [2, -100], [1, 1], [-100, 3]]).repeat(N // 4, 1)
    options = [*product((None, uniform(N)), (None, chances(4)), [False]), (None, None, True)]
    for option in options:
        arguments = normal(N, 16), targets, normal(4, 16), normal(4), *option
        yield case("nce_loss", layer, formula, *arguments, fixed=(5,))


def scanned(cell, states, reverse, x, lengths, *weights):
    zeros = (x.new_zeros(len(x), 4),) * states
    return cells.scan(lambda x, state: cell(x, state, *weights), x, zeros, lengths, reverse)[0]


def recurrent_layers():
    sigmoid = torch.sigmoid
    kinds = [
        (partial(cells.elman_cell, activation=sigmoid), naive.projected_elman, 1),
        (partial(cells.gru_cell, candidate=sigmoid), naive.projected_gru, 3),
    ]
    for activations in (
        {"output": sigmoid},
        {"candidate": sigmoid, "output": sigmoid},
        {"gate": torch.cos},
    ):
        pair = (partial(step, **activations) for step in (cells.lstm_cell, naive.projected_lstm))
        kinds.append((*pair, 4))
    for (cell, step, gates), reverse in product(kinds, (False, True)):
        peepholes = [normal(3, 4)] * (gates == 4)
        yield case(
            cell.func.__name__,
            partial(scanned, cell, 1 + len(peepholes), reverse),
            each(partial(naive.scan, step, 4, reverse), 2),
            *(normal(4, 7, 4 * gates), LENGTHS, normal(4, 4 * gates), *peepholes),
        )

    def layer(x, sizes, w, p, forward, squash=sigmoid):
        return lstm2d(x, w, p, sizes, forward, candidate=squash, output=squash)

    sizes, weights = torch.tensor([[3, 5], [2, 2], [1, 4], [0, 0]]), (normal(4, 20), normal(4, 4))
    for forward in product((True, False), repeat=2):
        both = layer, each(naive.lstm2d, 2)
        yield case("lstm2d", *both, normal(4, 3, 5, 20), sizes, *weights, forward)
        yield case("lstm2d", *both, normal(4, 5, 3, 20), sizes.flip(1), *weights, forward)
    yield case(
        "lstm2d",
        lstm2d,
        each(lambda x, w, p: naive.lstm2d(x, (1, 4), w, p, (True, True), torch.tanh), 1),
        *(normal(2, 1, 4, 20), *weights),
    )


CASES = [
    *pools(),
    *crfs(),
    *context_windows(),
    *composites(),
    *sampled_losses(),
    *recurrent_layers(),
]
