"""Trains a BiLSTM-CRF tagger on a CoNLL-style file, and reports its accuracy on another."""

import argparse
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

import torchx_ops as tx
from examples.conll import Sentence, read_conll
from torchx_ops.data import build_vocab_from_iterator, to_tensor
from torchx_ops.errors import InputError


class Tagger(nn.Module):
    def __init__(self, training: Sequence[Sentence], width: int) -> None:
        super().__init__()
        # Words seen once stand in for the unknown ones, so that their embedding is trained too.
        self.words = build_vocab_from_iterator((s.words for s in training), 2, ["<unk>"])
        self.words.set_default_index(0)
        self.tags = build_vocab_from_iterator(s.tags for s in training)
        self.embedding = nn.Embedding(len(self.words), width)
        self.dropout = tx.nn.Dropout(0.25)
        self.lstm = tx.nn.LSTM(width, width, batch_first=True, bidirectional=True)
        self.head = nn.Linear(2 * width, len(self.tags))
        self.crf = tx.nn.CRF(len(self.tags), batch_first=True)

    def emissions(self, texts: Sequence[list[str]]) -> tuple[Tensor, Tensor]:
        """Each word's score for each tag, and the mask of the real words."""
        tokens = to_tensor([self.words(words) for words in texts], 0)
        lengths = torch.tensor([len(words) for words in texts])
        states, _ = self.lstm(self.dropout(self.embedding(tokens)), lengths=lengths)
        return self.head(states), torch.arange(tokens.shape[1]) < lengths[:, None]

    def loss(self, sentences: Sequence[Sentence]) -> Tensor:
        emissions, mask = self.emissions([s.words for s in sentences])
        tags = to_tensor([self.tags(s.tags) for s in sentences], 0)
        return -self.crf(emissions, tags, mask, reduction="token_mean")

    @torch.no_grad()
    def tag(self, texts: Sequence[list[str]]) -> list[list[str]]:
        return [self.tags.lookup_tokens(path) for path in self.crf.decode(*self.emissions(texts))]


def train(model: Tagger, sentences: Sequence[Sentence], epochs: int, batch_size: int) -> None:
    optimizer = torch.optim.Adam(model.parameters(), 5e-3)
    model.train()
    for epoch in range(1, epochs + 1):
        losses = []
        for rows in torch.randperm(len(sentences)).split(batch_size):
            loss = model.loss([sentences[row] for row in rows.tolist()])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        print(f"epoch {epoch}: loss {sum(losses) / len(losses):.4f}", flush=True)


def accuracy(model: Tagger, sentences: Sequence[Sentence], batch_size: int) -> float:
    """The share of words with the right tag. A tag that training never saw counts as a miss."""
    model.eval()
    hits: list[bool] = []
    for start in range(0, len(sentences), batch_size):
        batch = sentences[start : start + batch_size]
        for sentence, guess in zip(batch, model.tag([s.words for s in batch]), strict=True):
            hits += [a == b for a, b in zip(sentence.tags, guess, strict=True)]
    return sum(hits) / len(hits)


def main(arguments: Sequence[str] | None = None) -> float:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path)
    parser.add_argument("test", type=Path)
    parser.add_argument("--word-column", type=int, default=0, help="from 0; 1 for CoNLL-U")
    parser.add_argument("--tag-column", type=int, default=-1, help="the last; 3 for CoNLL-U")
    parser.add_argument("--encoding", default="utf-8")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--width", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(arguments)
    if min(options.epochs, options.batch_size, options.width) < 1:
        parser.error("--epochs, --batch-size and --width must be at least 1")
    layout = options.word_column, options.tag_column, options.encoding
    try:
        training, test = read_conll(options.train, *layout), read_conll(options.test, *layout)
    except (InputError, OSError, LookupError) as error:
        raise SystemExit(f"error: {error}") from None

    torch.manual_seed(options.seed)
    model = Tagger(training, options.width)
    print(f"{len(training)} sentences, {len(model.words)} words, {len(model.tags)} tags")
    train(model, training, options.epochs, options.batch_size)
    result = accuracy(model, test, options.batch_size)
    print(f"test accuracy: {result:.2%} of {sum(len(s.words) for s in test)} words")
    return result


if __name__ == "__main__":
    main()
