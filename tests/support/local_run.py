"""A `Run` with no Ray and no actor: the real loop, mark and resume of the driver's own state."""

from contextlib import contextmanager
from types import SimpleNamespace

from raykeep.context import Launch
from raykeep.driver.actors.actor_manager import ActorManager
from raykeep.driver.launch.claim import claimed
from raykeep.driver.launch.parts import LaunchParts
from raykeep.driver.launch.stop_handler import StopHandler
from raykeep.driver.run import Run
from raykeep.driver.steps.carried_refs import CarriedRefs
from raykeep.history.settings import Settings
from raykeep.options import Divergence, Snapshots
from raykeep.store.folder import RunFolder


@contextmanager
def local_run(path, config=None, snapshots=None, divergence=None):
    folder = RunFolder(path)
    with StopHandler(25) as stops, claimed(folder, Settings.of(config, None, True)) as claim:
        launch = Launch(folder, claim.info.launch, "", 1 << 22, 2, 1 << 28, False, "")
        actors = ActorManager(launch, claim.mark, SimpleNamespace(size=1))
        actors._messenger.ask = lambda actors, message, what: []
        snapshots, divergence = snapshots or Snapshots(), divergence or Divergence()
        plan = SimpleNamespace(snapshots=snapshots, keep=2, divergence=divergence)
        run = Run(LaunchParts(plan, claim, stops, None, launch, actors), [], CarriedRefs(launch))
        try:
            yield run
        finally:
            claim.update(state=run._close())
            stops.close()
