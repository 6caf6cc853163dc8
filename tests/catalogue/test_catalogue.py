"""Every layer gives its formula's values, and gradients that match finite differences."""

import math
import re

import pytest
import torch
from torch.testing import assert_close

from tests.catalogue import library_cases, recipe_cases
from tests.catalogue.page import RECIPES, ROWS

CASES = library_cases.CASES + recipe_cases.CASES
NO_GRADIENT = {"crf_decode", "accuracy"}
DEVIATIONS = {
    "kaiming_uniform": math.sqrt(2 / 100),
    "kaiming_normal": math.sqrt(2 / 100),
    "xavier_uniform": math.sqrt(2 / 500),
    "xavier_normal": math.sqrt(2 / 500),
}
CHECKED_BELOW = {
    *DEVIATIONS,
    *("orthogonal", "zeros", "ones", "sgd", "adam", "dropout", "sample_top_k_top_p"),
    *("char_tokenize", "word_tokenize", "number_tokens", "detokenize"),
}


def over(cases):
    return pytest.mark.parametrize("case", cases, ids=[case.name for case in cases])


@over(CASES)
def test_values(case):
    arguments = case.draw()
    assert_close(case.layer(*arguments), case.formula(*arguments))


@over([case for case in CASES if case.name not in NO_GRADIENT])
def test_gradients(case):
    arguments = case.draw()
    varied = [
        x.requires_grad_()
        for place, x in enumerate(arguments)
        if torch.is_tensor(x) and x.is_floating_point() and place not in case.fixed
    ]
    fast = sum(x.numel() for x in varied) > 64
    assert torch.autograd.gradcheck(case.layer, arguments, fast_mode=fast)


def test_every_recipe_is_checked():
    checked = {case.name for case in recipe_cases.CASES} | CHECKED_BELOW
    assert set(RECIPES) == checked | {"causal"}  # which runs the GPT cases


def test_every_row_has_an_expression_or_a_link():
    for name, how in ROWS:
        if how.startswith("[below]"):
            assert name.strip("`") in RECIPES
        else:
            assert re.fullmatch(r"`[^`]+`|\[.+\]\(\S+\)", how), name


@pytest.mark.parametrize("name", DEVIATIONS)
def test_random_initialisers(name):
    w = torch.zeros(100, 400)
    RECIPES[name](w.T)
    # Five standard errors of a deviation, from this many draws.
    assert w.std().item() == pytest.approx(DEVIATIONS[name], rel=5 / math.sqrt(2 * w.numel()))
    assert (w.abs().max() < 2 * DEVIATIONS[name]) == name.endswith("uniform")


def test_other_initialisers():
    w = RECIPES["orthogonal"](torch.empty(6, 6))
    assert_close(w @ w.T, torch.eye(6))
    assert (RECIPES["zeros"](w) == 0).all() and (RECIPES["ones"](w) == 1).all()


@pytest.mark.parametrize(("name", "expected"), [("sgd", [0.7, 1.05]), ("adam", [0.9, 1.1])])
def test_an_optimiser_takes_its_first_step(name, expected):
    w = torch.ones(2, requires_grad=True)
    w.grad = torch.tensor([3, -0.5])
    RECIPES[name]([w], 0.1).step()
    assert_close(w.detach(), torch.tensor(expected))


def test_dropout():
    x = torch.ones(10_000, dtype=torch.float64, requires_grad=True)
    y = RECIPES["dropout"](x, True)
    assert_close(y.unique(), y.new_tensor([0, 1.25]), atol=2**-15, rtol=0)  # a 16-bit rate
    assert abs((y == 0).sum() - 2000) < 5 * 40  # standard deviations
    assert_close(torch.autograd.grad(y.sum(), x)[0], y)
    assert torch.equal(RECIPES["dropout"](x, False), x)


def test_batch_norm_keeps_its_share_of_the_running_mean():
    x, mean = torch.randn(8, 3), torch.ones(3)
    RECIPES["batch_norm"](x, mean, torch.ones(3), None, None, 0.9)
    assert_close(mean, 0.9 + 0.1 * x.mean(0))


@pytest.mark.parametrize(
    ("k", "p", "kept"), [(3, None, {0, 1, 3}), (None, 0.6, {1, 3}), (2, 0.55, {1})]
)
def test_sampling(k, p, kept):
    logits = torch.tensor([0.2, 0.4, 0.1, 0.3]).log().expand(500, 4)
    assert set(RECIPES["sample_top_k_top_p"](logits, k, p).tolist()) == kept


def test_tokenizers():
    assert RECIPES["char_tokenize"]("né!") == ["n", "é", "!"]
    tokens = RECIPES["word_tokenize"]("to be, to")
    assert tokens == ["to", " ", "be", ",", " ", "to"]
    vocab = RECIPES["number_tokens"](tokens)
    assert vocab(tokens) == [0, 1, 2, 3, 1, 0]
    assert RECIPES["detokenize"]([-1, *vocab(tokens), 4], vocab) == "to be, to"


def test_recipes_refuse_bad_ids_and_widths():
    for bad in (-1, 2):
        with pytest.raises(RuntimeError, match=f"index {bad} is out of bounds"):
            RECIPES["multiplex"](torch.tensor([bad]), [torch.ones(1, 3)] * 2)
    with pytest.raises(ValueError, match=r"4 must divide \[2, 6\]"):
        RECIPES["sequence_reshape"](torch.ones(4, 2), torch.tensor([0, 1, 4]), 4)
