"""The layers' definitions as naive loops. They share no code with what they check."""

import math
from itertools import groupby, pairwise, product

import torch


def sigmoid(x):
    return 1 / (1 + (-x).exp())


def softmax(x):
    return x.exp() / x.exp().sum()


def cosine(a, b):
    return (a @ b) / ((a @ a) * (b @ b)).sqrt()


def normalised(x):
    return (x - x.mean()) / (((x - x.mean()) ** 2).mean() + 1e-5).sqrt()


def sequences(x, offsets):
    return [x[start:end] for start, end in pairwise(offsets.tolist())]


def context_window(x, offsets, start, size, padding):
    before, rows = max(0, -start), []
    for sequence in sequences(x, offsets):
        for t in range(len(sequence)):
            for u in range(t + start, t + start + size):
                if 0 <= u < len(sequence):
                    rows.append(sequence[u])
                elif padding is None:
                    rows.append(torch.zeros_like(x[0]))
                else:
                    rows.append(padding[before + (u if u < 0 else u - len(sequence))])
    return torch.cat(rows).view(len(x), -1)


def sequence_pool(x, offsets, mode):
    pool = {
        "max": lambda s: s.max(0).values,
        "sum": sum,
        "mean": lambda s: sum(s) / len(s),
        "sqrt": lambda s: sum(s) / math.sqrt(len(s)),
        "first": lambda s: s[0],
        "last": lambda s: s[-1],
    }[mode]
    return torch.stack([pool(s) if len(s) else 0 * x[0] for s in sequences(x, offsets)])


def sequence_expand(x, offsets):
    spans = pairwise(offsets.tolist())
    return torch.stack([x[i] for i, span in enumerate(spans) for _ in range(*span)])


def sequence_concat(a, a_offsets, b, b_offsets):
    pairs = zip(sequences(a, a_offsets), sequences(b, b_offsets), strict=True)
    joined = [torch.cat(pair) for pair in pairs]
    return torch.cat(joined), torch.tensor([0, *map(len, joined)]).cumsum(0)


