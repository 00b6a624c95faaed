"""Follows a traceback's frames: whether its error was caught, and in which call it arose.

Python prints the frames from where an error was caught, so one that ended its process begins at
the top of a program. Any other was logged by code that may have gone on.
"""

import re
from dataclasses import dataclass, field, replace
from enum import Enum

from raykeep.diagnose.services import ServiceSigns

_FRAME = re.compile(r'File "(?P<file>[^"]*)", line \d+(?:, in (?P<function>\S+))?')
_RAY_CALL = re.compile(r"\bray::(?:[\w.<>]*\.)?(\w+)\.(\w+)\(\)|\bray::(\w+)\(\)")
_REMOTE_CALL = re.compile(r"\.(\w+)(?:\.options\(.*\))?\.remote\(|(?:_wg|_group)\.(\w+)\(")
_SAVE = re.compile(r"(?<![a-z])save(?![a-z])")
_WHAT_IS_SAVED = re.compile(
    r"^_*(?:\w*sync_|do_)?save$|checkpoint|ckpt|model|state|weight|pretrained|optimizer|adapter"
    r"|lora|shard|snapshot|save_file$|policy|actor|critic"
)
# A function that may save, or that also does something else. A later frame shows a save.
_ANOTHER_JOB = re.compile(
    r"(?<![a-z])(?:maybe|should|if|is|logs?|logging|eval\w*|load|activations?|backward|card"
    r"|checkpointing|train|config)(?![a-z])"
)
# With the loops of vLLM, SGLang and launchers, which log an error and then end.
_TOP = re.compile(
    r"<module>|_run_module_as_main|_bootstrap|_?wrap|.*main.*|run_\w*(?:process|core|engine|loop)\w*"
    r"|\w*busy_loop|execute_method"
)
_ANNOUNCES_AN_END = re.compile(
    r"hit an exception|EngineCore (?:failed|encountered)|WorkerProc|Error executing job|[Ff]atal"
    r"|[Uu]n(?:caught|handled)|terminated with the following error|Original Traceback"
)
_GRADER = re.compile(r"reward|grader|verif|score|sympy|retry", re.IGNORECASE)


def _is_a_save(function: str) -> bool:
    """Say whether a function of that name does nothing but save a training's state."""
    saves = _SAVE.search(function) and _WHAT_IS_SAVED.search(function)
    return bool(saves or "full_state_dict" in function) and not _ANOTHER_JOB.search(function)


class Fate(Enum):
    FATAL = "it ended its process, or nothing says otherwise"
    LOGGED = "something caught it, and may have gone on"
    ROUTINE = "its process has gone on after such an error, or is a reward function, which will"


@dataclass
class Traceback:
    """One process's latest traceback, as far as it has been read."""

    fate: Fate = Fate.FATAL
    awaits_its_first_frame: bool = False
    actor: str | None = None  # of the innermost Ray call that it has passed through
    call: str | None = None
    remote_call: str | None = None  # the last that a frame has made, of an actor that it names not
    is_saving: bool = False
    last_line: int = 0  # its number
    service: ServiceSigns = field(default_factory=ServiceSigns)
    _after_a_frame: bool = False

    @classmethod
    def begun(cls, before: str, earlier: "Traceback | None") -> "Traceback":
        """Begin one after the text `before`. `earlier` is the one that it is chained to."""
        new = cls(awaits_its_first_frame=not _ANNOUNCES_AN_END.search(before))
        if earlier is not None:
            new.actor, new.call, new.is_saving = earlier.actor, earlier.call, earlier.is_saving
            new.service = replace(earlier.service)
            new.awaits_its_first_frame &= earlier.actor is None and earlier.call is None
        return new

    def read(self, text: str) -> bool:
        """Take a line, and say whether it is a frame or a frame's source."""
        is_source, self._after_a_frame = self._after_a_frame, False
        self.service.read(text)
        if frame := _FRAME.match(text):
            self._after_a_frame, function = True, frame["function"] or ""
            self.is_saving |= _is_a_save(function)
            if self.awaits_its_first_frame and not _TOP.fullmatch(function):
                is_a_grader = _GRADER.search(f"{frame['file'][-40:]} {function}")
                self.fate = Fate.ROUTINE if is_a_grader else Fate.LOGGED
            self.awaits_its_first_frame = False
            return True
        if "ray::" in text and (call := _RAY_CALL.search(text)):
            self.actor, self.call = call[1], call[2] or call[3]
            self.is_saving |= _is_a_save(self.call)
            self.fate, self.awaits_its_first_frame, self.remote_call = Fate.FATAL, False, None
            return False
        if is_source and (remote := _REMOTE_CALL.search(text)):
            self.remote_call = remote[1] or remote[2]
        if is_source:
            self.is_saving |= any(map(_is_a_save, re.findall(r"(\w+)(?:\.remote)?\(", text)))
        return is_source
