"""A stored report may use any class of its format, and the folders here do not hold them all."""

import dataclasses
import json
from pathlib import Path

import pytest

from torchverdict import results

RELEASED = json.loads(Path(__file__).with_name("fields-1.json").read_text())


@pytest.mark.parametrize("name", RELEASED)
def test_released_fields_keep_their_order_and_later_ones_are_optional(name):
    fields = dataclasses.fields(getattr(results, name))
    assert [each.name for each in fields if not each.kw_only] == RELEASED[name].split()
    required = [each for each in fields if each.default is each.default_factory is dataclasses.MISSING]
    assert [each.name for each in required if each.kw_only] == []
