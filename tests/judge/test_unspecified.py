import math

import pytest
import torch
import torch.nn.functional as F
from support import changed, rule


def half_written(x):
    buffer = torch.empty(6)
    buffer[:3] = x * 2
    return buffer


def test_unwritten_memory_may_hold_anything():
    x = torch.randn(3)
    assert rule(half_written, x, compiled=torch.cat([x * 2, torch.full((3,), math.nan)])).verdict == "unspecified"


def test_unwritten_memory_excuses_no_written_element():
    x = torch.randn(3)
    assert rule(half_written, x, compiled=torch.cat([x * 3, torch.zeros(3)])).verdict == "bug"


def test_memory_that_is_then_written_whole_is_specified():
    x = torch.randn(3)
    assert rule(lambda x: torch.empty(3).copy_(x), x, compiled=x.clone()).verdict == "identical"


WRITES = {
    "index_put": lambda index, values: torch.zeros(3).index_put((index,), values),
    "scatter": lambda index, values: torch.zeros(3).scatter(0, index, values),
    "index_copy": lambda index, values: torch.zeros(3).index_copy(0, index, values),
    "put": lambda index, values: torch.zeros(3).put(index, values),
}


@pytest.mark.parametrize("name", WRITES)
@pytest.mark.parametrize(
    ("result", "verdict"),
    [
        ([1, 4, 0], "unspecified"),
        ([2, 4, 0], "unspecified"),
        ([2.5, 4, 0], "bug"),
        ([1, 3, 0], "bug"),
        ([1, 4, 1], "bug"),
    ],
)
def test_any_one_of_the_writes_to_an_index_may_win(name, result, verdict):
    index, values = torch.tensor([0, 0, 0, 1]), torch.tensor([1.0, 2, 3, 4])
    assert rule(WRITES[name], index, values, compiled=torch.tensor(result, dtype=torch.float32)).verdict == verdict


@pytest.mark.parametrize(
    ("order", "verdict"),
    [([3, 1, 0, 2], "unspecified"), ([1, 3, 2, 0], "unspecified"), ([3, 3, 0, 2], "bug"), ([0, 3, 1, 2], "bug")],
)
def test_equal_values_may_be_sorted_in_any_order(order, verdict):
    assert rule(torch.argsort, torch.tensor([5.0, 1, 5, 1]), compiled=torch.tensor(order)).verdict == verdict


def test_a_stable_sort_and_an_argmax_are_specified():
    x = torch.tensor([5.0, 1, 5, 1])
    assert rule(lambda x: x.argsort(stable=True), x, compiled=torch.tensor([3, 1, 0, 2])).verdict == "bug"
    assert rule(torch.argmax, x, compiled=torch.tensor(2)).verdict == "bug"


def test_what_follows_from_a_tie_is_unspecified_too():
    scores, payload = torch.tensor([1.0, 7, 7, 7]), torch.randn(4, 5)

    def best(scores, payload):
        return payload[scores.topk(1).indices].exp()

    verdicts = [rule(best, scores, payload, compiled=payload[n : n + 1].exp()).verdict for n in range(4)]
    assert [verdict.harmless for verdict in verdicts] == [False, True, True, True]


def test_a_pooling_window_may_name_any_of_its_maxima():
    image = torch.tensor([[[3.0, 3], [1, 0]]])

    def where(image):
        return F.max_pool2d(image, 2, return_indices=True)[1]

    assert rule(where, image, compiled=torch.tensor([[[1]]])).verdict == "unspecified"
    assert rule(where, image, compiled=torch.tensor([[[2]]])).verdict == "bug"


@pytest.mark.parametrize(
    "vectors",
    [lambda a: torch.linalg.eigh(a + a.T)[1], lambda a: torch.linalg.svd(a)[0], lambda a: torch.linalg.qr(a)[0]],
)
def test_a_basis_vector_may_point_either_way(vectors):
    matrix = torch.randn(4, 4)
    flipped = vectors(matrix) * torch.tensor([1, -1, 1, -1])
    assert rule(vectors, matrix, compiled=flipped).verdict == "unspecified"
    assert not rule(vectors, matrix, compiled=changed(flipped, (0, 0), 0.9)).verdict.harmless


@pytest.mark.parametrize("fault", [torch.abs, lambda vectors: vectors * torch.tensor([[1], [-1], [1], [1]])])
def test_a_basis_vector_flips_whole_or_not_at_all(fault):
    def vectors(matrix):
        return torch.linalg.eigh(matrix + matrix.T)[1]

    matrix = torch.randn(4, 4)
    assert not rule(vectors, matrix, compiled=fault(vectors(matrix))).verdict.harmless
