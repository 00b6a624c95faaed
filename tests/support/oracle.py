"""The walker as an oracle: it compares a recovered actor with an undisturbed one."""

from types import SimpleNamespace

from raykeep.actor.process.loss_check import LossCheck
from raykeep.check.losses import Comparison
from raykeep.check.paths import Path
from raykeep.check.plan import Plan
from raykeep.check.walker import Built, Walker
from raykeep.util.ownership import Ownership


def _is_a_constant(label):
    return label.partition(":")[2].isupper()


def differences(one, other):
    """Names where the two differ in a value or in what they share, their modules included."""
    found, declared = [], SimpleNamespace(is_transient=_is_a_constant, transient_objects=list)
    for now, restored in (one, other), (other, one):
        walker, check = Walker(Ownership(type(now))), LossCheck(type(now), declared)
        ours, theirs = check.bounds(now), check.bounds(restored)
        bounds = ours._replace(
            slots=ours.slots | theirs.slots, objects=ours.objects | theirs.objects
        )
        comparison = Comparison(walker, bounds, walker.picture([now], bounds), Built(), Plan())
        found += [str(each.path) for each in comparison.losses([(now, restored, Path(None, ""))])]
    return sorted(set(found))
