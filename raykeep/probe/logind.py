"""Finds out whether the login manager will kill this process when its user logs out."""

import re
import subprocess
from pathlib import Path

from raykeep.util.log import ignored, ignoring

_ROOT = Path("/")
_PLACES = "usr/lib", "usr/local/lib", "run", "etc"  # a later one overrides an earlier one


def is_a_login_session(cgroups: str) -> bool:
    return bool(re.search(r"/session-\w+\.scope|name=elogind:/\w", cgroups))


def kills_at_logout(user: str, root: Path = _ROOT) -> bool | None:
    """Answer, or return None for a default that cannot be read: systemd's yes, or Debian's no."""
    try:
        if not is_a_login_session((root / "proc/self/cgroup").read_text()):
            return False
    except OSError as error:
        ignored(error)
        return False
    settings = _settings(root)
    if user in settings.get("KillExcludeUsers", "root").split():
        return False
    if only := settings.get("KillOnlyUsers", "").split():
        return user in only
    answer = (root == _ROOT and _ask_logind()) or settings.get("KillUserProcesses")
    return answer.lower() in ("yes", "true", "on", "1") if answer else None


def _settings(root: Path) -> dict[str, str]:
    folders = [root / place / name for place in _PLACES for name in ("systemd", "elogind")]
    mains = [path for folder in folders if (path := folder / "logind.conf").exists()]
    drop_ins = {p.name: p for folder in folders for p in folder.glob("logind.conf.d/*.conf")}
    settings: dict[str, str] = {}
    for path in [*mains[-1:], *(drop_ins[name] for name in sorted(drop_ins))]:
        with ignoring(OSError):
            text = path.read_text(errors="replace")
            for key, value in re.findall(r"(?m)^[ \t]*(Kill\w+)[ \t]*=(.*)", text):
                adds = key.endswith("Users") and value.strip()
                settings[key] = f"{settings.get(key, '') if adds else ''} {value}".strip()
    return settings


def _ask_logind() -> str | None:
    where = "org.freedesktop.login1", "/org/freedesktop/login1", "org.freedesktop.login1.Manager"
    with ignoring(OSError, subprocess.SubprocessError):
        command = ["busctl", "get-property", *where, "KillUserProcesses"]
        reply = subprocess.run(command, capture_output=True, text=True, timeout=2, check=True)
        return reply.stdout.strip().rpartition(" ")[2]
    return None
