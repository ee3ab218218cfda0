"""A pickle reader that only builds data. It imports nothing and calls nothing that the file names."""

import io
import pickletools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, BinaryIO

import six

from sessinit.core import limits
from sessinit.sources.files import File, Window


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


@dataclass(frozen=True)
class Stored:
    """Many bytes, which were left in the stream."""

    position: int
    size: int
    is_text: bool  # protocol 2 writes bytes as their Latin-1 text, in UTF-8


Builders = Mapping[str, Callable[..., Any]]
Operation = Callable[["_Machine", Any], object]

_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_LITERALS = {
    *("INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT"),
    *("UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8"),
    *("BINBYTES", "SHORT_BINBYTES", "BINBYTES8", "BYTEARRAY8"),
}
_OPCODES = {opcode.code.encode("latin1"): opcode for opcode in pickletools.opcodes}
_LENGTH_BYTES = {"BINBYTES": 4, "BINSTRING": 4, "BINUNICODE": 4, "BINBYTES8": 8, "BYTEARRAY8": 8, "BINUNICODE8": 8}
_LEFT_FROM = 1 << 12
_COMMON: Builders = {
    "collections.OrderedDict": lambda pairs=(): {_key(key): value for key, value in pairs},
    "collections.defaultdict": lambda *_: {},
    "_codecs.encode": lambda text, _="latin1": text if isinstance(text, Stored) else text.encode("latin1"),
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
    stream: BinaryIO,
    builders: Builders,
    persistent: Callable[[Any], Any] | None = None,
    on_global: Callable[[str], None] = lambda name: None,
    lazy: bool = False,
) -> Any:
    """Read one pickle. `on_global` hears of each name that has no builder.

    `lazy`: long strings of bytes stay in the stream.
    """
    machine = _Machine({**_COMMON, **builders}, persistent, on_global)
    while (code := stream.read(1)) != b".":
        if code not in _OPCODES:
            raise ValueError(f"{code!r} is no pickle operation" if code else "the pickle ends early")
        opcode = _OPCODES[code]
        if lazy and opcode.name in _LENGTH_BYTES and (stored := _skipped(stream, opcode.name)):
            machine.stack.append(stored)
        else:
            machine.step(opcode.name, opcode.arg and opcode.arg.reader(stream))
    return machine.stack.pop()


def _skipped(stream: BinaryIO, operation: str) -> Stored | None:
    start, size = stream.tell(), int.from_bytes(stream.read(_LENGTH_BYTES[operation]), "little")
    stored = Stored(stream.tell(), size, "UNICODE" in operation) if size >= _LEFT_FROM else None
    stream.seek(stored.position + size if stored else start)
    return stored


class Stream(io.BufferedReader):
    """A pickle within a file. A length that it declares cannot ask for more memory than the file has bytes."""

    def __init__(self, file: File, start: int = 0, size: int | None = None) -> None:
        super().__init__(Window(file, start, size))
        self._most = min(file.size, limits.HEADER_BYTES)
        # The oldest protocol writes a whole array as one line. In the later ones, a line is a name.
        self._longest_line = _LEFT_FROM if self.peek(1).startswith(b"\x80") else self._most

    def readline(self, size: int | None = -1) -> bytes:
        return super().readline(self._longest_line)

    def read(self, size: int | None = -1) -> bytes:
        if size and size > self._most:
            raise EOFError("a pickled value is longer than the file")
        return super().read(size)


