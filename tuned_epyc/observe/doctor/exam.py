"""What each check is given, and what it gives back."""

from __future__ import annotations

import re
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from tuned_epyc.errors import EpycError
from tuned_epyc.host.system import Host
from tuned_epyc.machine.cpuset import NO_CPUS
from tuned_epyc.machine.model import Machine
from tuned_epyc.machine.tree import CPU_FOLDER
from tuned_epyc.observe import interrupts, usage
from tuned_epyc.policy.plan import Layout, Plan


class Advice(NamedTuple):
    id: str
    summary: str
    evidence: str
    remedy: str


@dataclass
class Exam:
    host: Host
    machine: Machine
    plan: Plan | None
    cpu_options: Mapping[str, str]  # What the active profile asks of the stock [cpu] plugin.
    seconds: float  # How long counters are watched.
    saved: Plan | EpycError | None = None  # What the active profile gives as it is saved now.
    missing_in_tuned: Sequence[str] = ()
    unread: list[str] = field(default_factory=list)

    @cached_property
    def cmdline(self) -> list[str]:
        return self.host.get("/proc/cmdline").split()

    @property
    def isolating_layout(self) -> Layout | None:
        return self.plan.layout if self.plan and self.plan.layout.pools else None

    @property
    def rise(self) -> Counter[str]:
        """Says how far each counter rose while it was watched."""
        return self._watched[0]

    @property
    def pool_interrupts(self) -> Counter[tuple[str, int]]:
        return self._watched[1]

    @cached_property
    def _watched(self) -> tuple[Counter[str], Counter[tuple[str, int]]]:
        cpus = self.plan.layout.pool_cpus if self.plan else NO_CPUS
        counters, interrupted = self._counters(), interrupts.counts(self.host, cpus)
        time.sleep(self.seconds)
        return self._counters() - counters, interrupts.counts(self.host, cpus) - interrupted

    def _counters(self) -> Counter[str]:
        counters = usage.memory_counters(self.host)
        counters.update(usage.cpu_times(self.host))
        for state in self.deep_idle_states:
            counters["deep_idle"] += int(self.host.get(f"{state}/usage") or 0)
        return counters

    @cached_property
    def deep_idle_states(self) -> list[str]:
        """State 0 polls, and state 1 only halts."""
        folders = (f"{CPU_FOLDER}/cpu{cpu}/cpuidle" for cpu in sorted(self.machine.cpus))
        return [f"{f}/state{n}" for f in folders for n in self.host.numbered(f, "state") if n > 1]

    def read(self, path: str) -> str:
        """Notes what an ordinary user may not read."""
        try:
            return self.host.read(path)
        except PermissionError:
            self.unread.append(path)
        except OSError:
            pass
        return ""

    def assignments(self, paths: Sequence[str]) -> Iterator[tuple[str, str, str]]:
        """The file, name and value of each name=value line."""
        for path in paths:
            for name, value in re.findall(r"(?m)^[ \t]*-?([\w./]+)[ \t]*=(.*)$", self.read(path)):
                yield path, name, value.strip()
