"""Encrypted messages between a head and one worker, through a gloo group of the two.

Any gloo call may hang for ever or abort its process: on macOS neither a timeout nor a closed socket ends one. So each
side of each link runs gloo in a child process, which only moves packets between its parent and the other side. It has
no key, keeps no time limit and cleans nothing up. Its parent watches the clock, and kills it.
"""

import contextlib
import json
import os
import queue
import select
import socket
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta
from typing import Any, NoReturn

import numpy as np
import torch
import torch.distributed as dist

from deltafin import host, pool, processes
from deltafin.errors import DeltafinError
from deltafin.pool.greeting import LinkLost, fill
from deltafin.pool.messages import (
    MOST_PACKET_BYTES,
    Beat,
    Channel,
    Connect,
    Message,
    Rendezvous,
    decode,
    encode,
    expect,
    packet_bytes,
    read_packet,
    require,
    write_packet,
)

HEAD, WORKER = 0, 1  # the ranks
BEATS = 10  # within the time of silence that would lose a link, from a side that has nothing else to send
FORMING_POLL_S = 0.1
LOADING_S = 120.0  # for the child to load torch
STUCK_S = 30  # after so long in a call that stops all its threads, the child ends even with no parent to kill it
SOCKET_BYTES = 1 << 20  # by default, macOS would pass a piece of activations to or from the parent 8 kB at a time
BUFFER_BYTES = 2 * (MOST_PACKET_BYTES + 2 * SOCKET_BYTES)
# Gloo must be told a size before it receives, so a packet travels as its first FRAME_BYTES, and then whatever is left.
FRAME_BYTES = 1024
_FRAME_TAG, _REST_TAG = range(2)
# Until the group has formed, a packet to the parent is one of these, or else a `Rendezvous` for the other side.
NEXT_ENTRY, FORMED = b"?", b"!"


class GlooProcess:
    """The child that carries a link. Each link uses one up, and the next is best started early, since it loads torch.

    One thread at a time may use it, and any may close it.
    """

    def __init__(self) -> None:
        self.nbytes = 0  # of memory that it takes, known once one has been ready
        self._lock = threading.Lock()  # for starting and ending
        self._child: processes.ChildProcess | None = None
        self._is_ready = self._is_closed = False

    def start(self) -> None:
        """Unless one is waiting for a link already."""
        with self._lock:
            if self._is_closed:
                raise LinkLost("this machine hung up")
            if self._child is None or self._child.process.poll() is not None:
                self._discard()
                try:
                    self._child = processes.start_function(_carry)
                except OSError as error:
                    raise _cannot_start(error.strerror) from None
                self.connection = _widened(self._child.channel)

    def wait_until_ready(self) -> None:
        self.start()
        if not self._is_ready:
            try:
                self.connection.settimeout(LOADING_S)
                self.nbytes = int(read_packet(self.connection))
            except OSError:
                raise _cannot_start(f"it ended {processes.how_ended(self.kill())}") from None
            self._is_ready = True

    def kill(self) -> int:
        """Returns its exit status, which is its own if it had ended already."""
        with self._lock:
            return self._child.kill() if self._child else 0

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._discard()

    def _discard(self) -> None:
        if self._child is not None:
            self._child.close()
        self._child, self._is_ready = None, False


def _cannot_start(why: object) -> DeltafinError:
    return DeltafinError(f"The process that runs gloo did not start ({why}); if memory is short, close other programs.")


def _widened(connection: socket.socket) -> socket.socket:
    with contextlib.suppress(OSError):
        for option in (socket.SO_SNDBUF, socket.SO_RCVBUF):
            connection.setsockopt(socket.SOL_SOCKET, option, SOCKET_BYTES)
    return connection


