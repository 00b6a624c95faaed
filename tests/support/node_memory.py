"""A threshold for Ray's memory monitor that a test can reach without harm to the machine."""

import os
import re
from pathlib import Path

import psutil

from raykeep.util import memory


def limit_rays_memory(room):
    """Has a Ray that starts from here on kill when `room` more bytes are in use than now."""
    limit = memory.of_node(None).used - _on_per_cpu_lists() + room
    os.environ["RAY_memory_usage_threshold"] = str(limit / psutil.virtual_memory().total)  # noqa: SIM112


def _on_per_cpu_lists():
    """Bytes that are free, but missing from MemAvailable.

    Since Linux 6.7 each CPU holds on to hundreds of MiB that were freed on it, and gives them up
    slowly. Counted as used, the memory of the test before would be room for the next one.
    """
    pages = re.findall(r"^\s+count:\s+(\d+)", Path("/proc/zoneinfo").read_text(), re.MULTILINE)
    return sum(map(int, pages)) * os.sysconf("SC_PAGE_SIZE")
