from raykeep.store.journal import Journal
from raykeep.store.lease import Lease


def open_journal(folder, **options):
    (folder / ".lease").mkdir(parents=True, exist_ok=True)
    return Journal(folder, Lease(folder / ".lease"), **options)
