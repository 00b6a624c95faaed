import json
import subprocess
import tarfile
import tempfile
from functools import cache

from tests.support.runs import ROOT

FIRST, SECOND = ARCHIVES = [ROOT / f"tests/releases/{n}.tar.xz" for n in ("0d9e699", "0282e6c")]


@cache
def _unpacked(archive):
    folder = tempfile.TemporaryDirectory()
    with tarfile.open(archive) as opened:
        opened.extraction_filter = getattr(tarfile, "data_filter", None)  # since Python 3.11.4
        opened.extractall(folder.name)
    return folder


def unpack_release(folder, archive=FIRST):
    """Copying is several times as quick as unpacking, and `cp -a` keeps the hard links."""
    subprocess.run(["cp", "-a", _unpacked(archive).name, folder / "home"], check=True)
    return folder / "home"


@cache
def names_in(archive):
    """Of the folders for which it has that release's answers."""
    with tarfile.open(archive) as opened:
        return list(json.load(opened.extractfile("./expected.json")))
