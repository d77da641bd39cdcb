"""The few ways in which we change a host. Tests put a fake kernel behind them."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from tuned_epyc.errors import HostError
from tuned_epyc.machine.tree import Tree

# TuneD's clients give up on a D-Bus call after 40 seconds.
SECONDS = 30
STATE_FOLDER = "/run/tuned-epyc"
APPLIED_PLAN = f"{STATE_FOLDER}/plan.json"
_SIOCETHTOOL = 0x8946
SYSTEMD = "org.freedesktop.systemd1"


class Variant(NamedTuple):
    """A value on the bus that carries its own type."""

    signature: str
    value: object


class Host(Tree):
    def write(self, name: str, value: object) -> None:
        """Makes one write to a kernel file, so that the kernel's errno comes straight back."""
        descriptor = os.open(self.path(name), os.O_WRONLY)
        try:
            os.write(descriptor, f"{value}\n".encode())
        finally:
            os.close(descriptor)

    def save(self, name: str, text: str) -> None:
        """Replaces an ordinary file at one stroke. Only root can write it, whatever the umask."""
        path = self.path(name)
        self.make_folder(os.path.dirname(name))
        try:
            with open(f"{path}.new", "w", opener=_for_owner) as file:
                file.write(text)
                file.flush()
                os.fsync(file.fileno())  # Or a power cut could leave it empty.
            os.chmod(f"{path}.new", 0o644)
            os.replace(f"{path}.new", path)
        except OSError:
            self.remove(f"{name}.new")
            raise

    def make_folder(self, name: str) -> None:
        if not self.exists(name):
            if name != "/":
                self.make_folder(os.path.dirname(name))
            os.makedirs(self.path(name), 0o755, exist_ok=True)
            os.chmod(self.path(name), 0o755)

    def symlink(self, name: str, target: str) -> None:
        os.symlink(target, self.path(name))

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self.path(name))

    def remove_if_empty(self, folder: str) -> None:
        with contextlib.suppress(OSError):
            os.rmdir(self.path(folder))

    def make_group(self, folder: str) -> None:
        """In the kernel's own filesystems, a directory comes and goes with its files."""
        os.mkdir(self.path(folder))

    def remove_group(self, folder: str) -> None:
        os.rmdir(self.path(folder))

    def mount(self, kind: str, folder: str) -> None:
        _run(["mount", "-t", kind, kind, self.path(folder)])

    def unmount(self, folder: str) -> None:
        """It is lazy, since the caller still holds the directory's lock."""
        _run(["umount", "--lazy", self.path(folder)])

    def ask_link(self, link: str, request: Sequence[int]) -> list[int]:
        """Makes one of ethtool's requests, which are all 32-bit numbers here."""
        import array
        import fcntl
        import socket
        import struct

        data = array.array("I", request)
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as handle:
            pointer = struct.pack("16sP16x", os.fsencode(link), data.buffer_info()[0])
            fcntl.ioctl(handle, _SIOCETHTOOL, pointer)
        return data.tolist()

    def affinity(self, thread: int) -> set[int]:
        return os.sched_getaffinity(thread)

    def set_affinity(self, thread: int, cpus: Iterable[int]) -> None:
        os.sched_setaffinity(thread, cpus)

    @contextlib.contextmanager
    def busy_process(self) -> Iterator[int]:
        """Gives the id of a process that spins until the block, or this process, has ended."""
        import subprocess

        with subprocess.Popen(["sh", "-c", "while kill -0 $PPID; do :; done"]) as process:
            try:
                yield process.pid
            finally:
                process.kill()
                # It must run to end, which a real-time thread on its CPU could prevent.
                with contextlib.suppress(OSError):
                    self.set_affinity(process.pid, self.affinity(0))

    def write_from_node(self, node: int, name: str, value: object) -> None:
        """Writes a file that acts on the nodes of its writer's memory policy."""
        _run(["numactl", f"--membind={node}", "tee", self.path(name)], f"{value}\n")

    def get_from_systemd(self, path: str, interface: str, name: str) -> Any:
        command = ["busctl", "--json=short", "get-property", SYSTEMD, path, interface, name]
        return json.loads(_run(command))["data"]

    def call_systemd(
        self, path: str, interface: str, method: str, signature: str, *arguments: object
    ) -> Any:
        return _call_with_busctl(SYSTEMD, path, interface, method, signature, *arguments)

    def call_tuned(self, method: str, *arguments: str | int) -> Any:
        signature = "".join("i" if isinstance(argument, int) else "s" for argument in arguments)
        target = "com.redhat.tuned", "/Tuned", "com.redhat.tuned.control"
        return _call_with_busctl(*target, method, signature, *arguments)


def _call_with_busctl(*words: object) -> Any:
    command = ["busctl", "--json=short", "--auto-start=no", "call", "--", *_spelt(words)]
    answer = _run(command)
    return json.loads(answer)["data"][0] if answer else None


def _spelt(values: Iterable[object]) -> Iterator[str]:
    """Spells values for busctl. A list or bytes is an array, and a tuple is a structure."""
    for value in values:
        if isinstance(value, (bytes, list)):
            yield str(len(value))
        if isinstance(value, (bytes, list, tuple)):
            yield from _spelt(value)
        else:
            yield str(value).lower() if isinstance(value, bool) else str(value)


def _run(command: list[str], text: str = "") -> str:
    import subprocess  # The start of a rank need not pay for it.

    try:
        done = subprocess.run(
            command, input=text, capture_output=True, text=True, timeout=SECONDS, check=False
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise HostError(f"{command[0]} failed: {error}") from None
    if done.returncode:
        raise HostError(f"{' '.join(command)} failed: {done.stderr.strip()}")
    return done.stdout


def _for_owner(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
