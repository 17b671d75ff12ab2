"""How a head and a worker prove to each other that they have the same key, and encrypt all that follows.

    head    MAGIC, its protocol's version, a public key
    worker  the same three
    head    its proof
    worker  its proof, or else it hangs up

These four steps must keep their sizes in every version, so that a head can name a worker of another one.

K3_CLUSTER_KEY is stretched by scrypt, and mixed with an X25519 exchange that is new for each connection. So a recording
shows nothing, even to someone who learns the key later. Only a machine that poses as a worker gets something to test
guesses against, and scrypt makes each guess slow. Nothing here imports numpy or torch.
"""

import contextlib
import functools
import hmac
import ipaddress
import math
import socket
import time
from typing import NamedTuple

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from cryptography.hazmat.primitives.kdf.scrypt import Scrypt

from deltafin import pool
from deltafin.console import warn_once
from deltafin.errors import DeltafinError
from deltafin.settings import Address, command_line

PROTOCOL_VERSION = 2  # raise it with any change to a message, or to how messages travel
MAGIC = b"deltafin"
KEY_BYTES, TAG_BYTES = 32, 16
OPENING_BYTES = len(MAGIC) + 2 + KEY_BYTES
SHORT_KEY = 16  # characters
_NEEDS_KEY = (
    f"give every machine the same secret with `{command_line('config')} set K3_CLUSTER_KEY` "
    "(`openssl rand -hex 24` prints one)"
)


class LinkLost(OSError):
    """A connection ended, or carried what it should not. The message is a clause about the other side.

    Callers catch OSError, which covers the sockets' own errors too, and word it with `clause`.
    """


class Refused(DeltafinError):
    """The two machines must not work together, and trying again will not help."""


def clause(error: OSError) -> str:
    """Why a connection failed, worded to stand in brackets within a sentence."""
    if isinstance(error, TimeoutError):
        return "it does not answer"
    return (error.strerror or str(error)).partition(" (")[0].lower()


@functools.lru_cache(maxsize=1)
def stretch(cluster_key: str | None) -> bytes:
    """The secret that both sides must have. Without a key, which only loopback allows, it is all zeros."""
    if cluster_key is None:
        return bytes(KEY_BYTES)
    if len(cluster_key) < SHORT_KEY:
        warn_once("K3_CLUSTER_KEY is short enough to be guessed; `openssl rand -hex 24` prints a good one.")
    scrypt = Scrypt(salt=b"deltafin pool", length=KEY_BYTES, n=1 << 15, r=8, p=1)
    return scrypt.derive(cluster_key.encode(errors="surrogateescape"))


class SessionKeys(NamedTuple):
    head_proof: bytes
    worker_proof: bytes
    to_worker: bytes
    to_head: bytes


class Exchange:
    """One side's part in agreeing on keys, for one connection. It sends its `opening`."""

    def __init__(self, secret: bytes) -> None:
        self._secret = secret
        self._private = X25519PrivateKey.generate()
        self.opening = MAGIC + PROTOCOL_VERSION.to_bytes(2, "little") + self._private.public_key().public_bytes_raw()

    def keys(self, their_opening: bytes, transcript: bytes) -> SessionKeys:
        """`transcript` is all that both sides have said so far, so a change to any of it changes every key."""
        try:
            shared = self._private.exchange(X25519PublicKey.from_public_bytes(their_opening[-KEY_BYTES:]))
        except ValueError:
            raise LinkLost("its greeting is not valid") from None
        stream = HKDF(SHA256(), 4 * KEY_BYTES, salt=self._secret, info=transcript).derive(shared)
        return SessionKeys(*(stream[start : start + KEY_BYTES] for start in range(0, len(stream), KEY_BYTES)))


class Cipher:
    """Each direction has its own key and counts its messages, so none can be changed, dropped, repeated or reflected.

    One thread at a time may encrypt, and one may decrypt.
    """

    def __init__(self, sending_key: bytes, receiving_key: bytes) -> None:
        self._sending, self._receiving = ChaCha20Poly1305(sending_key), ChaCha20Poly1305(receiving_key)
        self._sent = self._received = 0

    def encrypt(self, data: bytes | memoryview) -> bytes:
        self._sent += 1
        return self._sending.encrypt(self._sent.to_bytes(12, "little"), data, None)

    def decrypt(self, data: bytes | bytearray) -> bytes:
        self._received += 1
        try:
            return self._receiving.decrypt(self._received.to_bytes(12, "little"), data, None)
        except InvalidTag:
            raise LinkLost("a message from it was forged or damaged") from None


