"""A slab of a result follows from the slabs of its operands that `operand_dims` names."""

import pytest
import torch

from torchverdict.compat.runtime import dispatch
from torchverdict.operators.dimensions import operand_dims

aten = torch.ops.aten
X = (4, 6, 8)
# An operator, its arguments with shapes in place of tensors, and the dimensions of its result that can be split.
CALLS = [
    (aten.add.Tensor, [X, (6, 1)], {0, 1, 2}),
    (aten.permute.default, [X, [2, 0, -2]], {0, 1, 2}),
    (aten.unsqueeze.default, [X, 1], {0, 2, 3}),
    (aten.sum.dim_IntList, [X, [1]], {0, 1}),
    (aten.amax.default, [X, [-1], True], {0, 1}),
    (aten.cumsum.default, [X, 1], {0, 2}),
    (aten.select.int, [X, 0, 1], {0, 1}),
    (aten.slice.Tensor, [X, 2, 0, 4], {0, 1}),
    (aten.flip.default, [X, [0]], set()),
    (aten.addmm.default, [(8,), (4, 6), (6, 8)], {0, 1}),
    (aten.bmm.default, [X, (4, 8, 2)], {0, 1, 2}),
    (aten.mv.default, [(4, 4), (4,)], set()),
]


@pytest.mark.parametrize(("op", "given", "splittable"), CALLS, ids=lambda each: getattr(each, "__name__", ""))
def test_the_second_half_of_a_result(op, given, splittable):
    def second_half(tensor, dim):
        return tensor if dim is None else tensor.chunk(2, dim)[1]

    args = [torch.randn(each) if isinstance(each, tuple) else each for each in given]
    whole, shapes, found = op(*args), [each for each in given if isinstance(each, tuple)], set()
    for dim in (dim for dim, size in enumerate(whole.shape) if size > 1):
        if (dims := operand_dims(op, dispatch.by_name(op, args, {}), shapes, tuple(whole.shape), dim)) is not None:
            halves = [*map(second_half, args, dims), *args[len(dims) :]]
            torch.testing.assert_close(op(*halves), second_half(whole, dim))
            found.add(dim)
    assert found == splittable


@pytest.mark.parametrize(
    ("result", "dims"), [((24, 8), [[0], [2]]), ((4, 48), [[0], [1]]), ((4, 2, 24), [[0], [1], None])]
)
def test_a_reshape_is_split_where_as_many_elements_come_before(result, dims):
    assert [operand_dims(aten.reshape.default, {}, [X], result, dim) for dim in range(len(result))] == dims
