"""A float32 head may sum over the vocabulary in any order."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, linear

import logitcheck as lc
from logitcheck.replay.long_sums import SequentialSums

VOCABULARY = 50_000
IDS = torch.randint(50, (2, 6), generator=torch.Generator().manual_seed(0))


def in_sequence(rows, matrix):
    terms = rows.detach().numpy()[..., None] * matrix.detach().numpy()
    return torch.from_numpy(np.cumsum(terms, -2)[..., -1, :].copy())


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, rows, weight, product):
        ctx.save_for_backward(rows, weight)
        ctx.product = product
        return rows @ weight.T

    @staticmethod
    def backward(ctx, gradient):
        rows, weight = ctx.saved_tensors
        return ctx.product(gradient, weight), gradient.flatten(0, 1).T @ rows.flatten(0, 1), None


class Head(nn.Linear):
    product = None

    def forward(self, rows):
        return Product.apply(rows, self.weight, self.product) if self.product else super().forward(rows)


class Model(nn.Module):
    """Its head's rows have a common part, as a trained model's do."""

    def __init__(self, product=None):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.head = nn.Embedding(50, 8), Head(8, VOCABULARY, bias=False)
        self.head.weight.data, self.head.product = torch.randn(VOCABULARY, 8) + 2, product

    def forward(self, input_ids, labels=None):
        logits = self.head(self.embedding(input_ids))
        return logits if labels is None else cross_entropy(logits.flatten(0, 1), labels.flatten())


def step(model):
    (loss := model(IDS, IDS.roll(1))).backward()
    return loss


PRODUCTS = [
    (in_sequence, True),
    (lambda rows, matrix: rows @ matrix * 1.001, False),
    (lambda rows, matrix: (rows @ matrix).bfloat16().float(), False),
]


@pytest.mark.parametrize(("product", "is_right"), PRODUCTS)
def test_a_step_is_allowed_any_order_and_no_more(product, is_right):
    result = lc.check_step(Model(product), Model(), step)
    assert (result.passed, result.module) == (is_right, None if is_right else "head"), result
    assert ("The noisiest is head" in str(result)) == is_right


@pytest.mark.parametrize(("product", "is_right"), PRODUCTS)
def test_so_is_a_model(product, is_right):
    result = lc.check_model(Model(product), Model(), inputs={"input_ids": IDS, "labels": IDS.roll(1)})
    assert (result.passed, result.module) == (is_right, None if is_right else "head"), result


@pytest.mark.parametrize(
    "product",
    [
        lambda rows, matrix: rows @ matrix,
        lambda rows, matrix: linear(rows, matrix.T),
        lambda rows, matrix: torch.addmm(torch.zeros(()), rows, matrix),
    ],
)
def test_the_error_that_is_added_is_that_of_a_sum_in_sequence(product):
    rows, matrix = torch.rand(VOCABULARY, 14, generator=torch.Generator().manual_seed(0)).split([6, 8], 1)
    exact = rows.T.double() @ matrix.double()
    with SequentialSums():
        noisy = product(rows.T, matrix)
    added, own = noisy - product(rows.T, matrix), in_sequence(rows.T, matrix) - exact
    assert float(added.norm() / own.norm()) == pytest.approx(1, abs=0.2)
