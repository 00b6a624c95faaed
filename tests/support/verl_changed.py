"""A plug-in that makes verl a release in which `Tracking.log`, which raykeep patches, is gone."""

from functools import partial

from verl.utils.tracking import Tracking


def with_a_log_of_its_own(self, *args, _init=Tracking.__init__, _log=Tracking.log, **kwargs):
    self.log = partial(_log, self)
    _init(self, *args, **kwargs)


Tracking.__init__ = with_a_log_of_its_own
del Tracking.log