class Link:
    """The thread that makes it receives, and closes it. Any thread may post, or hang up. `gloo` must be ready.

    A thread of its own sends, with heartbeats while there is nothing else, so a side that is only slow keeps its link.
    The channel stays open and silent, so that its end tells of the other side's even where gloo does not.
    """

    def __init__(self, channel: Channel, gloo: GlooProcess, rank: int, silence_s: float) -> None:
        self.lost: str | None = None  # why, once it is
        self._channel = channel
        self._gloo = gloo
        self._silence_s = silence_s
        if rank == HEAD:
            channel.send(Connect())
        else:  # a head that refuses this worker leaves here, and the child is not used up
            expect(Connect, channel.receive())
        self._connection = gloo.connection
        self._events = select.poll()
        try:
            self._events.register(self._connection, select.POLLIN)
            self._form_group(rank)
            self._connection.settimeout(silence_s)
        except (OSError, ValueError):  # ValueError if another thread has closed the child
            gloo.kill()
            raise LinkLost("gloo could not connect, perhaps because of a firewall on either machine") from None
        self._events.register(channel.connection, select.POLLIN)
        self._outbox: queue.SimpleQueue[Iterable[Message]] = queue.SimpleQueue()
        self._sent_some = threading.Condition()
        self._sender = threading.Thread(target=self._send_all, name="deltafin-link", daemon=True)
        self._sender.start()

    def post(self, batch: Iterable[Message]) -> None:
        """Each message is asked for only when the one before it has gone."""
        self._outbox.put(batch)

    def wait_for_room(self) -> None:
        """Return once few posts are waiting, or the link is lost."""
        with self._sent_some:
            self._sent_some.wait_for(lambda: self._outbox.qsize() < 2 or self.lost is not None)

    def receive(self) -> Message:
        """Raises LinkLost."""
        while self.lost is None:
            with self._losing_on_failure():
                if not (events := dict(self._events.poll(1e3 * self._silence_s))):
                    raise TimeoutError
                if self._connection.fileno() not in events:
                    raise LinkLost("it hung up")
                message = decode(self._channel.cipher.decrypt(read_packet(self._connection)))
                if not isinstance(message, Beat):
                    return message
        raise LinkLost(self.lost)

    def hang_up(self, why: str = "this machine hung up") -> None:
        """A thread that waits in `receive` gets LinkLost, and so does the other side."""
        with self._sent_some:
            self.lost = self.lost or why
            self._sent_some.notify_all()
        self._outbox.put(())
        self._channel.hang_up()

    def close(self) -> None:
        self.hang_up()
        self._gloo.kill()
        self._sender.join()

    def _form_group(self, rank: int) -> None:
        """Pass the entries of gloo's store between the child and the other side, until the group has formed."""
        deadline, own_host = time.monotonic() + pool.GREETING_S, self._channel.connection.getsockname()[0]
        self._connection.settimeout(pool.GREETING_S)
        write_packet(self._connection, json.dumps([rank, own_host]).encode())
        while True:
            if not self._events.poll(1e3 * FORMING_POLL_S):
                if time.monotonic() > deadline or self._channel.is_closed():
                    raise TimeoutError
            elif (packet := bytes(read_packet(self._connection))) == FORMED:
                return
            elif packet == NEXT_ENTRY:
                write_packet(self._connection, encode(self._channel.receive()))
            else:
                self._channel.send(decode(packet))

    def _send_all(self) -> None:
        try:
            while self.lost is None:
                with self._losing_on_failure():
                    self._send_next_batch()
                with self._sent_some:
                    self._sent_some.notify_all()
        finally:
            self.hang_up("a message for it could not be made")

    def _send_next_batch(self) -> None:
        try:
            batch = self._outbox.get(timeout=self._silence_s / BEATS)
        except queue.Empty:
            batch = (Beat(),)
        for message in batch:
            if self.lost is not None:
                return
            write_packet(self._connection, self._channel.cipher.encrypt(encode(message)))

    @contextlib.contextmanager
    def _losing_on_failure(self) -> Iterator[None]:
        try:
            yield
        except LinkLost as why:
            self.hang_up(str(why))
        except TimeoutError:
            self.hang_up(f"nothing came from it for {self._silence_s:g} s")
        except OSError:
            status = self._gloo.kill()
            crash = f"gloo ended on this machine {processes.how_ended(status)}"
            self.hang_up(crash if status else "its connection closed")


