from collections import Counter
from collections.abc import Iterable, Sequence

UNKNOWN = "<unk>"


class Vocabulary:
    """Numbers tokens by their place in a list. Any other token gets 0, like the first."""

    def __init__(self, tokens: Sequence[str]) -> None:
        self.tokens = list(tokens)
        self._ids = {token: index for index, token in enumerate(self.tokens)}

    @classmethod
    def build(
        cls, texts: Iterable[Iterable[str]], *, max_tokens: int = 30_000, min_count: int = 2
    ) -> "Vocabulary":
        """`<unk>`, then the texts' tokens by falling count, and alphabetically within a count."""
        counts = Counter(token for text in texts for token in text)
        common = [token for token, n in counts.items() if n >= min_count and token != UNKNOWN]
        common.sort(key=lambda token: (-counts[token], token))
        return cls([UNKNOWN, *common][:max_tokens])

    def __len__(self) -> int:
        return len(self.tokens)

    def __call__(self, tokens: Iterable[str]) -> list[int]:
        return [self._ids.get(token, 0) for token in tokens]
