"""What a head and a worker say to each other, and its bytes.

A message is a JSON list of its name and its fields, in which an array stands as its length, and then those arrays.
Every field is checked against its annotation, and nothing that arrives is ever executed or unpickled.
It travels encrypted, in a packet: its length in four bytes, and then that many.
"""

import contextlib
import functools
import json
import math
import platform
import socket
import typing
from typing import Annotated, Any, NamedTuple, TypeVar

import numpy as np

from deltafin import pool
from deltafin.pool.greeting import TAG_BYTES, Cipher, LinkLost, receive

PIECE_BYTES = 4 << 20  # of the activations in one message
MOST_MESSAGE_BYTES = 8 << 20
MOST_PACKET_BYTES = 4 + MOST_MESSAGE_BYTES + TAG_BYTES
MOST_CHANNEL_BYTES = 1 << 20  # of a packet on the greeting's connection
MOST_JOB_TOKENS = 8192  # a worker holds a job's inputs whole, so a longer pass is several jobs
MOST_TEXT = 2000  # characters in a field
_MOST_HEADER_BYTES = 1 << 16
_JOINED_BYTES = 1 << 18
_SENSELESS = "a message from it makes no sense"

Bytes = Annotated[np.ndarray, "u1"]
Ints = Annotated[np.ndarray, "<i4"]
Floats = Annotated[np.ndarray, "<f4"]
M = TypeVar("M")

# On the `Channel`


class Hello(NamedTuple):
    head: str  # random, so that a head which lost its link is told from a second head
    silence_s: float


class Busy(NamedTuple):
    head_host: str


class Welcome(NamedTuple):
    system: str
    checkpoint_hash: str
    arithmetic: str
    device: str
    layers: int
    held: Bytes  # [layers, experts], 1 or 0
    cache_experts: int
    rates: Floats


class Connect(NamedTuple):
    """The head accepts the worker, and both now open gloo."""


class Rendezvous(NamedTuple):
    """An entry of gloo's store."""

    key: str
    value: Bytes


# Through gloo


class Beat(NamedTuple):
    pass


class Probe(NamedTuple):
    nbytes: int


class Echo(NamedTuple):
    data: Bytes


class Task(NamedTuple):
    """Starts a job, and ends any before it. It goes ahead of the job's inputs, so that the reads start early."""

    job: int
    layer: int
    experts: Ints  # the last token's first
    certain: int  # how many of them come before those that only a draft uses
    counts: Ints  # of each expert's rows
    tokens: Ints  # for each row, expert after expert, its place among the inputs
    inputs: int


class Inputs(NamedTuple):
    """The job's next inputs."""

    job: int
    values: Floats


class Cancel(NamedTuple):
    pass


class Rows(NamedTuple):
    """The next results of each of these experts."""

    job: int
    experts: Ints
    counts: Ints
    values: Floats


class Done(NamedTuple):
    job: int
    cached: Ints  # the layer's experts that are now in the worker's memory
    rates: Floats


class Failed(NamedTuple):
    job: int
    expert: int  # the one that could not be read, or -1
    sentence: str


Message = (
    Hello | Busy | Welcome | Connect | Rendezvous | Beat | Probe | Echo | Task | Inputs | Cancel | Rows | Done | Failed
)
_KINDS = {kind.__name__: kind for kind in typing.get_args(Message)}


class Channel:
    """Messages on the greeting's connection. They say who the two sides are, and where gloo listens."""

    def __init__(self, connection: socket.socket, cipher: Cipher) -> None:
        connection.settimeout(pool.GREETING_S)
        self.connection, self.cipher = connection, cipher

    def send(self, message: Message) -> None:
        write_packet(self.connection, self.cipher.encrypt(encode(message)))

    def receive(self) -> Message:
        return decode(self.cipher.decrypt(read_packet(self.connection, MOST_CHANNEL_BYTES, pool.GREETING_S)))

    def is_closed(self) -> bool:
        """Whether the other side has hung up, as it does when its process ends. For any thread."""
        try:
            with self.connection.dup() as connection:
                connection.setblocking(False)
                return not connection.recv(1, socket.MSG_PEEK)
        except OSError as error:
            return not isinstance(error, BlockingIOError)

    def hang_up(self) -> None:
        """For any thread. One that waits in `receive` gets OSError."""
        with contextlib.suppress(OSError):
            self.connection.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.hang_up()
        self.connection.close()


