from typing import Any

from torch import Tensor, nn

from torchx_ops.models.language_model import LanguageModel
from torchx_ops.nn.recurrent import GRU, LSTM, RNN
from torchx_ops.ops.dropout import dropout

_LAYERS: dict[str, Any] = {"lstm": LSTM, "gru": GRU, "rnn": RNN}


class RecurrentLanguageModel(LanguageModel):
    """Embeddings, "lstm", "gru" or "rnn" layers with dropout after each, and a linear head."""

    def __init__(
        self,
        vocab_size: int,
        cell: str = "lstm",
        *,
        width: int = 256,
        layers: int = 2,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        if cell not in _LAYERS:
            raise ValueError(
                f"RecurrentLanguageModel: cell must be one of {', '.join(_LAYERS)}, got {cell!r}"
            )
        self.p = dropout
        self.words = nn.Embedding(vocab_size, width)
        self.recurrent = _LAYERS[cell](
            width, width, layers, batch_first=True, dropout=dropout if layers > 1 else 0
        )
        self.head = nn.Linear(width, vocab_size)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(dropout(self.recurrent(self.words(tokens))[0], self.p, self.training))

    def next_logits(self, tokens: Tensor, cache: Any) -> tuple[Tensor, Any]:
        output, states = self.recurrent(self.words(tokens), cache)
        return self.head(output[:, -1]), states
