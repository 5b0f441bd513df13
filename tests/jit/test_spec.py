"""A BuildSpec writes its own methods, and must still be a frozen dataclass to its users."""

import dataclasses
import pickle

import pytest

import opbuild


@dataclasses.dataclass(frozen=True)
class Derived(opbuild.BuildSpec):
    more: int = 0


@pytest.mark.parametrize("spec", [opbuild.BuildSpec("a"), Derived("a", more=1)])
def test_a_spec_is_frozen_and_can_be_replaced_and_pickled(spec):
    with pytest.raises(dataclasses.FrozenInstanceError):
        spec.name = "b"
    with pytest.raises(dataclasses.FrozenInstanceError):
        del spec.name
    assert vars(dataclasses.replace(spec, name="b")) == vars(spec) | {"name": "b"}
    assert pickle.loads(pickle.dumps(spec)) == spec
