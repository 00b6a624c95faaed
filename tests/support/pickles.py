"""Finds the raykeep modules that the pickles in a folder name, however deeply they are nested."""

import re

# A module's name as pickle's opcodes hold it: after its length, or on a line after GLOBAL.
_MODULE = re.compile(rb"\x8c(.)(raykeep\.[\w.]+)|c(raykeep\.[\w.]+)\n", re.S)


def modules_named(data):
    return {(line or name[: ord(length)]).decode() for length, name, line in _MODULE.findall(data)}


def modules_named_in(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {module for path in files for module in modules_named(path.read_bytes())}
