"""Lists the versions of the JSON documents that have more than one. An upgrade takes the fields."""

from typing import Any

from raykeep.redaction import known
from raykeep.redaction.hiding import stored_settings
from raykeep.util.formats import Format

Fields = dict[str, Any]


def _hidden(settings: Fields) -> Fields:
    known.also_hide(settings)
    return stored_settings(settings)


def _run_3(run: Fields) -> Fields:
    """Version 3 hides the secrets among the settings."""
    changes = [
        each | {side: _hidden(each[side]) for side in ("old", "new")}
        for each in run.get("changes", [])
    ]
    return run | {"config": _hidden(run.get("config", {})), "changes": changes}


def _mark_4(mark: Fields) -> Fields:
    """Version 4 has secrets by their names, and lacks a state that the GRPO recipe had kept."""
    return mark | {"retired": ["scoring rules"]}


def _mirror_2(owner: Fields) -> Fields:
    """Version 2 hides the secrets among the settings, and adds `folder` and `command`."""
    return owner | {"config": _hidden(owner["config"])}


def _incident_2(incident: Fields) -> Fields:
    """Version 2 always has `ended_launch`. Without it, who died says whether the launch did."""
    return {"ended_launch": incident["actor"] in ("driver", "raylet", "gcs_server")} | incident


def _request_2(request: Fields) -> Fields:
    """Version 2 gives a failed recovery's request a rollback's fields, in place of `before`."""
    if "before" not in request:
        return request
    step = request["before"] - 1
    return request | {"step": step, "from_step": None, "time": 0.0, "by": "recovery"}


RUN = Format("2 adds the id, the changes, the rollbacks and the origin of a fork", _run_3)
MARK = Format(
    "2 adds servers, and the names of actors that were killed",
    "3 adds tags, the health and the count of changes",
    _mark_4,
    "5 adds the script's variables to the driver's state, and how its objects were built",
    "6 has all of a loader's generators in one dict: see `driver_state`",
)
MIRROR_OWNER = Format(_mirror_2)
INCIDENT = Format(_incident_2, "3 adds where a guarded command has gone on from")
NODE_REPORT: Format[Fields] = Format("progress, waits and plain workers")
HEARTBEAT: Format[Fields] = Format("2 adds what the fast tier holds")
TRAINING: Format[Fields] = Format("2 adds the level Steps, and `has_ranks`")
REQUEST = Format(_request_2)
MANIFEST = ["2 adds patches"]  # for a `Format` that raises the errors of checkpoints
