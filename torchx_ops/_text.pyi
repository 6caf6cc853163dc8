from collections.abc import Iterable
from typing import ClassVar

import numpy as np

class Rule:
    __members__: ClassVar[dict[str, Rule]]

def tokenize(text: str, rule: Rule, /) -> list[str]: ...
def count(texts: Iterable[str], rule: Rule, threads: int, /) -> dict[str, int]: ...

class Encoder:
    def __init__(self, vocabulary: Iterable[str], /) -> None: ...
    def encode(
        self, texts: Iterable[str], rule: Rule, unknown: int, max_length: int, threads: int, /
    ) -> tuple[np.ndarray, np.ndarray, int]: ...
