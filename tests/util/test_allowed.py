"""What a field allows holds for subclasses too, and does not get in their way."""

from dataclasses import dataclass, field
from typing import Annotated

import numpy
import pytest
from ray import cloudpickle

from raykeep import Divergence, RaykeepError, Snapshots
from raykeep.recipes import RecipeConfig
from raykeep.util.allowed import at_least, check_fields


@dataclass
class Inner:
    count: Annotated[int, at_least(1)] = 1
    limit: Annotated[float | None, "a note of another library's", at_least(0)] = None


@dataclass
class Outer:
    inner: Inner = field(default_factory=Inner)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"count": 0}, "inner.count must be at least 1, not 0"),
        ({"count": None}, "inner.count must be at least 1, not None"),
        ({"limit": float("nan")}, "inner.limit must be at least 0, not nan"),
        ({"limit": float("inf")}, "inner.limit must be at least 0, not inf"),
    ],
)
def test_a_refusal_names_the_key_what_it_allows_and_the_value(values, message):
    with pytest.raises(RaykeepError, match=f"^{message}$"):
        check_fields(Outer(Inner(**values)))


def test_a_key_that_a_recipe_gives_its_own_default_is_still_checked():
    @dataclass(frozen=True)
    class Config(RecipeConfig):
        steps: int = 3

    with pytest.raises(RaykeepError, match="steps must be at least 1, not 0"):
        Config(run_dir="run", model="model", steps=0)


def test_a_subclass_in_a_script_can_be_sent_to_an_actor():
    @dataclass(frozen=True)
    class Often(Snapshots):
        every: int = 2

    assert cloudpickle.loads(cloudpickle.dumps(Often())).every == 2


def test_a_float_of_numpy_is_a_number():
    assert Divergence(drop=numpy.float64(0.25)).drop == 0.25
