"""The kernel arguments for what only a boot can give."""

from __future__ import annotations

from tuned_epyc.errors import FitError
from tuned_epyc.machine.cpuset import pack
from tuned_epyc.policy.draft import Draft
from tuned_epyc.policy.settings import BootArguments
from tuned_epyc.policy.values import format_size

# GRUB keeps them in its environment block, which has 1,024 bytes for everything.
MAX_LENGTH = 800
_FOR_POOLS = (
    "skew_tick=1",  # CPUs that tick in step wait for each other's locks.
    "tsc=nowatchdog",  # The clocksource watchdog visits each CPU in turn.
    "rcupdate.rcu_normal_after_boot=1",  # An expedited grace period interrupts every busy CPU.
    "rcutree.nohz_full_patience_delay=1000",  # RCU waits this many ms before it wakes a pool CPU.
)


def plan(draft: Draft) -> None:
    if not draft.boot_section:
        return
    words = []
    if pools := pack(draft.layout.pool_cpus):
        words += [f"nohz_full={pools}", f"rcu_nocbs={pools}", f"isolcpus=managed_irq,{pools}"]
        if not draft.facts.has_nohz_full:
            draft.note(draft.boot_section, "this kernel is built without nohz_full, so pools tick")
    for size in sorted({size for _, size in draft.boot_pages}, reverse=True):
        if amount := _pages(draft, draft.boot_section, size):
            words += [f"hugepagesz={format_size(size)}", f"hugepages={amount}"]
    length = len(" ".join(words))
    if length > MAX_LENGTH:
        message = (
            f"the kernel arguments have {length} characters, past the {MAX_LENGTH} that a boot "
            "loader holds; choose housekeeping CPUs that form fewer ranges, such as auto-l3"
        )
        draft.problem(draft.boot_section, FitError(message), line="boot")
    elif words:
        extras = [f"irqaffinity={pack(draft.layout.housekeeping)}", *_FOR_POOLS] if pools else []
        for word in extras:
            if len(" ".join([*words, word])) <= MAX_LENGTH:
                words.append(word)
            else:
                name = word.partition("=")[0]
                draft.note(draft.boot_section, f"the boot loader has no room for {name}=")
        reason = "only a boot can give these"
        draft.settings.append(BootArguments(draft.boot_section, reason, tuple(words)))


def _pages(draft: Draft, section: str, size: int) -> str:
    nodes = [node.id for node in draft.machine.nodes if node.has_memory]
    counts = {node: draft.boot_pages.get((node, size), 0) for node in nodes}
    if draft.facts.has_per_node_boot_pages:
        return ",".join(f"{node}:{count}" for node, count in counts.items() if count)
    total = min(counts.values()) * len(nodes)
    if total < (wanted := sum(counts.values())):
        draft.note(
            section,
            f"a boot reserves only {total} of the {wanted} {format_size(size)} pages, "
            "since a kernel before 5.16 gives each node the same; the rest is tried later",
        )
    return str(total or "")
