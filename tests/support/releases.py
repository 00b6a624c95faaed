import tarfile

from tests.support.runs import ROOT

ARCHIVES = sorted((ROOT / "tests/releases").glob("*.tar.xz"))


def unpack_release(folder, archive=ARCHIVES[0]):
    with tarfile.open(archive) as opened:
        opened.extractall(folder / "home", filter="data")
    return folder / "home"
