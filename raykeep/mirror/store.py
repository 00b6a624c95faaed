"""Reads and writes a mirror's objects through pyarrow's file systems, each one whole."""

import re
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import quote, unquote

from raykeep.mirror.address import Address
from raykeep.util import disk
from raykeep.util.log import ignoring

_BLOCK = 1 << 20  # for a document


class Store:
    def __init__(self, address: Address) -> None:
        from pyarrow import cpp_version_info, fs

        self.address = address
        if address.is_local:
            self._files, self._root = fs.LocalFileSystem(), address.uri
            return
        uri = address.uri
        if found := re.fullmatch(r"(\w+://[^/:@]+:)([^@]*)(@.*)", uri):  # a secret may hold a slash
            uri = found[1] + quote(unquote(found[2]), safe="") + found[3]
        if not uri.startswith("s3:") and "retry_limit_seconds" not in uri:  # else 15 minutes
            uri += f"{'&' if '?' in uri else '?'}retry_limit_seconds=15"
        # A piece is then one request, and not the three of an upload in parts.
        if uri.startswith("s3:") and "allow_delayed_open" not in uri and cpp_version_info >= (23,):
            uri += f"{'&' if '?' in uri else '?'}allow_delayed_open=true"
        try:
            self._files, root = fs.FileSystem.from_uri(uri)
        except (ValueError, NotImplementedError) as error:
            raise OSError(str(error)) from error
        self._root = root.rstrip("/")

    def require_present(self) -> None:
        """Raise if the bucket or the parent folder is missing, as on a disk that is not mounted.

        The mirror would otherwise look empty, and be written to the disk below.
        """
        from pyarrow.fs import FileType

        if self.address.is_local:
            if not (parent := Path(self._root).parent).is_dir():
                raise OSError(f"the folder {parent} is not there: mount it, or make it")
            return
        bucket, kind = self._root.partition("/")[0], None
        with ignoring(OSError):  # its credentials may cover only a part of the bucket
            kind = self._files.get_file_info(bucket).type
        if kind == FileType.NotFound:
            raise OSError(f"the bucket {bucket} does not exist")

    def get(self, name: str) -> bytes | None:
        with ignoring(FileNotFoundError):
            return b"".join(self.blocks(name, _BLOCK))
        return None

    def blocks(self, name: str, size: int) -> Iterator[bytes]:
        """Yield an object's bytes. Each block is a request; `read()` would make one for 256 KiB."""
        with self._files.open_input_stream(f"{self._root}/{name}", compression=None) as stream:
            while block := stream.read(size):
                yield block

    def put(self, name: str, data: bytes) -> None:
        if self.address.is_local:  # where a plain write would be neither whole nor durable
            for folder in (Path(self._root), (path := Path(self._root, name)).parent):
                folder.mkdir(mode=0o700, exist_ok=True)
            disk.replace_file(path, data)
            disk.uncache(path)
            return
        with self._files.open_output_stream(f"{self._root}/{name}", compression=None) as stream:
            stream.write(data)

    def sizes(self, folder: str = "") -> dict[str, int | None]:
        """Return the size of each entry by its name; None for a folder's."""
        from pyarrow.fs import FileSelector

        selector = FileSelector(f"{self._root}/{folder}".rstrip("/"), allow_not_found=True)
        return {each.base_name: each.size for each in self._files.get_file_info(selector)}

    def delete(self, name: str) -> None:
        with ignoring(FileNotFoundError):
            self._files.delete_file(f"{self._root}/{name}")
