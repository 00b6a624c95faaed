"""Hashes what compiled code does, so that an edit is noticed and a new comment or docstring is not.

It reads bytecode because an actor's class often reaches its process without any source. So another
version of Python may give another hash.
"""

import dis
import inspect
from bisect import bisect_left
from types import CodeType

import xxhash

_JUMPS, _CONSTANTS, _NAMES = {*dis.hasjrel, *dis.hasjabs}, {*dis.hasconst}, {*dis.hasname}
_FILLERS, _ALWAYS = ("NOP", "EXTENDED_ARG"), ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_ABSOLUTE")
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


def _body(code: CodeType) -> object:
    """List the instructions and the handlers, without the offsets that a docstring would shift."""
    bytecode = dis.Bytecode(code)
    steps: list[dis.Instruction] = []
    for each in bytecode:
        if each.opname == "STORE_NAME" and each.argval in _NOTES and "LOAD_" in steps[-1].opname:
            steps.pop()
        elif each.opname not in _FILLERS:
            steps.append(each)
    offsets = [each.offset for each in steps]

    def spelt(step: dis.Instruction) -> object:
        if step.opcode in _JUMPS:
            # The compiler takes a short cut through a second jump only within one line.
            at, passed = bisect_left(offsets, step.argval), set()
            while steps[at].opname in _ALWAYS and at not in passed:
                passed.add(at)
                at = bisect_left(offsets, steps[at].argval)
            return step.opname.replace("BACKWARD", "FORWARD"), at
        if step.opcode in _CONSTANTS:
            return step.opname, _spelt(code.co_consts[step.arg or 0])
        return step.opname, step.argrepr if step.opcode in _NAMES else step.arg

    handlers = [
        [bisect_left(offsets, at) for at in (each.start, each.end, each.target)]
        for each in getattr(bytecode, "exception_entries", ())  # Python 3.10 has instructions
    ]
    return [*map(spelt, steps)], handlers
