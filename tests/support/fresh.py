"""Jobs in this process whose actor's module is run anew for each incarnation, as after a death."""

import importlib
import sys
from contextlib import suppress
from unittest.mock import patch

from raykeep.util import ownership
from tests.support import local_job
from tests.support.in_process import ActorProcess


def imported_anew(name):
    with suppress(KeyError):
        del sys.modules[name]
    return importlib.import_module(name)


class FreshJob(local_job.LocalJob):
    """`modules` are dropped at each death. `cls` may be the name of a class in the first."""

    def __init__(self, path, modules, cls, *args, **options):
        def new_process(*given):
            for name in modules:
                sys.modules.pop(name, None)
            return ActorProcess(*given)

        def present():
            return [(name, sys.modules[name]) for name in modules if name in sys.modules]

        self._patches = [
            patch.object(local_job, "ActorProcess", new_process),
            patch.object(ownership, "_imported_modules", present),
        ]
        for each in self._patches:
            each.start()
        cls = getattr(imported_anew(modules[0]), cls) if isinstance(cls, str) else cls
        super().__init__(path, cls, *args, **options)

    def __exit__(self, *error):
        try:
            return super().__exit__(*error)
        finally:
            while self._patches:
                self._patches.pop().stop()

    @property
    def actor(self):
        return self.process._server._user_object.actor
