"""A stored report may use any class of its format, and the folders here do not hold them all."""

import dataclasses
import json
from pathlib import Path

import pytest

from torchverdict import reasons, results

RELEASED = json.loads(Path(__file__).with_name("fields-1.json").read_text())


def of_each_release(kind):
    files = sorted(Path(__file__).parent.glob(f"{kind}-*.*.json"))
    return [pytest.param(json.loads(file.read_text()), id=file.stem) for file in files]


@pytest.mark.parametrize("name", RELEASED)
def test_released_fields_keep_their_order_and_later_ones_are_optional(name):
    fields = dataclasses.fields(getattr(results, name))
    assert [each.name for each in fields if not each.kw_only] == RELEASED[name].split()
    required = [each for each in fields if each.default is each.default_factory is dataclasses.MISSING]
    assert [each.name for each in required if each.kw_only] == []


@pytest.mark.parametrize("classes", of_each_release("fields"))
def test_released_fields_keep_their_names(classes):
    for name, fields in classes.items():
        assert set(fields.split()) <= {each.name for each in dataclasses.fields(getattr(results, name))}, name


@pytest.mark.parametrize("codes", of_each_release("codes"))
def test_released_codes_keep_their_names(codes):
    released = {f"{kind}.{name}" for kind, names in codes.items() for name in names.split()}
    assert released <= {member.code for kind in reasons.Code.__subclasses__() for member in kind}