def write_packet(connection: socket.socket, data: bytes) -> None:
    """The length and the data's start go in one call, which wakes the reader once. The rest is sent uncopied."""
    connection.sendall(len(data).to_bytes(4, "little") + data[:_JOINED_BYTES])
    if len(data) > _JOINED_BYTES:
        connection.sendall(memoryview(data)[_JOINED_BYTES:])


def read_packet(connection: socket.socket, most: int = MOST_PACKET_BYTES, within_s: float = math.inf) -> bytearray:
    """Raises OSError, also once the other end has closed."""
    return receive(connection, packet_bytes(receive(connection, 4, within_s), most) - 4, within_s)


def packet_bytes(start: memoryview | bytearray, most: int = MOST_PACKET_BYTES) -> int:
    """A packet's whole size, read from its first four bytes and including them."""
    if (nbytes := 4 + int.from_bytes(start[:4], "little")) > most:
        raise LinkLost("a message from it is too long")
    return nbytes


def this_system() -> str:
    return platform.system().replace("Darwin", "macOS")


def piece_rows(latent: int) -> int:
    return max(1, PIECE_BYTES // (4 * latent))


def encode(message: Message) -> bytes:
    fields: list[object] = [type(message).__name__]
    arrays = []
    for kind, value in zip(_field_kinds(type(message).__name__), tuple(message), strict=True):
        if isinstance(kind, np.dtype):
            arrays.append(np.ascontiguousarray(value, kind).ravel())
            fields.append(arrays[-1].size)
        else:
            fields.append(str(value)[:MOST_TEXT] if kind is str else kind(value))
    header = json.dumps(fields).encode()
    header += b" " * (-len(header) % 4)
    return b"".join([len(header).to_bytes(4, "little"), header, *(array.data for array in arrays)])


def decode(data: bytes) -> Message:
    """Its arrays are flat, read-only views of `data`."""
    try:
        offset = 4 + int.from_bytes(data[:4], "little")
        require(offset <= min(len(data), _MOST_HEADER_BYTES))
        name, *fields = json.loads(data[4:offset])
        values: list[Any] = []
        for kind, value in zip(_field_kinds(name), fields, strict=True):
            if isinstance(kind, np.dtype):
                require(type(value) is int and 0 <= value <= len(data))
                values.append(np.frombuffer(data, kind, value, offset))
                offset += values[-1].nbytes
            else:
                require(type(value) is kind and (kind is not float or math.isfinite(value)))
                values.append(_printable(value) if kind is str else value)
        require(offset == len(data))
        return _KINDS[name](*values)
    except (ValueError, TypeError, KeyError, RecursionError):
        raise LinkLost(_SENSELESS) from None


def expect(kind: type[M], message: Message) -> M:
    if not isinstance(message, kind):
        raise LinkLost(_SENSELESS)
    return message


def require(holds: object) -> None:
    """Check something about a received message. If it does not hold, the link is lost."""
    if not holds:
        raise LinkLost(_SENSELESS)


def _printable(text: str) -> str:
    return "".join(character if character.isprintable() else "?" for character in text[:MOST_TEXT])


@functools.cache
def _field_kinds(name: str) -> list[Any]:
    """For each field, its type or an array's dtype."""
    hints = typing.get_type_hints(_KINDS[name], include_extras=True).values()
    return [np.dtype(hint.__metadata__[0]) if hasattr(hint, "__metadata__") else hint for hint in hints]
