"""Hashes what compiled code does, so that an edit is noticed and a new comment or docstring is not.

It reads bytecode because an actor's class often reaches its process without any source. So another
version of Python may give another hash.
"""

import dis
import inspect
import re
from bisect import bisect_left
from types import CodeType

import xxhash

_JUMPS, _CONSTANTS, _NAMES = {*dis.hasjrel, *dis.hasjabs}, {*dis.hasconst}, {*dis.hasname}
_GOTOS = "JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_ABSOLUTE"
_BRANCH = re.compile(r"POP_JUMP_\w*?IF_(\w+)")
_PAIR = re.compile(r"(\w+_FAST)_(\w+_FAST)")  # two that Python 3.13 joins if they share a line
_OPPOSITES = {"TRUE": "FALSE", "FALSE": "TRUE", "NONE": "NOT_NONE", "NOT_NONE": "NONE"}
_NOTES = "__doc__", "__firstlineno__"  # which the body of a class or a module assigns
_STARS = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS
_KIND = _STARS | inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


def hash_of(codes: tuple[CodeType, ...] | frozenset[CodeType]) -> str:
    """Hash functions or modules, with whatever they define. Only a tuple's order counts."""
    return xxhash.xxh3_64_hexdigest(_spelt(codes).encode())


def _spelt(value: object) -> str:
    """Spell a constant of a code object, in the same way in any process."""
    if isinstance(value, CodeType):
        return ascii((_signature(value), _body(value)))
    if isinstance(value, tuple):
        return f"({','.join(map(_spelt, value))})"
    if isinstance(value, frozenset):
        return f"{{{','.join(sorted({*map(_spelt, value)}))}}}"
    return ascii(value)


def _signature(code: CodeType) -> object:
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    counts = code.co_posonlyargcount, code.co_argcount
    return code.co_name, parameters, counts, code.co_flags & _KIND


def _instructions(bytecode: dis.Bytecode) -> list[dis.Instruction]:
    steps: list[dis.Instruction] = []
    for each in bytecode:
        if each.opname == "STORE_NAME" and each.argval in _NOTES and "LOAD_" in steps[-1].opname:
            steps.pop()
        elif pair := _PAIR.fullmatch(each.opname):
            for n, arg in enumerate(divmod(each.arg or 0, 16)):
                steps.append(each._replace(opname=pair[n + 1], arg=arg, offset=each.offset + n))
        elif each.opname not in ("NOP", "EXTENDED_ARG"):
            steps.append(each)
    return steps


def _body(code: CodeType) -> object:
    """List each instruction with those that may follow it, and with the handler of its errors.

    Offsets and plain jumps are left out, as a docstring or the end of a line can change them.
    """
    bytecode = dis.Bytecode(code)
    steps = _instructions(bytecode)
    offsets = [each.offset for each in steps]
    gotos = {each.offset: each.argval for each in steps if each.opname in _GOTOS}
    kept = [each for each in offsets if each not in gotos]

    def reached_from(offset: int) -> int | None:
        """Number the instruction that runs next. None at the end, or in a loop of nothing."""
        for _ in range(len(gotos) + 1):
            if offset > offsets[-1]:
                break
            if (offset := offsets[bisect_left(offsets, offset)]) not in gotos:
                return bisect_left(kept, offset)
            offset = gotos[offset]
        return None

    def spelt(step: dis.Instruction) -> object:
        name, after = step.opname, reached_from(step.offset + 1)
        if branch := _BRANCH.fullmatch(name):
            return sorted([(branch[1], reached_from(step.argval)), (_OPPOSITES[branch[1]], after)])
        if step.opcode in _JUMPS:
            return name, after, reached_from(step.argval)
        if step.opcode in _CONSTANTS:
            return name, after, _spelt(code.co_consts[step.arg or 0])
        return name, after, step.argrepr if step.opcode in _NAMES else step.arg

    handlers = {
        offset: reached_from(each.target)
        for each in getattr(bytecode, "exception_entries", ())  # Python 3.10 has instructions
        for offset in range(each.start, each.end)
    }
    return [(spelt(each), handlers.get(each.offset)) for each in steps if each.offset not in gotos]
