"""Refuses a resume in which an actor with no name might get another's state.

Such actors are told apart by the order in which they are created. That is certain only while their
arguments do not say otherwise.
"""

import re
from collections import defaultdict
from collections.abc import Mapping
from itertools import combinations, permutations

from raykeep.actor.process.given import ArgumentHashes
from raykeep.driver.actors.names import Names, are_of_one_name
from raykeep.errors import Refused
from raykeep.store.mark import Mark


def require_certain(names: Names, mark: Mark, arguments: Mapping[str, ArgumentHashes]) -> None:
    """`arguments` has, for each actor that the mark holds, those that it had and now has."""
    families = defaultdict(list)
    for stored, base in names.unnamed_before_the_loop().items():
        families[base].append(stored)
    for base, now in families.items():
        pattern = re.compile(rf"{re.escape(base)}(-\d+)?( \(\d+\))?")
        named = {*names.living.values()} - {*now}
        then = {name for name in mark.early if pattern.fullmatch(name) and name not in named}
        found = {name: arguments[name] for name in now if name in arguments}
        # The successor of one that was killed has its name, and so its place in the script.
        first_made = [name for name, (early, _) in mark.lives.items() if early]
        then |= {name for name in found if any(are_of_one_name(name, e) for e in first_made)}
        if {*found} <= {*mark.stateless}:
            continue
        changed = [name for name, each in found.items() if each.old != each.new]
        if later := sorted(found.keys() - then):
            reason = f"{later[0]} was the name of one that the loop created"
        elif changed and then != {*now}:
            reason = f"{changed[0]} has other arguments, and they were {len(then)}, now {len(now)}"
        elif _may_have_moved(list(found.values())):
            reason = f"the arguments that tell them apart have changed for {', '.join(changed)}"
        else:
            continue
        own = sorted(then | {*found}, key=lambda name: (len(name), name))
        raise Refused(
            f"a resume might give one {base} the state of another: they have no names, and "
            f"{reason}. Nothing is lost. Name each, as in `.options(name={min(found)!r})`. In the "
            f"order in which they were created, the run's own are {', '.join(own)}"
        )


def _may_have_moved(actors: list[ArgumentHashes]) -> bool:
    changed = [each for each in actors if each.old != each.new]
    if len(changed) < 2:
        return any(one.new == other.old for one in changed for other in actors)
    moving = {p for old, new in changed for p in old | new if old.get(p) != new.get(p)}
    for one, other in permutations(actors, 2):
        if any(one.old.get(p) != one.new.get(p) == other.old.get(p) for p in moving):
            return True
    for one, other in combinations(actors, 2):
        apart = {p for p in one.old | other.old if one.old.get(p) != other.old.get(p)}
        if apart and apart <= moving:
            return True
    return False
