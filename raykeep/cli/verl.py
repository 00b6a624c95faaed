"""Implements `raykeep verl`, the short form of launching verl's own main module."""

import importlib.util
import os
import runpy
import sys
from argparse import Namespace

from raykeep.cli.launch import OWN_KEYS, launch_command
from raykeep.errors import RaykeepError
from raykeep.util.imported import imported

MAIN = "verl.trainer.main_ppo"
_AGAIN = "RAYKEEP_VERL_DRIVER"


def verl(arguments: Namespace) -> int:
    if importlib.util.find_spec("verl") is None:
        raise RaykeepError(f"verl is not installed for {sys.executable}; install raykeep beside it")
    own = [word for word in arguments.words if word.startswith(OWN_KEYS)]
    words = [word for word in arguments.words if word not in own]
    if os.environ.pop(_AGAIN, None):
        sys.argv[1:] = words
        runpy.run_module(MAIN, run_name="__main__", alter_sys=True)
        return 0
    command = [sys.executable, "-m", MAIN, *words]
    # A program that has imported verl before it calls raykeep may have registered a trainer or a
    # reward there. So that program is the command, and becomes the driver when it gets here again.
    if sys.argv[1:2] == ["verl"] and imported("verl"):
        command, os.environ[_AGAIN] = [sys.executable, *sys.orig_argv[1:]], "1"
    return launch_command(arguments, command, own)
