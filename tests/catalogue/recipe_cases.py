"""The recipes that compute a tensor from tensors, beside their definitions."""

import math
from functools import partial

import torch

from tests.catalogue import formulas as naive
from tests.catalogue.case import (
    N,
    case,
    chances,
    each,
    each_number,
    ids,
    normal,
    offsets_of,
    recipe,
    uniform,
)
from tests.catalogue.page import RECIPES

X, P, T, Y = normal(N, 10), chances(N, 10), chances(N, 10), ids(10, N)
COLUMN, IMAGES = uniform(N, 1), normal(2, 3, 8, 16)


def columns(formula):
    """Applies a formula to one feature at a time."""
    return lambda *arguments: each(formula)(*(x.movedim(-1, 0) for x in arguments)).T


def products():
    affine = each(lambda x, w, b: sum(x[i] * w[i] for i in range(len(x))) + b, 1)
    yield recipe("fc", affine, X, normal(10, 6), normal(6))
    yield recipe("trans_fc", lambda x, w: affine(x, w.T, 0), X, normal(6, 10))
    yield recipe("table", each(lambda i, w: w[i], 1), Y, normal(10, 6))
    bilinear = each(lambda a, b, w: torch.stack([a @ matrix @ b for matrix in w]), 2)
    yield recipe("tensor", bilinear, X, normal(N, 5), normal(3, 10, 5))
    yield recipe("identity", torch.clone, X)
    yield recipe("scaling_projection", each(lambda x, w: x * w.item(), 1), X, normal())
    yield recipe("dot_mul_projection", lambda x, w: x @ w.diag(), X, normal(10))
    yield recipe("dot_mul", each(lambda a, b, s: s * a.diag() @ b, 2), X, X, 2.0)
    yield recipe("addto", each(lambda *pair: sum(pair)), X, X)
    for a, b in ((1.0, 0.1), (-2.0, 3.0)):
        yield recipe("scale_shift", lambda x, a, b: each_number(lambda v: a * v + b)(x), X, a, b)
    yield recipe("row_scale", lambda w, x: w[:, 0].diag() @ x, COLUMN, X)
    yield recipe("row_pow", each(lambda w, x: (w.item() * x.log()).exp()), COLUMN, uniform(N, 10))
    yield recipe("row_lerp", each(lambda w, a, b: w * a + (1 - w) * b), COLUMN, X, X)
    mixed = each(lambda w, v: sum(w[k] * v[k] for k in range(5)))
    yield recipe("weighted_sum", mixed, normal(N, 5), normal(N, 5, 20))
    yield recipe("batch_outer", each(lambda a, b: torch.cat([v * b for v in a])), X, X)
    yield recipe("cos", each(lambda a, b, s: s * naive.cosine(a, b), 2), X, X, 2.0)
    scores = each(lambda v, m, s: torch.stack([s * naive.cosine(v, row) for row in m]), 2)
    yield recipe("cosine_scores", scores, normal(N, 20), normal(N, 5, 20), 2.0)
    pattern = ids(8192, 163_840), offsets_of(*[0, 80, 39, 41] * 1024)
    arguments = normal(4, 8192), normal(163_840), *pattern, normal(4096)
    yield recipe("sparse_linear", naive.sparse_linear, *arguments)


def shapes():
    yield recipe("concat", each(lambda a, b: torch.stack([*a, *b])), X, normal(N, 3))
    yield recipe("resize", lambda x, n: torch.stack(torch.cat(list(x)).split(n)), X, 25)
    tiled = each(lambda x, copies: x[[i % 100 for i in range(100 * copies)]], 1)
    yield recipe("tile_features", tiled, normal(N, 100), 10)
    yield case(
        "multiplex",
        lambda ids, *xs: RECIPES["multiplex"](ids, xs),
        each(lambda i, *xs: xs[i]),
        *(ids(2, 512), normal(512, 100), normal(512, 100)),
    )
    yield recipe("pad", naive.pad, normal(10, 4, 36, 31), (3, 5, 2, 3, 1, 2))
    offsets = offsets_of(13, 0, 87)
    yield recipe("sequence_reshape", naive.sequence_reshape, normal(N, 100), offsets, 10)


