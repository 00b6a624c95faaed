import tarfile

from tests.support.runs import ROOT

ARCHIVES = sorted((ROOT / "tests/releases").glob("*.tar.xz"))


def unpack_release(folder, archive=ARCHIVES[0]):
    with tarfile.open(archive) as opened:
        opened.extraction_filter = getattr(tarfile, "data_filter", None)  # since Python 3.11.4
        opened.extractall(folder / "home")
    return folder / "home"
