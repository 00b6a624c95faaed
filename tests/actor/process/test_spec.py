"""What the end of a launch removes of its actors' files."""

from types import SimpleNamespace

from raykeep.actor.process.spec import remove_all
from raykeep.actor.serving.call_log import StoredLog
from raykeep.actor.serving.stream_check import StreamNotes
from raykeep.calls.server_stream import RequestId
from raykeep.store.folder import RunFolder
from raykeep.store.lease import Lease


def test_a_finished_launch_leaves_no_log_or_stream_of_a_server(tmp_path):
    folder = RunFolder(tmp_path)
    (watch := folder.watch(1).path).mkdir(parents=True)
    (held := tmp_path / "lease").mkdir()
    others = set(watch.iterdir())
    (watch / "engine.blueprint").touch()
    StoredLog(watch / "engine.calls", Lease(held), several_nodes=False)._journal.close()
    streams = StreamNotes(watch / "engine.streams", "engine", syncs=False)
    with streams.checking("generate", RequestId("driver", 0)):
        assert len(set(watch.iterdir()) - others) == 3
    remove_all(SimpleNamespace(watch=folder.watch(1)))
    assert set(watch.iterdir()) == others
