import pytest

from raykeep.driver.hooks.notices import Notices
from raykeep.store import documents
from raykeep.store.actor_records import Waits
from raykeep.store.folder import RunFolder
from raykeep.store.incidents import Incident, write_incident
from raykeep.store.warnings import write_warning
from tests.support.faults import wait_for


def test_a_wait_is_told_again_when_its_reason_changes(tmp_path):
    folder, said = RunFolder(tmp_path), []
    folder.watch(1).path.mkdir(parents=True)
    notices = Notices(folder, 1, said.append)
    notices.on_launch()
    reasons = ["two nodes", "one node", "two nodes"]
    try:
        for count, reason in enumerate(reasons, 1):
            documents.write(folder.watch(1).waits, Waits({"policy": reason}, {"policy": 5.0}, 60))
            wait_for(lambda count=count: len(said) >= count, reason, timeout=20)
    finally:
        notices.on_shutdown(loss_was_raised=False)
    assert [line.partition(".")[0] for line in said] == [
        f"policy is waiting for {reason}" for reason in reasons
    ]


def die(folder, actor, outcome, launch=1):
    told = "in train", "killed", "killed by SIGKILL", [], ""
    write_incident(folder, Incident(actor, launch, 0, 1.0, 3, 1, *told, outcome=outcome))


@pytest.fixture
def printing(tmp_path):
    folder, said = RunFolder(tmp_path), []
    return folder, Notices(folder, 1, said.append), said


def test_an_incident_is_printed_once_when_it_is_closed(printing):
    folder, notices, said = printing
    die(folder, "policy", "recovering")
    notices.tick()
    assert said == []
    die(folder, "policy", "recovered")
    notices.tick()
    notices.tick()
    assert [line.partition(":")[0] for line in said] == ["policy died at step 3 in train"]


@pytest.mark.parametrize(("raised", "printed"), [(True, {"open"}), (False, {"open", "lost"})])
def test_the_end_prints_what_is_left_but_a_loss_that_was_raised(printing, raised, printed):
    folder, notices, said = printing
    die(folder, "open", "recovering")
    die(folder, "lost", "lost")
    notices.tick()
    notices.on_shutdown(loss_was_raised=raised)
    assert {line.split()[0] for line in said} == printed


def test_only_the_sound_records_of_its_own_launch_are_printed(printing):
    folder, notices, said = printing
    die(folder, "policy", "recovered", launch=11)
    for launch in (0, 1, 11):
        write_warning(folder, launch, "policy", "creep", f"of launch {launch}")
    (folder.warnings / "1-torn.json").write_text("{")
    notices.tick()
    assert said == ["warning: of launch 1"]