def sequence_reshape(x, offsets, width):
    parts = [s.reshape(s.numel() // width, width) for s in sequences(x, offsets)]
    return torch.cat(parts), torch.tensor([0, *map(len, parts)]).cumsum(0)


def circular_conv1d(a, b):
    width, taps = a.shape[1], b.shape[1]
    y = torch.zeros_like(a)
    for i, j in product(range(width), range(taps)):
        y[:, i] += b[:, j] * a[:, (i + j - (taps - 1) // 2) % width]
    return y


def maxout(x, pieces):
    y = x[:, ::pieces].clone()
    for channel in range(x.shape[1]):
        y[:, channel // pieces] = torch.maximum(y[:, channel // pieces], x[:, channel])
    return y


def window(x, top, left, height, width):
    """The part of it that is inside the images."""
    return x[..., max(top, 0) : max(top + height, 0), max(left, 0) : max(left + width, 0)]


def filled_window(x, top, left, height, width):
    y, part = x.new_zeros(*x.shape[:-2], height, width), window(x, top, left, height, width)
    window(y, max(-top, 0), max(-left, 0), *part.shape[-2:]).copy_(part)
    return y


def grid(rows, columns, cell):
    return torch.stack(
        [torch.stack([cell(i, j) for j in range(columns)], -1) for i in range(rows)], -2
    )


def spatial_pyramid_pool2d(x, levels, mode):
    def level(n):
        kh, kw = (math.ceil(side / n) for side in x.shape[2:])
        top, left = (kh * n - x.shape[2] + 1) // 2, (kw * n - x.shape[3] + 1) // 2

        def cell(i, j):
            part = window(x, i * kh - top, j * kw - left, kh, kw).flatten(2)
            return part.amax(2) if mode == "max" and part.numel() else part.sum(2) / (kh * kw)

        return grid(n, n, cell).flatten(1)

    return torch.cat([level(2**index) for index in range(levels)], 1)


def pool(reduce, x, size, stride):
    counts = (1 + math.ceil((side - size) / stride) for side in x.shape[2:])
    return grid(*counts, lambda i, j: reduce(window(x, i * stride, j * stride, size, size), (2, 3)))


def conv(image, w, bias, stride, padding):
    (kh, kw), (top, left) = w.shape[2:], padding
    rows, columns = (image.shape[1] + 2 * top - kh), (image.shape[2] + 2 * left - kw)

    def cell(i, j):
        part = filled_window(image, i * stride - top, j * stride - left, kh, kw)
        return (part * w).sum((1, 2, 3)) + bias

    return grid(rows // stride + 1, columns // stride + 1, cell)


def conv_transpose(image, w, bias, stride, padding, extra):
    size = w.shape[2]
    full = [(side - 1) * stride + size + extra for side in image.shape[1:]]
    y = bias[:, None, None].repeat(1, *full)
    for c, i, j in product(*map(range, image.shape)):
        window(y, i * stride, j * stride, size, size).add_(image[c, i, j] * w[c])
    return y[:, padding:-padding, padding:-padding]


def image_to_sequence(x, block, stride, padding):
    starts = [
        [i * s - p for i in range(1 + math.ceil(max(0, side + 2 * p - k) / s))]
        for side, k, s, p in zip(x.shape[2:], block, stride, padding, strict=True)
    ]
    return torch.stack([filled_window(x, *at, *block).flatten(1) for at in product(*starts)], 1)


def bilinear_interp(x, size):
    def tent(new, old):
        at = [i * (old - 1) / (new - 1) for i in range(new)]
        return x.new_tensor([[max(0, 1 - abs(u - j)) for j in range(old)] for u in at])

    return tent(size[0], x.shape[2]) @ x @ tent(size[1], x.shape[3]).T


def cmrnorm(x, size, scale, power):
    near = [x[:, max(c - size // 2, 0) : c + size // 2 + 1] for c in range(x.shape[1])]
    return x / torch.stack([1 + scale * (part**2).sum(1) for part in near], 1) ** power


def pad(x, widths):
    left, right, top, bottom, before, after = widths
    n, c, h, w = x.shape
    y = x.new_zeros(n, before + c + after, top + h + bottom, left + w + right)
    y[:, before : before + c, top : top + h, left : left + w] = x
    return y


def decimal_scaling(x, largest):
    powers = [min(j for j in range(-9, 9) if value / 10**j < 1) for value in largest.tolist()]
    return x / x.new_tensor([10**j for j in powers])


def sparse_linear(x, values, rows, offsets, bias):
    spans = pairwise(offsets.tolist())
    return torch.stack([x[:, rows[a:b]] @ values[a:b] for a, b in spans], 1) + bias


def selective_linear(x, ids, w, b):
    return torch.stack([0 * b[0] if c == -100 else w[c] @ x + b[c] for c in ids.tolist()])


def causal_attention(q, k, v):
    scale = q.shape[1] ** -0.5
    return torch.stack([softmax(scale * k[: t + 1] @ q[t]) @ v[: t + 1] for t in range(len(q))])


def multihead_attention(qkv, heads):
    return torch.cat([causal_attention(*head.chunk(3, 1)) for head in qkv.chunk(heads, 1)], 1)


def gpt_cell(x, heads, w_in, b_in, w_out, b_out, w1, b1, w2, b2, g1, c1, g2, c2):
    qkv = torch.stack([normalised(row) * g1 + c1 for row in x]) @ w_in.T + b_in
    by_head = zip(*(part.chunk(heads, 1) for part in qkv.chunk(3, 1)), strict=True)
    x = x + torch.cat([causal_attention(*head) for head in by_head], 1) @ w_out.T + b_out
    inner = torch.stack([normalised(row) * g2 + c2 for row in x]) @ w1.T + b1
    return x + (inner * (1 + (inner / math.sqrt(2)).erf()) / 2) @ w2.T + b2


def path_scores(x, transitions, start, end):
    """Every path through one sequence, in lexical order, and its score."""
    paths = torch.tensor(list(product(range(x.shape[1]), repeat=len(x))))
    scores = start[paths[:, 0]] + end[paths[:, -1]]
    for t in range(len(x)):
        scores += x[t, paths[:, t]] + (transitions[paths[:, t - 1], paths[:, t]] if t else 0)
    return paths, scores


def crf_log_likelihood(x, tags, mask, *parameters):
    paths, scores = path_scores(x[mask], *parameters)
    return softmax(scores)[(paths == tags[mask]).all(1)][0].log()


def crf_decode(x, mask, *parameters):
    paths, scores = path_scores(x[mask], *parameters)
    return torch.full(mask.shape, -1).masked_scatter(mask, paths[scores.argmax()])


def ctc(z, target, length, target_length):
    p, blank, total = [softmax(row).tolist() for row in z[:length]], z.shape[1] - 1, 0
    for path in product(range(z.shape[1]), repeat=int(length)):
        if [c for c, _ in groupby(path) if c != blank] == target[:target_length].tolist():
            total += math.prod(p[t][c] for t, c in enumerate(path))
    return z.new_tensor(-math.log(total) if total else 0)


def binary_cross_entropy(p, t):
    return -(t * p.log() + (1 - t) * (1 - p).log()).sum()


def modified_huber_loss(score, y):
    m = score if y else -score
    return -4 * m if m < -1 else (1 - m) ** 2 if m < 1 else 0 * m


def hierarchical_sigmoid_loss(x, label, w, b):
    code, loss = int(label) + len(w) + 1, 0
    for j in range(math.floor(math.log2(code))):
        node = (code >> (j + 1)) - 1
        z = (w[node] @ x + b[node]).clamp(-40, 40)
        loss = loss + (1 + z.exp()).log() - (code >> j & 1) * z
    return loss


def nce_loss(x, targets, drawn, sample_weight, w, b, noise, score):
    def ratio(c):
        return len(drawn) * noise[c] / score(w[c] @ x + b[c])

    true = sum((1 + ratio(c)).log() for c in targets.tolist() if c >= 0)
    return sample_weight * (true + sum((1 + 1 / ratio(c)).log() for c in drawn.tolist()))


def lstm_step(g, i, f, o, c, p, candidate=torch.tanh, gate=sigmoid, output=torch.tanh):
    i, f = gate(i + p[0] * c), gate(f + p[1] * c)
    c = i * candidate(g) + f * c
    return gate(o + p[2] * c) * output(c), c


def torch_elman(x, h, c, w_ih, w_hh, b_ih, b_hh):
    return (w_ih @ x + b_ih + w_hh @ h + b_hh).tanh(), c


def torch_lstm(x, h, c, w_ih, w_hh, b_ih, b_hh, p=(0, 0, 0)):
    i, f, g, o = (w_ih @ x + b_ih + w_hh @ h + b_hh).chunk(4)
    return lstm_step(g, i, f, o, c, p)


def torch_gru(x, h, c, w_ih, w_hh, b_ih, b_hh):
    (r, z, n), (u_r, u_z, u_n) = (w_ih @ x + b_ih + b_hh).chunk(3), w_hh.chunk(3)
    r, z = sigmoid(r + u_r @ h), sigmoid(z + u_z @ h)
    return (1 - z) * (n + u_n @ (r * h)).tanh() + z * h, c


def projected_elman(x, h, c, w):
    return sigmoid(x + h @ w), c


def projected_lstm(x, h, c, w, p, **activations):
    return lstm_step(*(x + h @ w).chunk(4), c, p, **activations)


def projected_gru(x, h, c, w):
    (z, r, n), (u_z, u_r, u_n) = x.chunk(3), w.chunk(3, 1)
    z, r = sigmoid(z + h @ u_z), sigmoid(r + h @ u_r)
    return (1 - z) * h + z * sigmoid(n + (r * h) @ u_n), c


def scan(step, hidden, reverse, x, length, *weights):
    y = x.new_zeros(len(x), hidden)
    h = c = x.new_zeros(hidden)
    for t in sorted(range(length), reverse=reverse):
        h, c = step(x[t], h, c, *weights)
        y[t] = h
    return y


def lstm2d(x, size, w, p, forward, squash=sigmoid):
    """One cell at a time, row by row."""
    y, zero, done = x.new_zeros(*x.shape[:2], len(w)), x.new_zeros(len(w)), {}
    down, right = (1 if way else -1 for way in forward)
    for row, column in product(range(size[0])[::down], range(size[1])[::right]):
        h0, c0 = done.get((row - down, column), (zero, zero))
        h1, c1 = done.get((row, column - right), (zero, zero))
        g, i, f0, f1, o = (x[row, column] + h0 @ w + h1 @ w).chunk(5)
        c = sigmoid(i + p[0] * (c0 + c1)) * squash(g)
        c = c + sigmoid(f0 + p[1] * c0) * c0 + sigmoid(f1 + p[2] * c1) * c1
        y[row, column] = sigmoid(o + p[3] * c) * squash(c)
        done[row, column] = y[row, column], c
    return y
