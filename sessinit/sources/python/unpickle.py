"""A pickle reader that only builds data. It imports nothing and calls nothing that the file names."""

import pickletools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import six

from sessinit.core import limits


@dataclass(frozen=True)
class Global:
    """A class or function that the pickle names."""

    name: str


@dataclass(eq=False)
class Call:
    """What the pickle would have got by calling something that we have no builder for."""

    name: str
    args: tuple
    state: Any = None


Builders = Mapping[str, Callable[..., Any]]

_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_LITERALS = {
    *("INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT"),
    *("UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8"),
    *("BINBYTES", "SHORT_BINBYTES", "BINBYTES8", "BYTEARRAY8"),
}
_PYTHON2_STRINGS = ("STRING", "BINSTRING", "SHORT_BINSTRING")
_COMMON: Builders = {
    "collections.OrderedDict": lambda pairs=(): {_key(key): value for key, value in pairs},
    "collections.defaultdict": lambda *_: {},
    "_codecs.encode": lambda text, _="latin1": text.encode("latin1"),
    "__builtin__.bytes": lambda: b"",
}


def as_text(value: Any) -> str:
    """Python 2's str arrives as bytes, and is UTF-8 if it is text at all."""
    return six.ensure_str(value, errors="surrogateescape")


def _key(key: Any) -> Any:
    # Hashing a deeply nested tuple would overflow the C stack.
    if isinstance(key, tuple) and not all(isinstance(part, (str, bytes, int)) for part in key):
        return Call("tuple", ())
    return key


def load(
    stream: Any,
    builders: Builders,
    persistent: Callable[[Any], Any] | None = None,
    on_global: Callable[[str], None] = lambda name: None,
) -> Any:
    """Read one pickle. `on_global` hears of each name that has no builder, and may refuse it."""
    machine = _Machine({**_COMMON, **builders}, persistent, on_global)
    for opcode, argument, _ in pickletools.genops(stream):
        machine.step(opcode.name, argument)
    return machine.stack.pop()


class _Machine:
    def __init__(
        self, builders: Builders, persistent: Callable[[Any], Any] | None, on_global: Callable[[str], None]
    ) -> None:
        self.builders, self.persistent, self.on_global = builders, persistent, on_global
        self.stack: list[Any] = []
        self.marks: list[int] = []
        self.memo: dict[int, Any] = {}

    def step(self, op: str, argument: Any) -> None:
        stack = self.stack
        if op in _LITERALS:
            stack.append(argument)
        elif op in ("BINPUT", "LONG_BINPUT", "PUT", "MEMOIZE"):
            self.memo[len(self.memo) if argument is None else argument] = stack[-1]
        elif op in ("BINGET", "LONG_BINGET", "GET"):
            stack.append(self.memo[argument])
        elif op == "MARK":
            self.marks.append(len(stack))
            if len(self.marks) > limits.DEPTH * 10:
                raise ValueError("nested too deeply")
        elif op in _CONSTANTS:
            stack.append(_CONSTANTS[op])
        elif op in _PYTHON2_STRINGS:
            stack.append(six.ensure_binary(argument, "latin1"))
        elif op in ("TUPLE1", "TUPLE2", "TUPLE3"):
            stack.append(tuple(self.take(int(op[-1]))))
        elif op in ("TUPLE", "FROZENSET", "LIST"):
            stack.append((list if op == "LIST" else tuple)(self.since_mark()))
        elif op in ("EMPTY_LIST", "EMPTY_SET", "EMPTY_DICT"):
            stack.append({} if op == "EMPTY_DICT" else [])
        elif op in ("APPEND", "APPENDS", "ADDITEMS"):
            items = self.take(1) if op == "APPEND" else self.since_mark()
            if not isinstance(stack[-1], Call):
                stack[-1].extend(items)
        elif op in ("SETITEM", "SETITEMS", "DICT"):
            items = self.take(2) if op == "SETITEM" else self.since_mark()
            if op == "DICT":
                stack.append({})
            if not isinstance(stack[-1], Call):
                stack[-1].update(zip(map(_key, items[::2]), items[1::2], strict=True))
        elif op in ("GLOBAL", "STACK_GLOBAL"):
            stack.append(self.named(*(argument.split(" ", 1) if op == "GLOBAL" else self.take(2))))
        elif op in ("REDUCE", "NEWOBJ", "NEWOBJ_EX"):
            stack.append(self.call(*self.take(3 if op == "NEWOBJ_EX" else 2)[:2]))
        elif op in ("INST", "OBJ"):
            items = self.since_mark()
            function = self.named(*argument.split(" ", 1)) if op == "INST" else items.pop(0)
            stack.append(self.call(function, tuple(items)))
        elif op == "BUILD":
            state = stack.pop()
            if isinstance(stack[-1], Call):
                stack[-1].state = state
        elif op == "BINPERSID" and self.persistent:
            stack.append(self.persistent(stack.pop()))
        elif op == "POP":
            stack.pop()
        elif op == "POP_MARK":
            self.since_mark()
        elif op == "DUP":
            stack.append(stack[-1])
        elif op not in ("PROTO", "FRAME", "STOP"):
            raise ValueError(f"the pickle operation {op} is not supported")

    def take(self, count: int) -> list[Any]:
        return [self.stack.pop() for _ in range(count)][::-1]

    def since_mark(self) -> list[Any]:
        return self.take(len(self.stack) - self.marks.pop())

    def named(self, module: str, name: str) -> Global:
        full = (module + "." + name).replace("numpy._core.", "numpy.core.")
        if full not in self.builders:
            self.on_global(full)
        return Global(full)

    def call(self, function: Any, args: Any) -> Any:
        if not isinstance(args, tuple):
            raise ValueError("a call has no arguments")
        builder = self.builders.get(function.name) if isinstance(function, Global) else None
        return builder(*args) if builder else Call(function.name, args)
