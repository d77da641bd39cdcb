"""The original of every value that we changed, saved before the change."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from tuned_epyc.errors import HostError
from tuned_epyc.host.system import Host

STATE_FOLDER = "/run/tuned-epyc"
JOURNAL = f"{STATE_FOLDER}/journal.json"
LOCK = f"{STATE_FOLDER}/lock"
VERSION = 1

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


class Journal:
    """Originals by driver, then by the key of a setting."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._originals = self._load()

    def of(self, driver: str) -> Mapping[str, Any]:
        return self._originals.get(driver, {})

    def remember(self, driver: str, originals: Mapping[str, Any]) -> None:
        """What is known already stays: by now the host may hold our own value."""
        self.replace(driver, {**originals, **self.of(driver)})

    def forget(self, driver: str, keys: Iterable[str]) -> None:
        gone = set(keys)
        kept = {key: value for key, value in self.of(driver).items() if key not in gone}
        # A full disk must not stop a rollback, and restoring a value twice does no harm.
        with contextlib.suppress(JournalError):
            self.replace(driver, kept)
        self._originals = self._with(driver, kept)

    def replace(self, driver: str, originals: Mapping[str, Any]) -> None:
        if originals != self.of(driver):
            changed = self._with(driver, originals)
            self._save(changed)
            self._originals = changed

    def _with(self, driver: str, originals: Mapping[str, Any]) -> _Originals:
        merged = {**self._originals, driver: dict(originals)}
        return {name: entries for name, entries in merged.items() if entries}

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
            if document["version"] != VERSION:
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


def _checksum(originals: _Originals) -> int:
    return zlib.crc32(json.dumps(originals, sort_keys=True).encode())
