"""Runs inside the sandbox, as `python -c`: sets the limits, says so, and runs the program."""

import os
import resource
import sys


def main() -> None:
    source, user, seconds, memory, processes, output = map(int, sys.argv[1:])
    with open(source, "rb") as file:
        program = file.read()
    if user:  # the kernel does not hold root to a number of processes
        os.setgid(user)
        os.setuid(user)
    limits = {"CPU": seconds, "AS": memory, "FSIZE": output, "NOFILE": 64, "CORE": 0}
    for name, limit in (limits | ({"NPROC": processes} if processes else {})).items():
        resource.setrlimit(getattr(resource, f"RLIMIT_{name}"), (limit, limit))
    os.write(2, b"\0")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    del sys.argv[1:]
    exec(compile(program, "program.py", "exec"), {"__name__": "__main__"})


if __name__ == "__main__":
    main()
