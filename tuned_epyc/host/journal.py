"""The original of every value that we changed, saved before the change."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from tuned_epyc.errors import HostError
from tuned_epyc.host.system import STATE_FOLDER, Host

JOURNAL = f"{STATE_FOLDER}/journal.json"
LOCK = f"{STATE_FOLDER}/lock"
VERSION = 2  # Format 1 differs only in the entries of IRQs and irqbalance, which still read it.

_Originals = dict[str, dict[str, Any]]


class JournalError(HostError):
    pass


@contextlib.contextmanager
def locked(host: Host) -> Iterator[None]:
    """Keeps the daemon and tuned-epyc restore apart. Other users cannot open the lock."""
    try:
        host.make_folder(STATE_FOLDER)
        descriptor = os.open(host.path(LOCK), os.O_RDWR | os.O_CREAT, 0o600)
    except OSError as error:
        raise JournalError(f"cannot open {LOCK}: {error.strerror}; nothing is changed") from None
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def write_again(host: Host, text: str) -> None:
    try:
        if not host.exists(JOURNAL):
            host.save(JOURNAL, text + "\n")
    except OSError as error:
        raise JournalError(f"cannot write {JOURNAL}: {error.strerror}; make room there") from None


class Journal:
    """The journal has a part for each driver, and a driver is given only its own."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._originals = self._load()

    def part(self, name: str) -> JournalPart:
        return JournalPart(self, name)

    def get(self, name: str) -> Mapping[str, Any]:
        return self._originals.get(name, {})

    def put(self, name: str, originals: Mapping[str, Any], *, must_save: bool = True) -> None:
        if originals == self.get(name):
            return
        merged = {**self._originals, name: dict(originals)}
        changed = {part: entries for part, entries in merged.items() if entries}
        try:
            self._save(changed)
        except JournalError:
            if must_save:
                raise
        self._originals = changed

    def _save(self, originals: _Originals) -> None:
        document = {"version": VERSION, "crc32": _checksum(originals), "originals": originals}
        try:
            if originals:
                self._host.save(JOURNAL, json.dumps(document) + "\n")
            else:
                self._host.remove(JOURNAL)
        except OSError as error:
            raise JournalError(
                f"cannot write {JOURNAL}: {error.strerror}. What could not be undone is left "
                "unchanged; make room there and apply the profile again"
            ) from None

    def _load(self) -> _Originals:
        try:
            document = json.loads(self._host.read(JOURNAL))
            if document["version"] not in (1, VERSION):
                raise JournalError(
                    f"{JOURNAL} has format {document['version']}, from a newer tuned-epyc, so "
                    "nothing is changed; install that version again, or reboot"
                )
            originals: _Originals = document["originals"]
            if document["crc32"] == _checksum(originals):
                return originals
        except FileNotFoundError:
            return {}
        except (OSError, ValueError, LookupError, TypeError, RecursionError):
            pass
        raise JournalError(
            f"{JOURNAL} is damaged, so nothing is changed; reboot to get the original values "
            "back, or delete it to take today's values as the originals"
        )


class JournalPart(NamedTuple):
    journal: Journal
    name: str

    @property
    def originals(self) -> Mapping[str, Any]:
        """Gives them by the key of their setting."""
        return self.journal.get(self.name)

    def remember(self, originals: Mapping[str, Any], *, must_save: bool = True) -> None:
        """Adds only new originals, since by now the host may hold our own value for the others."""
        self.journal.put(self.name, {**originals, **self.originals}, must_save=must_save)

    def replace(self, originals: Mapping[str, Any]) -> None:
        self.journal.put(self.name, originals)

    def forget(self, keys: Iterable[str]) -> None:
        """A full disk must not stop a rollback, and restoring a value twice does no harm."""
        gone = set(keys)
        kept = {key: value for key, value in self.originals.items() if key not in gone}
        self.journal.put(self.name, kept, must_save=False)


def _checksum(originals: _Originals) -> int:
    return zlib.crc32(json.dumps(originals, sort_keys=True).encode())
