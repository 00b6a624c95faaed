"""Both kinds of host answer the control messages that they share, and refuse any other."""

import pytest

import raykeep
from raykeep import RaykeepError
from raykeep.actor.process import control
from tests.support.actors import Tally
from tests.support.servers import server


def test_a_message_for_the_other_kind_of_actor_is_refused_by_name(cluster, run_dir, faults):
    with raykeep.start(run_dir) as run:
        Tally.options(name="kept").remote(faults)
        server(faults)
        ask, (kept, served) = run._actors._messenger.ask, run._actors.roster.everyone()
        for actor, message in (kept, control.Restore(None, [])), (served, control.WaitForSave()):
            refusal = f"{actor.name} does not take the message {type(message).__name__}"
            with pytest.raises(RaykeepError, match=refusal):
                ask([actor], message, "the test")
        readings = ask([kept, served], control.TakeReadings(), "the test")
        assert len({each.usage.worker_id for each in readings}) == 2
