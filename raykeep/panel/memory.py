"""Computes each host's memory for the panel: the present, the history and the forecast."""

from dataclasses import replace
from typing import Any

from raykeep.errors import RaykeepError
from raykeep.panel.files import Documents
from raykeep.store import documents, fast_tier
from raykeep.store.folder import RunFolder
from raykeep.store.memory_history import MIB, Forecast, MemoryHistory, Row, read_history, thinned

_LINES, _CHOICES = 6, 200


def nodes_of(folder: RunFolder, status: dict[str, Any]) -> list[dict[str, Any]]:
    """Return each host's memory and forecast, the one that will run out soonest first."""
    path = folder.watch(status["launch"]).forecast
    forecast = documents.read_if_sound(Forecast, path, OSError, RaykeepError) or Forecast()
    by_host: dict[str, dict[str, Any]] = {}
    for node in sorted(status["nodes"], key=lambda node: node["time"]):  # raylets may share one
        shown = by_host.setdefault(node["host"], {"growth": {}, "limit_step": None})
        shown |= {"host": node["host"], "time": node["time"], **node["memory"]}
        tier = node["fast_tier"]
        shown["fast_tier"] = tier and tier | {"text": fast_tier.describe(tier)}
        shown["growth"] |= forecast.rates.get(node["node_id"], {})
        if (room := forecast.rooms.get(node["node_id"])) is not None:
            shown["limit_step"] = forecast.step + max(room, 0) // sum(shown["growth"].values())
    return sorted(by_host.values(), key=lambda n: (n["limit_step"] or float("inf"), n["room"]))


class Histories:
    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._files = Documents(read_history)
        self._merged: dict[str, tuple[list[int], list[Row]]] = {}

    def catch_up(self) -> list[str]:
        """Read what has changed, and return the hosts."""
        self._files.follow_folder(self._folder.memory_histories)
        return sorted({each.host for each in self._files.values()})

    def chart(self, host: str, now: Row | None, wanted: str | None) -> dict[str, Any] | None:
        """Return the curves of a host's largest actors and the `wanted` one. None wants all."""
        entries = [each for each in self._files.entries.values() if each.value.host == host]
        if not entries:
            return None
        revisions = [each.revision for each in entries]
        if self._merged.get(host, (None,))[0] != revisions:
            every = sorted((row for each in entries for row in each.value.rows), key=lambda r: r[0])
            self._merged[host] = revisions, thinned(every)
        newest = max(entries, key=lambda each: each.value.rows[-1][0]).value
        return chart_of(replace(newest, rows=self._merged[host][1]), now, wanted)


def chart_of(history: MemoryHistory, now: Row | None, wanted: str | None) -> dict[str, Any]:
    rows = history.rows
    rows = [*rows, now] if now and now[0] > rows[-1][0] else rows
    peaks: dict[str, int] = {}
    for _, _, actors in rows:
        peaks |= {name: size for name, size in actors.items() if size > peaks.get(name, -1)}
    names = sorted(peaks, key=lambda name: (name != wanted, -peaks[name]))[:_CHOICES]
    return {
        "limit": history.limit / MIB,
        "ray_threshold": history.ray_threshold and history.ray_threshold / MIB,
        "times": [row[0] for row in rows],
        "used": [row[1] for row in rows],
        "names": names,
        "actors": [
            [name, [row[2].get(name) for row in rows]]
            for name in (names if wanted is None else names[:_LINES])
        ],
    }