def greet(address: Address, cluster_key: str | None) -> tuple[socket.socket, Cipher]:
    """The head's side. Raises OSError if the worker cannot be reached, and Refused if it is not one of ours."""
    with contextlib.ExitStack() as unless_kept:
        connection = unless_kept.enter_context(_connect(address, has_key=cluster_key is not None))
        exchange = Exchange(stretch(cluster_key))
        connection.sendall(exchange.opening)
        theirs = bytes(receive(connection, OPENING_BYTES, pool.GREETING_S))
        if not theirs.startswith(MAGIC):
            raise Refused(f"What listens at {address} is not a Deltafin worker; check K3_WORKERS.")
        if _version(theirs) != PROTOCOL_VERSION:
            raise Refused(
                f"The worker at {address} speaks version {_version(theirs)} of the pool's protocol, and this machine "
                f"version {PROTOCOL_VERSION}; install the same release of Deltafin on both."
            )
        keys = exchange.keys(theirs, exchange.opening + theirs)
        connection.sendall(keys.head_proof)
        has_hung_up = not connection.recv(1, socket.MSG_PEEK)
        if has_hung_up or not hmac.compare_digest(receive(connection, KEY_BYTES, pool.GREETING_S), keys.worker_proof):
            raise Refused(f"The worker at {address} has another key; set K3_CLUSTER_KEY to the same value on both.")
        unless_kept.pop_all()
        return connection, Cipher(keys.to_worker, keys.to_head)


class Caller:
    """The worker's side, for one connection. It never waits, so that a silent caller holds up no other."""

    def __init__(self, connection: socket.socket, host: str, secret: bytes) -> None:
        connection.setblocking(False)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.connection = connection
        self.deadline = time.monotonic() + pool.GREETING_S
        self.keys: SessionKeys | None = None  # once it has sent its opening
        self._host = host
        self._secret = secret
        self._heard = b""

    def hear(self) -> SessionKeys | None:
        """Call when there is something to read. Returns the keys once the caller has proved itself."""
        wanted = KEY_BYTES if self.keys else OPENING_BYTES
        try:
            data = self.connection.recv(wanted - len(self._heard))
        except BlockingIOError:
            return None
        self._heard += data
        if not data or (self.keys is None and not MAGIC.startswith(self._heard[: len(MAGIC)])):
            raise LinkLost("it is no head")
        if len(self._heard) < wanted:
            return None
        heard, self._heard = self._heard, b""
        if self.keys is None:
            self.keys = self._answer_opening(heard)
            return None
        if not hmac.compare_digest(heard, self.keys.head_proof):
            raise Refused(f"a caller from {self._host} was turned away, because it has another K3_CLUSTER_KEY.")
        self.connection.sendall(self.keys.worker_proof)
        return self.keys

    def _answer_opening(self, theirs: bytes) -> SessionKeys:
        exchange = Exchange(self._secret)
        self.connection.sendall(exchange.opening)  # even to another release, which can then name this one
        if _version(theirs) != PROTOCOL_VERSION:
            raise Refused(f"a caller from {self._host} was turned away, because it runs another release of Deltafin.")
        return exchange.keys(theirs, theirs + exchange.opening)


def listen(address: Address, has_key: bool) -> socket.socket:
    try:
        family, place = _resolve(address)[0]
        if not has_key and not _is_loopback(place):
            raise DeltafinError(f"Other machines could reach a worker at {address}; {_NEEDS_KEY}.")
        return socket.create_server(place, family=family)
    except OSError as error:
        raise DeltafinError(
            f"Cannot listen at {address} ({clause(error)}); give --listen an address of this machine and a free port."
        ) from None


def receive(connection: socket.socket, nbytes: int, within_s: float = math.inf) -> bytearray:
    data = bytearray(nbytes)
    fill(connection, memoryview(data), within_s)
    return data


def fill(connection: socket.socket, buffer: memoryview, within_s: float = math.inf) -> None:
    """The socket's own timeout is for each read, so only `within_s` stops a sender that drips its bytes."""
    deadline = time.monotonic() + within_s
    while buffer:
        if time.monotonic() > deadline:
            raise TimeoutError
        if not (count := connection.recv_into(buffer)):
            raise ConnectionResetError("it hung up")
        buffer = buffer[count:]


def _connect(address: Address, has_key: bool) -> socket.socket:
    places, faults = _resolve(address), []
    if not has_key and not all(_is_loopback(place) for _, place in places):
        raise Refused(f"The worker at {address} is not on loopback; {_NEEDS_KEY}.")
    for family, place in places:
        try:
            with contextlib.ExitStack() as unless_kept:
                connection = unless_kept.enter_context(socket.socket(family))
                connection.settimeout(pool.CONNECT_S / len(places))
                connection.connect(place)
                connection.settimeout(pool.GREETING_S)
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                unless_kept.pop_all()
                return connection
        except OSError as error:
            faults.append(clause(error))
    raise LinkLost(faults[0])


def _resolve(address: Address) -> list[tuple[socket.AddressFamily, tuple]]:
    """IPv4 first: a Mac's `.local` name also has a link-local IPv6 address, whose scope gloo cannot pass on."""
    try:
        found = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
    except UnicodeError:
        raise OSError("that is not a host's name") from None
    return sorted(((entry[0], entry[4]) for entry in found), key=lambda entry: entry[0] != socket.AF_INET)


def _is_loopback(place: tuple) -> bool:
    return ipaddress.ip_address(place[0]).is_loopback


def _version(opening: bytes) -> int:
    return int.from_bytes(opening[len(MAGIC) : -KEY_BYTES], "little")
