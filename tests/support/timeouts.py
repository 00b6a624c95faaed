"""Fixtures that shorten raykeep's long waits. `site/sitecustomize.py` does it in a subprocess."""

import json

import pytest

import raykeep.timeouts

VARIABLE = "RAYKEEP_TEST_TIMEOUTS"  # a JSON object of the fields of `Timeouts`


@pytest.fixture
def timeouts(monkeypatch):
    """Shortens the named timeouts, for the runs that this test starts in any process."""

    def shorten(**seconds):
        shortened = raykeep.timeouts.current._replace(**seconds)
        monkeypatch.setattr(raykeep.timeouts, "current", shortened)
        monkeypatch.setenv(VARIABLE, json.dumps(shortened._asdict()))

    return shorten


@pytest.fixture
def no_copies(timeouts):
    """No call is dear, however slow the machine, for a test of checkpoints and replay."""
    timeouts(dear=1e9)