def images():
    yield recipe("conv", each(naive.conv, 1), IMAGES, normal(16, 3, 3, 2), normal(16), 2, (1, 0))
    spread = each(naive.conv_transpose, 1)
    yield recipe("conv_transpose", spread, IMAGES, normal(3, 4, 3, 3), normal(4), 2, 1, 1)
    yield recipe("max_pool", partial(naive.pool, torch.amax), IMAGES, 3, 2)
    yield recipe("avg_pool", partial(naive.pool, torch.mean), IMAGES, 3, 2)
    yield recipe("bilinear_interp", naive.bilinear_interp, IMAGES, (13, 9))
    own = each(lambda x, w, *rest: naive.conv(x, w, 0, *rest), 2)
    yield recipe("per_sample_conv2d", own, IMAGES, normal(2, 16, 3, 3, 2), 2, (1, 0))
    for arguments in (
        (normal(2, 3, 32, 64), (32, 4), (2, 2), (0, 0)),
        (IMAGES, (3, 2), (2, 3), (1, 2)),
        (IMAGES, (11, 5), (2, 4), (1, 0)),
    ):
        yield recipe("image_to_sequence", naive.image_to_sequence, *arguments)


def norms():
    scaled = columns(lambda x, w, b: naive.normalised(x) * w + b)
    yield recipe(
        "batch_norm",
        lambda x, mean, var, w, b, keep: scaled(x, w, b),
        *(X, normal(10), uniform(10), normal(10), normal(10), 0.9),
        fixed=(1, 2),
    )
    yield recipe("layer_norm", each(lambda x, w: naive.normalised(x) * w, 1), X, normal(10))
    yield recipe("cmrnorm", naive.cmrnorm, normal(2, 8, 3, 4), 5, 0.3, 0.75)
    data = normal(200, 20)
    yield recipe("z_score", columns(lambda x, m, s: x / s - m / s), data, normal(20), uniform(20))
    ends = uniform(20), uniform(20, low=2, high=3)
    yield recipe("min_max", columns(lambda x, a, b: 1 - (b - x) / (b - a)), data, *ends)
    largest = torch.tensor([0.03, 0.5, 1, 9.9, 10, 100, 101, 999, 1000, 4e4] * 2).double()
    yield recipe("decimal_scaling", naive.decimal_scaling, data, largest, fixed=(1,))


