"""A stored report may use any class of its format, and the folders here do not hold them all."""

import dataclasses
import json
from pathlib import Path

import pytest

from torchverdict import reasons, results

RELEASED = json.loads(Path(__file__).with_name("fields-1.json").read_text())
FIELDS, CODES = (json.loads(Path(__file__).with_name(f"{each}-0.2.json").read_text()) for each in ("fields", "codes"))


@pytest.mark.parametrize("name", RELEASED)
def test_released_fields_keep_their_order_and_later_ones_are_optional(name):
    fields = dataclasses.fields(getattr(results, name))
    assert [each.name for each in fields if not each.kw_only] == RELEASED[name].split()
    required = [each for each in fields if each.default is each.default_factory is dataclasses.MISSING]
    assert [each.name for each in required if each.kw_only] == []


@pytest.mark.parametrize("name", FIELDS)
def test_the_fields_of_release_0_2_keep_their_names(name):
    assert set(FIELDS[name].split()) <= {each.name for each in dataclasses.fields(getattr(results, name))}


def test_the_codes_of_release_0_2_keep_their_names():
    released = {f"{kind}.{name}" for kind, names in CODES.items() for name in names.split()}
    assert released <= {member.code for kind in reasons.Code.__subclasses__() for member in kind}
