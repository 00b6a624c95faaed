import json
import math

import pytest

from raykeep.store import documents
from raykeep.store.actor_records import ActorRecord, Enrolment
from raykeep.store.folder import RunInfo
from raykeep.store.incidents import Incident
from raykeep.store.mark import Health, Mark, Tags
from raykeep.store.memory_history import MemoryHistory
from raykeep.store.nodes import NodeReport
from raykeep.store.states import RunState
from raykeep.store.supervision import Heartbeat, Supervision
from raykeep.store.timings import SaveHistory
from tests.support.releases import unpack_release

KINDS = {
    "*/run.json": RunInfo,
    "*/mark": Mark,
    "*/incidents/*": Incident,
    "*/watch/*/*.json": ActorRecord,
    "*/watch/*/nodes/*/report.json": NodeReport,
    "*/memory/*": MemoryHistory,
    "*/actors/*/saves.json": SaveHistory,
    "*/supervisor/state.json": Supervision,
    "*/supervisor/heartbeat.json": Heartbeat,
}
ADDED = "lives", "servers", "collective_timeout", "seconds_to_begin"  # since then
ADDED += "id", "first_step", "changes", "rollbacks", "forked_from", "tags", "health"
ADDED += "oom_group", "memory_rise", "stalled_seconds", "is_busy", "in_collectives"
ADDED += "gpus", "is_pinned", "node", "log_file", "progress", "ended_launch", "retry_errors"
ADDED += "quiet_seconds", "idle_seconds", "wait", "plain_workers", "resume", "fast_tier"
ADDED += (*vars(Tags()), *vars(Health()))


def as_released(fields):
    if "object_store" in fields:  # a node's readings, which had their `gpus` then too
        return fields
    return {name: value for name, value in fields.items() if name not in ADDED or value}


def test_the_documents_of_a_release_are_written_again_as_they_were(tmp_path):
    home = unpack_release(tmp_path)
    for pattern, kind in KINDS.items():
        paths = list(home.glob(pattern))
        assert paths, pattern
        for path in paths:
            data = path.read_bytes().partition(b"\n")[0]
            again = documents.encode(documents.decode(kind, data, path))
            # As text, in which 1 and 1.0 differ.
            both = json.loads(data), json.loads(again, object_hook=as_released)
            versions = {Mark: 6, RunInfo: 3, Incident: 3, NodeReport: 2, Heartbeat: 2}
            both[0]["version"] = versions.get(kind, 1)
            both[0].update({"retired": ["scoring rules"]} if kind is Mark else {})
            then, now = (json.dumps(each, sort_keys=True) for each in both)
            assert now == then, path


@pytest.mark.parametrize(
    "document",
    [
        ActorRecord("a", "", Enrolment(max_restarts=math.inf, call_timeout=math.inf)),
        Supervision(1, ["a name that is not UTF-8: \udce9"], True, RunState.RUNNING),
        RunInfo(1, RunState.FAILED, 1, config={"\udce9": 1 << 70}, error="\udce9"),
    ],
)
def test_unusual_values_come_back(tmp_path, document):
    documents.write(tmp_path / "a.json", document)
    assert documents.read(type(document), tmp_path / "a.json") == document


def test_a_value_of_the_wrong_type_is_damage_that_names_its_field(tmp_path):
    values = {"version": 1, "launch": "one", "state": "running", "driver_pid": 1}
    (path := tmp_path / "run.json").write_text(json.dumps(values))
    with pytest.raises(documents.UnreadableFile, match=r"run\.json is damaged.*int.*launch"):
        documents.read(RunInfo, path)
