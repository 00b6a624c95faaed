from raykeep.driver.hooks.notices import Notices
from raykeep.store import documents
from raykeep.store.actor_records import Waits, waits_path
from raykeep.store.folder import RunFolder
from tests.support.faults import wait_for


def test_a_wait_is_told_again_when_its_reason_changes(tmp_path):
    folder, said = RunFolder(tmp_path), []
    folder.watch(1).mkdir(parents=True)
    notices = Notices(folder, 1, said.append)
    notices.on_launch()
    reasons = ["two nodes", "one node", "two nodes"]
    try:
        for count, reason in enumerate(reasons, 1):
            documents.write(waits_path(folder, 1), Waits({"policy": reason}, {"policy": 5.0}, 60))
            wait_for(lambda count=count: len(said) >= count, reason, timeout=20)
    finally:
        notices.on_shutdown(loss_was_raised=False)
    assert [line.partition(".")[0] for line in said] == [
        f"policy is waiting for {reason}" for reason in reasons
    ]
