"""A child process that runs functions on request, and cannot outlive its parent."""

import contextlib
import importlib
import os
import pickle
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable
from typing import Any, TypeVar

from ..core.errors import SoftfuzzError
from ..core.heap import importing

T = TypeVar("T")
_START = f"import sys; sys.path[:] = sys.argv[4:]; from {__name__} import serve; serve()"
# Otherwise JAX takes 75% of a GPU's memory in each child.
_SHARE_THE_GPU = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}


UNWINDING_SECONDS = 1.0


class ChildError(Exception):
    """The child died or hung. The next request starts another."""

    def __init__(self, kind: str, message: str) -> None:
        super().__init__(message)
        self.kind = kind


class Child:
    def __init__(self, *modules: str, quiet: bool = True) -> None:
        """It imports the modules as it starts, so that it is ready when we are.

        Unless it is `quiet`, its stderr is ours.
        """
        self._quiet = quiet
        self._modules = " ".join(modules)
        self._process: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        if self._process:
            return
        self._held = contextlib.ExitStack()
        self._socket, theirs = socket.socketpair()
        self._lifeline, watched = socket.socketpair()
        # What the child prints is kept out of our output, but helps to explain its death.
        self._log = self._held.enter_context(tempfile.TemporaryFile("a+b"))  # noqa: SIM115
        self._held.enter_context(self._socket)
        self._held.enter_context(self._lifeline)
        with theirs, watched:
            passed = (theirs.fileno(), watched.fileno())
            self._process = subprocess.Popen(
                [
                    sys.executable,
                    "-c",
                    _START,
                    *map(str, passed),
                    self._modules,
                    *map(str, sys.path),
                ],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=self._log if self._quiet else None,
                env=_SHARE_THE_GPU | dict(os.environ),
                pass_fds=passed,
                start_new_session=True,
            )

    def run(self, function: Callable[..., T], *arguments: Any, timeout: float | None = None) -> T:
        self.start()
        assert self._process
        os.ftruncate(self._log.fileno(), 0)
        self._socket.settimeout(timeout and min(timeout, threading.TIMEOUT_MAX))
        try:
            _send(self._socket, (function, arguments))
            result, error = _receive(self._socket)
        except TimeoutError:
            self._let_it_unwind()
            self.close()
            raise ChildError("timeout", f"no answer within {timeout:.4g} s") from None
        except (EOFError, ConnectionError):
            raise ChildError("crash", self._cause_of_death(self._process)) from None
        if error:
            raise error
        return result  # type: ignore[no-any-return]

    def _let_it_unwind(self) -> None:
        """A build that is killed outright leaves its lock, on which every later run would wait."""
        assert self._process
        with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(self._process.pid, signal.SIGINT)
            self._process.wait(UNWINDING_SECONDS)

    def _cause_of_death(self, process: subprocess.Popen[bytes]) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(2)
        self._log.seek(0)
        last_words = self._log.read().decode(errors="replace").strip().splitlines()[-1:]
        self.close()
        status = process.returncode
        cause = f"exited with {status}" if status >= 0 else f"died: {signal.strsignal(-status)}"
        return " ".join([cause, *(f"({line[:200]})" for line in last_words)])

    def interrupt(self) -> None:
        """Pass on a Ctrl-C, which does not reach a process in a session of its own."""
        if process := self._process:
            process.send_signal(signal.SIGINT)

    def kill(self) -> None:
        """Safe from another thread, whose request then ends as a crash."""
        if process := self._process:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)

    def close(self) -> None:
        if process := self._process:
            self.kill()
            self._process = None
            process.wait()
            self._held.close()


def serve() -> None:
    """The child's main loop."""
    channel, lifeline = (socket.socket(fileno=int(number)) for number in sys.argv[1:3])
    modules = sys.argv[3].split()
    del sys.argv[1:]
    channel.set_inheritable(False)

    def follow_parent() -> None:
        lifeline.recv(1)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=follow_parent, daemon=True).start()
    with importing():
        for module in modules:
            importlib.import_module(module)
    while True:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # between requests there is nothing to end
        function, arguments = _receive(channel)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        reply: tuple[Any, Exception | None]
        try:
            reply = function(*arguments), None
        except KeyboardInterrupt:  # the parent has given up on it, and all has been unwound
            return
        except SoftfuzzError as error:
            reply = None, error
        except Exception:
            reply = None, RuntimeError(traceback.format_exc())
        _send(channel, reply)


def _send(channel: socket.socket, message: object) -> None:
    """Arrays go straight from their own memory, beside the pickle."""
    buffers: list[pickle.PickleBuffer] = []
    head = pickle.dumps(message, 5, buffer_callback=buffers.append)
    parts = [memoryview(head), *(buffer.raw() for buffer in buffers)]
    sizes = struct.pack(f"{len(parts) + 1}q", len(parts), *map(len, parts))
    channel.sendall(sizes + head)
    for part in parts[1:]:
        channel.sendall(part)


def _receive(channel: socket.socket) -> Any:
    def read(size: int) -> bytearray:
        data = bytearray(size)
        rest = memoryview(data)
        while rest:
            count = channel.recv_into(rest)
            if not count:
                raise EOFError
            rest = rest[count:]
        return data

    (count,) = struct.unpack("q", read(8))
    head, *buffers = map(read, struct.unpack(f"{count}q", read(8 * count)))
    return pickle.loads(head, buffers=buffers)
