from collections import Counter

import pytest
import torch
from support import rule
from torch._inductor import inductor_prims  # noqa: F401

from torchverdict.operators import table
from torchverdict.operators.rule import Bounds, Kind, Rule

NAMES = [name for row in table.ROWS for name in row.split()]


def test_an_operator_stands_in_one_row():
    assert [name for name, rows in Counter(NAMES).items() if rows > 1] == []


def test_every_name_is_an_operator():
    named, spaces = (name for name in NAMES if "*" not in name), (torch.ops.aten, torch.ops.prims)
    assert [
        name for name in named if not any(hasattr(each, name) or hasattr(each, f"{name}_") for each in spaces)
    ] == []


def test_the_arguments_that_rules_name_exist():
    for name in (name for name in NAMES if "*" not in name):
        found = table.rule_named(f"aten.{name}")
        wanted = {*found.cancelling, found.error_follows} - {""}
        arguments = (each.name for each in getattr(torch.ops.aten, name).default._schema.arguments) if wanted else ()
        assert wanted <= set(arguments), name


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("aten._foreach_mul_", Rule(Kind.ARITHMETIC, bounds=Bounds.MONOTONE, operation="*")),
        ("aten.randn_like", Rule(takes_only_shapes=True)),
        ("aten._scaled_dot_product_flash_attention_for_cpu", Rule(Kind.ATTENTION, is_attention=True)),
        ("aten.sinc", Rule()),
    ],
)
def test_looking_up(name, expected):
    assert table.rule_named(name) == expected


def test_a_custom_operator_does_not_get_the_freedom_of_its_namesake():
    @torch.library.custom_op("namesake::sort", mutates_args=())
    def sort(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return tuple(x.sort(stable=True))

    ties, other_order = torch.zeros(2), torch.tensor([1, 0])
    assert rule(lambda x: x.sort().indices, ties, compiled=other_order).verdict == "unspecified"
    assert not rule(lambda x: sort(x)[1], ties, compiled=other_order).verdict.harmless
