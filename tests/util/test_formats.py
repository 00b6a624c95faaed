"""Each reader upgrades what an earlier release wrote, and refuses what a later one did."""

import json
from dataclasses import dataclass, replace
from pathlib import Path

import pytest

from raykeep import RaykeepError, checkpoint
from raykeep.actor.saving import checkpoint_format
from raykeep.checkpoint import CheckpointError, manifest
from raykeep.checkpoint.reader import Checkpoint
from raykeep.panel import steps
from raykeep.store import documents, journal, pulse
from raykeep.util.formats import Format
from tests.support.journals import open_journal
from tests.support.made_run import MadeRun
from tests.support.releases import unpack_release


def test_upgrades_run_in_order_from_the_version_that_was_found():
    third = Format(lambda text: f"{text}2", lambda text: f"{text}3")
    assert [third.upgrade("", found, Path()) for found in (1, 2, 3)] == ["23", "3", ""]


def test_a_version_that_only_adds_counts_and_changes_nothing():
    third = Format("2 adds a field", str.upper)
    assert [third.upgrade("a", found, Path()) for found in (1, 2, 3)] == ["A", "A", "a"]


@pytest.mark.parametrize("found", [0, 3, -1, "1", 1.5, None])
def test_a_version_that_is_not_known_is_refused(found):
    with pytest.raises(RaykeepError, match=f"a.json has format version {found!r}.*versions 1 to 2"):
        Format(str).upgrade("", found, Path("a.json"))


def test_a_document_is_upgraded_and_written_at_its_own_version(tmp_path):
    @dataclass
    class Old:
        minutes: int

    @dataclass
    class New:
        FORMAT = Format(lambda values: values | {"seconds": 60 * values["minutes"]})
        seconds: int

    documents.write(path := tmp_path / "a.json", Old(2))
    assert documents.read(New, path) == New(120)
    documents.write(path, New(5))
    assert (json.loads(path.read_text())["version"], documents.read(New, path)) == (2, New(5))
    with pytest.raises(RaykeepError, match="format version 2"):
        documents.read(Old, path)


def test_a_journal_goes_on_with_segments_of_two_versions(tmp_path, monkeypatch):
    (old := open_journal(tmp_path)).append(b"old")
    old.close()
    with monkeypatch.context() as later:
        later.setattr(journal, "FORMAT", Format(*[bytes] * 6, bytes.upper))
        (new := open_journal(tmp_path)).append(b"new")
        assert list(new.read(0)) == [(0, b"OLD"), (1, b"new")]
        new.close()
    with pytest.raises(RaykeepError, match="format version 8"):
        open_journal(tmp_path)


def test_a_manifest_is_upgraded_once_its_checksum_has_matched(tmp_path, monkeypatch):
    checkpoint.save({"a": 1}, tmp_path / "c")
    written = manifest.read_manifest(tmp_path / "c")
    later = Format(dict, lambda body: body | {"synced": False}, error=CheckpointError)
    monkeypatch.setattr(manifest, "FORMAT", later)
    assert manifest.read_manifest(tmp_path / "c") == replace(written, synced=False)
    assert checkpoint.load({}, tmp_path / "c") == {"a": 1}


def test_an_actors_checkpoint_is_upgraded(tmp_path, monkeypatch):
    stored = Checkpoint(max(unpack_release(tmp_path).glob("lone/actors/policy/checkpoints/*")))
    monkeypatch.setattr(
        checkpoint_format, "FORMAT", Format(lambda old: (old[0] | {"published": 9}, old[1]))
    )
    assert checkpoint_format.read_replay_state(stored, 1 << 20)[0].version_pins.published == 9


def test_a_pulse_is_upgraded(tmp_path, monkeypatch):
    (writer := pulse.PulseWriter(path := tmp_path / "a.pulse")).between_calls("while idle")
    with monkeypatch.context() as later:
        later.setattr(pulse, "PULSE_FORMAT", Format(lambda old: [*old[:-1], old[-1].upper()]))
        assert pulse.read_pulse(path).doing == "WHILE IDLE"
        writer.between_calls("while saving")
    with pytest.raises(RaykeepError, match="format version 2"):
        pulse.read_pulse(path)


def test_the_times_of_steps_are_upgraded(run_dir, monkeypatch):
    (run := MadeRun(run_dir)).add_steps(3)
    monkeypatch.setattr(steps, "STEP_TIMES", Format(lambda row: row | {"ended": row["began"] + 1}))
    (times := steps.Times(run.folder)).catch_up()
    assert times.pace() == 1