class _Machine:
    def __init__(
        self, builders: Builders, persistent: Callable[[Any], Any] | None, on_global: Callable[[str], None]
    ) -> None:
        self.builders, self.persistent, self.on_global = builders, persistent, on_global
        self.stack: list[Any] = []
        self.marks: list[int] = []
        self.memo: dict[int, Any] = {}

    def step(self, op: str, argument: Any) -> None:
        if op in _LITERALS:
            self.stack.append(argument)
        elif op in _CONSTANTS:
            self.stack.append(_CONSTANTS[op])
        elif op in _MAKERS:
            self.stack.append(_MAKERS[op](self, argument))
        elif op in _CHANGERS:
            _CHANGERS[op](self, argument)
        elif op not in ("PROTO", "FRAME", "STOP"):
            raise ValueError(f"the pickle operation {op} is not supported")

    def remember(self, key: int | None) -> None:
        self.memo[len(self.memo) if key is None else key] = self.stack[-1]

    def mark(self, _: None) -> None:
        self.marks.append(len(self.stack))
        if len(self.marks) > limits.DEPTH * 10:
            raise ValueError("nested too deeply")

    def extend(self, items: list[Any]) -> None:
        if not isinstance(self.stack[-1], Call):
            self.stack[-1].extend(items)

    def update(self, items: list[Any]) -> None:
        if not isinstance(self.stack[-1], Call):
            self.stack[-1].update(_as_dict(items))

    def build(self, _: None) -> None:
        state = self.stack.pop()
        if isinstance(self.stack[-1], Call):
            self.stack[-1].state = state

    def resolve(self, identifier: object) -> object:
        if self.persistent is None:
            raise ValueError("it refers to an object outside the pickle")
        return self.persistent(identifier)

    def instance(self, function: object, *arguments: object) -> object:
        return self.call(function, arguments)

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


def _as_dict(items: list[Any]) -> dict[object, object]:
    return dict(zip(map(_key, items[::2]), items[1::2], strict=True))


def _by_operation(table: Mapping[str, Operation]) -> dict[str, Operation]:
    return {name: operation for names, operation in table.items() for name in names.split()}


# The operations that push one new object, and those that change what is there.
_MAKERS = _by_operation(
    {
        "BINGET LONG_BINGET GET": lambda machine, key: machine.memo[key],
        "STRING BINSTRING SHORT_BINSTRING": lambda _, text: six.ensure_binary(text, "latin1"),  # Python 2's str
        "TUPLE1": lambda machine, _: tuple(machine.take(1)),
        "TUPLE2": lambda machine, _: tuple(machine.take(2)),
        "TUPLE3": lambda machine, _: tuple(machine.take(3)),
        "TUPLE FROZENSET": lambda machine, _: tuple(machine.since_mark()),
        "LIST": lambda machine, _: machine.since_mark(),
        "DICT": lambda machine, _: _as_dict(machine.since_mark()),
        "EMPTY_LIST EMPTY_SET": lambda *_: [],
        "EMPTY_DICT": lambda *_: {},
        "GLOBAL": lambda machine, name: machine.named(*name.split(" ", 1)),
        "STACK_GLOBAL": lambda machine, _: machine.named(*machine.take(2)),
        "REDUCE NEWOBJ": lambda machine, _: machine.call(*machine.take(2)),
        "NEWOBJ_EX": lambda machine, _: machine.call(*machine.take(3)[:2]),
        "INST": lambda machine, name: machine.instance(machine.named(*name.split(" ", 1)), *machine.since_mark()),
        "OBJ": lambda machine, _: machine.instance(*machine.since_mark()),
        "BINPERSID": lambda machine, _: machine.resolve(machine.stack.pop()),
        "PERSID": _Machine.resolve,
        "DUP": lambda machine, _: machine.stack[-1],
    }
)
_CHANGERS = _by_operation(
    {
        "BINPUT LONG_BINPUT PUT MEMOIZE": _Machine.remember,
        "MARK": _Machine.mark,
        "APPEND": lambda machine, _: machine.extend(machine.take(1)),
        "APPENDS ADDITEMS": lambda machine, _: machine.extend(machine.since_mark()),
        "SETITEM": lambda machine, _: machine.update(machine.take(2)),
        "SETITEMS": lambda machine, _: machine.update(machine.since_mark()),
        "BUILD": _Machine.build,
        "POP": lambda machine, _: machine.stack.pop(),
        "POP_MARK": lambda machine, _: machine.since_mark(),
    }
)
