import pickle
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import native_build
from tests.builds import SANITIZER_FLAGS, build_once, python, sanitizer_environment
from tests.ops.harness import threads
from torchx_ops.data import (
    Subwords,
    Vocab,
    build_vocab_from_iterator,
    count_tokens,
    encode,
    get_tokenizer,
)

RULES = [None, "basic_english", "characters", "words"]
AWKWARD = [
    "<br />",
    "<br",
    " />",
    '"',
    "'",
    ".",
    ";",
    "\0",
    "\x1c",
    "\x85",
    "\ud800",
    "İ",
    "Σ",
    "A",
    "a" * 8,
    "😀",
]
TEXTS = st.lists(st.sampled_from(AWKWARD) | st.text(st.characters(), max_size=4)).map("".join)


def basic_english(text):
    """The order matters: a quote inside "<br />" goes before the tag is looked for."""
    text = (
        text.lower().replace("'", " ' ").replace('"', "").replace(".", " . ").replace("<br />", " ")
    )
    for mark in ",()!?":
        text = text.replace(mark, f" {mark} ")
    return text.replace(";", " ").replace(":", " ").split()


@pytest.mark.parametrize(
    ("rule", "text", "tokens"),
    [
        ("basic_english", "It's GREAT.<br /><br />Really?!", "it|'|s|great|.|really|?|!"),
        ("basic_english", 'a"b (c), d;e:f', "ab|(|c|)|,|d|e|f"),
        ("basic_english", 'ÉTÉ\u00a0x\x85y <br" />z <br/>', "été|x|y|z|<br/>"),
        ("words", "Hi,  “नमस्ते” x2!\n", "Hi|,| | |“|नमस्ते|”| |x2|!|\n"),
    ],
)
def test_known_tokens(rule, text, tokens):
    assert get_tokenizer(rule)(text) == tokens.split("|")


@settings(max_examples=400)
@given(TEXTS)
def test_any_string(text):
    assert get_tokenizer("basic_english")(text) == basic_english(text)
    assert get_tokenizer(None)(text) == text.split()
    assert get_tokenizer("characters")(text) == list(text)
    assert "".join(get_tokenizer("words")(text)) == text


def test_every_character():
    text = "a".join(map(chr, range(sys.maxunicode + 1)))
    assert get_tokenizer("basic_english")(text) == basic_english(text)


@given(st.lists(TEXTS, max_size=6), st.sampled_from(RULES), st.none() | st.integers(0, 9))
def test_any_batch_equals_one_text_at_a_time(texts, rule, limit):
    tokenizer = get_tokenizer(rule)
    vocab = build_vocab_from_iterator(map(tokenizer, texts[1:]), specials=["<unk>"])
    vocab.set_default_index(0)
    expected = [vocab(tokenizer(text)) for text in texts]
    for each in (tokenizer, lambda text: tokenizer(text)):
        encoded = encode(iter(texts), each, vocab, limit)
        assert [encoded[i].tolist() for i in range(len(encoded))] == [
            ids[:limit] for ids in expected
        ]
        assert encoded.truncated == sum(len(ids[:limit]) < len(ids) for ids in expected)
        assert count_tokens(texts, each) == Counter(
            token for text in texts for token in tokenizer(text)
        )


def test_threads_keep_the_order():
    texts = [f"É{i} w{i % 97} " * (i % 50) for i in range(5000)]
    tokenizer = get_tokenizer("basic_english")
    with threads(5):
        vocab = Vocab(count_tokens(texts, tokenizer))
        with ThreadPoolExecutor(3) as pool:
            results = list(
                pool.map(lambda _: encode(texts, tokenizer, vocab).ids.tolist(), range(3))
            )
    assert results == [vocab(basic_english(" ".join(texts)))] * 3


def test_mistakes():
    tokenizer, vocab = pickle.loads(pickle.dumps(get_tokenizer(None))), Vocab(["a"])
    assert get_tokenizer(len) is len and encode(["a"], tokenizer, vocab).ids.tolist() == [0]
    with pytest.raises(RuntimeError, match="'b' is not a token"):
        encode(["a b"], tokenizer, vocab)
    vocab.insert_token("b", 0)
    assert encode(["a b"], tokenizer, vocab).ids.tolist() == [1, 0]
    with pytest.raises(TypeError, match="needs strings, got float"):
        encode(["a", float("nan")], tokenizer, vocab)
    with pytest.raises(TypeError, match="got one string"):
        encode("a", tokenizer, vocab)
    with pytest.raises(ValueError, match="or a callable, got 'spacy'"):
        get_tokenizer("spacy")


def test_subwords_are_neither_padded_nor_cut(subwords_file):
    subwords = pickle.loads(pickle.dumps(Subwords.from_file(subwords_file)))
    assert (
        subwords("the happyly ox") == ["the", "happy", "##ly", "o", "##x"] and len(subwords) == 56
    )
    encoded = encode(["the happyly", "\ud800"], subwords)
    assert (
        encoded.lengths.tolist() == [3, 1] and subwords.decode(encoded[0].tolist()) == "the happyly"
    )


@pytest.mark.slow
def test_fuzzing_under_address_sanitizer():
    library = build_once(native_build.text_module(*SANITIZER_FLAGS), "sanitized-text")
    code = f"""
import importlib.util as u, sys, pytest
spec = u.spec_from_file_location("torchx_ops._text", {str(library)!r})
sys.modules[spec.name] = u.module_from_spec(spec)
spec.loader.exec_module(sys.modules[spec.name])
from torchx_ops.data import tokenizer
assert "sanitized" in tokenizer._text.__file__
sys.exit(pytest.main([{__file__!r}, "-x", "--capture=sys", "-k", "not subwords"]))
"""
    result = python("-c", code, PYTHONMALLOC="malloc", **sanitizer_environment())
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[:6000]
