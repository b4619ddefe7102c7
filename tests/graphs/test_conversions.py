import torch
from planted import draft_of

from torchverdict.candidates.recipes import Conversion
from torchverdict.graphs.conversions import conversions_for, convert


def test_a_cast_gives_back_eager_modes_dtype_whatever_the_compiler_takes_it_to_be():
    x, y = torch.randn(3, 3).half().t(), torch.randn(3, 3).half()
    program = draft_of(lambda x, y: x.mul(y), x, y).program
    (node,) = program.units
    node.meta["example_value"] = torch.empty(3, 3)
    cast, copy = conversions_for(node)
    assert cast == Conversion("float", [0, 1], is_method=True, dtype="float16", result="float16")
    assert copy == Conversion("contiguous", [0], is_method=True)
    converted = program.edited(lambda _, nodes: convert(nodes[node.name], cast))
    assert torch.equal(converted.module(x, y)[0], (x.float() * y.float()).half())


def test_a_call_that_writes_gets_none():
    program = draft_of(lambda x: x.mul_(2), torch.randn(3, 3).half().t()).program
    assert list(conversions_for(program.units[0])) == []