# The rest runs in the child.


def _carry(parent: socket.socket) -> NoReturn:
    """Say how much memory this takes, wait for a rank and an address, and carry that one link."""
    processes.end_with_parent(parent, STUCK_S)
    os.unsetenv("TORCH_GLOO_LAZY_INIT")  # the store serves only while the group forms
    _then_exit(_join_and_carry, _widened(parent))


def _join_and_carry(parent: socket.socket) -> None:
    write_packet(parent, b"%d" % (host.resident_bytes() + BUFFER_BYTES))
    rank, own_host = json.loads(read_packet(parent))
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._timeout, options._threads = timedelta(days=1), 1
    # On Linux, gloo's thread spins until it gets the lock that a sender holds. If it took that sender's core on
    # waking, it would spin for a whole time slice, several times in each layer.
    with host.batch_scheduling():
        # It listens on a port of its own choice, and only at the address by which the other side knows us.
        options._devices = [gloo.create_device(hostname=own_host)]
    store = _ParentStore(parent)  # gloo does not keep it alive
    group = gloo(store, rank, 2, options)
    write_packet(parent, FORMED)
    threading.Thread(target=_then_exit, args=(_send_packets, parent, group, 1 - rank), daemon=True).start()
    _then_exit(_receive_packets, parent, group, 1 - rank)  # within this frame, since freeing the group would call gloo


class _ParentStore(dist.Store):
    """Gloo's two ranks learn each other's address through a store. The parents pass this one's entries along their
    channel, so it opens no port, and nobody without the key can read or write it."""

    def __init__(self, parent: socket.socket) -> None:
        super().__init__()
        self._parent = parent
        self._entries: dict[str, bytes] = {}

    def set(self, key: str, value: Any) -> None:
        self._entries[key] = value
        write_packet(self._parent, encode(Rendezvous(key, np.frombuffer(value, np.uint8))))

    def get(self, key: str) -> bytes:
        while key not in self._entries:
            write_packet(self._parent, NEXT_ENTRY)
            entry = expect(Rendezvous, decode(bytes(read_packet(self._parent))))
            require(entry.key not in self._entries and len(self._entries) < 8)
            self._entries[entry.key] = entry.value.tobytes()
        return self._entries[key]

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self.get(key)


def _send_packets(parent: socket.socket, group: Any, peer: int) -> None:
    packet = memoryview(bytearray(MOST_PACKET_BYTES))
    while True:
        fill(parent, packet[:4])
        fill(parent, packet[4 : (end := packet_bytes(packet))])
        parts = {_FRAME_TAG: packet[:FRAME_BYTES], _REST_TAG: packet[FRAME_BYTES:end]}
        for send in [group.send(_tensors(part), peer, tag) for tag, part in parts.items() if part]:
            send.wait()


def _receive_packets(parent: socket.socket, group: Any, peer: int) -> None:
    packet = memoryview(bytearray(MOST_PACKET_BYTES))
    while True:
        group.recv(_tensors(packet[:FRAME_BYTES]), peer, _FRAME_TAG).wait()
        if (end := packet_bytes(packet)) > FRAME_BYTES:
            group.recv(_tensors(packet[FRAME_BYTES:end]), peer, _REST_TAG).wait()
        parent.sendall(packet[:end])


def _tensors(data: memoryview) -> list[torch.Tensor]:
    return [torch.frombuffer(data, dtype=torch.uint8)]


def _then_exit(function: Callable[..., None], *arguments: object) -> NoReturn:
    """A broken connection is the usual end, with status 0. Python's own shutdown would call gloo again."""
    try:
        with contextlib.suppress(RuntimeError, OSError):
            function(*arguments)
        os._exit(0)
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(1)