def activations():
    for name, formula in {
        "relu": lambda v: max(v, 0),
        "sigmoid": lambda v: 1 / (1 + math.exp(-v)),
        "tanh": math.tanh,
        "silu": lambda v: v / (1 + math.exp(-v)),
        "gelu": lambda v: v * (1 + math.erf(v / math.sqrt(2))) / 2,
    }.items():
        yield recipe(name, each_number(formula), X)
    yield recipe("softmax", each(naive.softmax), X)
    yield recipe("log_softmax", each(lambda x: naive.softmax(x).log()), X)
    leaky = each(lambda x, w: x.where(x > 0, w[[i // (192 // len(w)) for i in range(192)]] * x), 1)
    for slopes in (1, 3, 192):
        yield recipe("grouped_prelu", leaky, normal(N, 192), normal(slopes))


def module(name, build, call, formula, *inputs):
    """Its parameters become arguments after the inputs, so that they are checked too."""
    layer = build().double().eval()
    names, weights = zip(*layer.named_parameters(), strict=True)

    def run(*arguments):
        state = dict(zip(names, arguments[len(inputs) :], strict=True))

        def model(*args, **options):
            return torch.func.functional_call(layer, state, args, options)

        return call(model, *arguments[: len(inputs)])

    return case(name, run, formula, *inputs, *(uniform(*w.shape, low=-0.9) for w in weights))


def modules():
    def apply(model, *inputs):
        return model(*inputs)

    linear = each(lambda x, w, b: w @ x + b, 1)
    yield module("linear", partial(RECIPES["linear"], 10, 6), apply, linear, X)
    for name, step in {
        "elman": naive.torch_elman,
        "lstm": naive.torch_lstm,
        "peephole_lstm": naive.torch_lstm,
        "reset_before_gru": naive.torch_gru,
    }.items():
        yield module(
            name,
            partial(RECIPES[name], 10, 4),
            lambda model, x, lengths: model(x, lengths=lengths)[0],
            each(partial(naive.scan, step, 4, False), 2),
            *(normal(4, 7, 10), torch.tensor([7, 0, 1, 4])),
        )
    state = normal(N, 4)
    name = "reset_before_gru_cell"
    step = each(lambda x, h, *weights: naive.torch_gru(x, h, None, *weights)[0], 2)
    yield module(name, partial(RECIPES[name], 10, 4), apply, step, X, state)
    pairs = each(lambda *args: torch.stack(naive.torch_lstm(*args[:-1], 0, args[-1])), 3)
    weights = normal(16, 10), normal(16, 4), normal(16), normal(3, 4)
    yield recipe("peephole_lstm_cell", lambda *a: pairs(*a).unbind(1), X, state, state, *weights)

    def stacked(x, *weights):
        for start in range(0, len(weights), 12):
            x = naive.gpt_cell(x, 2, *weights[start : start + 12])
        return x

    cell, text = partial(RECIPES["gpt_cell"], 8, 2), normal(3, 5, 8)
    yield module("gpt_cell", cell, RECIPES["causal"], each(stacked, 1), text)
    block = partial(RECIPES["gpt_block"], cell(), 2)
    yield module("gpt_block", block, RECIPES["causal"], each(stacked, 1), text)
    yield recipe("multihead_attention", each(naive.multihead_attention, 1), normal(3, 5, 24), 2)
    embed = each(lambda ids, w, p: torch.stack([w[i] + p[t] for t, i in enumerate(ids)]), 1)
    yield recipe("gpt_embedding", embed, ids(10, 3, 5), normal(10, 8), normal(7, 8))


def losses():
    yield recipe("cross_entropy", each(lambda p, y: -p[y].log()), uniform(N, 10), Y)
    of_logits = each(lambda z, t: -t @ naive.softmax(z).log())
    yield recipe("soft_cross_entropy_of_logits", of_logits, X, T)
    yield recipe("soft_cross_entropy_of_logs", each(lambda log_p, t: -t @ log_p), X, T)
    yield recipe("soft_cross_entropy", each(lambda p, t: -t @ p.log()), P, T)
    yield recipe("binary_cross_entropy", each(naive.binary_cross_entropy), uniform(N, 10), T)
    labelled = each(
        lambda p, ids: naive.binary_cross_entropy(p, p.new_tensor([c in ids for c in range(10)]))
    )
    yield recipe("multi_label_cross_entropy", labelled, uniform(N, 10), ids(10, N, 3))

    def self_norm(z, y, alpha):
        u = z.exp()
        return -u[y].log() + u.sum().log() + alpha * u.sum().log() ** 2

    yield recipe("self_norm_cross_entropy", each(self_norm, 2), normal(N, 50), ids(50, N), 0.1)
    yield recipe("square_error", each(lambda x, t, w: w * (x - t) @ (x - t)), X, X, uniform(N))
    yield recipe("sum_cost", each(sum), X)

    def ranknet(a, b, t, w):
        return (1 if w is None else w) * ((1 + (a - b).exp()).log() - t * (a - b))

    for w in (None, uniform(N)):
        yield recipe("ranknet_loss", ranknet, normal(N), normal(N), uniform(N), w, fixed=(3,))
    scores = uniform(N, low=-3, high=3)
    yield recipe("modified_huber_loss", each(naive.modified_huber_loss), scores, ids(2, N))
    # The last target does not fit in its two steps.
    targets, lengths = torch.tensor([[0, 1], [1, 1], [1, 0], [0, 0]]), torch.tensor([4, 4, 3, 2])
    yield recipe(
        "ctc",
        lambda z, *rest: each(naive.ctc)(z.transpose(0, 1), *rest),
        *(normal(4, 4, 3), targets, lengths, torch.tensor([2, 2, 1, 2])),
    )
    hits = each(lambda z, y: z[y] == z.max())
    yield recipe("accuracy", lambda z, y: hits(z, y).sum() / N, X, Y, fixed=(0,))


CASES = [*products(), *shapes(), *images(), *norms(), *activations(), *modules(), *losses()]
