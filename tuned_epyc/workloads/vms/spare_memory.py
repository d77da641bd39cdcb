"""Works out how much memory of each page size each node has left for VMs."""

from __future__ import annotations

from collections.abc import Sequence

from tuned_epyc.machine.model import Machine
from tuned_epyc.policy import hugepages
from tuned_epyc.workloads.vms.model import ORDINARY, Claim, Memory

UNKNOWN = 1 << 60


def after_claims(
    machine: Machine, reserved: Memory, unused: Memory | None, claims: Sequence[Claim]
) -> dict[tuple[int, int], int]:
    """reserved is the hugepage pools, and unused what no process holds of them, where known."""
    totals = dict(reserved)
    for node in machine.nodes:
        memory = UNKNOWN if node.memory is None else node.memory
        pools = sum(amount for (owner, _), amount in reserved.items() if owner == node.id)
        totals[node.id, ORDINARY] = max(0, memory - pools - hugepages.kept_free(memory))
    spare = _less(totals, claims)
    for pool, amount in _less(unused or {}, [c for c in claims if not c.is_running]).items():
        spare[pool] = min(spare.get(pool, 0), amount)
    return spare


def _less(memory: Memory, claims: Sequence[Claim]) -> dict[tuple[int, int], int]:
    """Memory that is bound to the fewest nodes goes first. Unbound memory may be on any."""
    left, sizes = dict(memory), {size for _, size in memory}
    # Of two claims of one domain on the same pools, the larger counts.
    ascending = sorted(claims, key=lambda claim: sum(bank.amount for bank in claim.banks))
    distinct = {(c.name, *((b.page_size, b.nodes) for b in c.banks)): c.banks for c in ascending}
    banks = (bank for own in distinct.values() for bank in own)
    for amount, page_size, nodes in sorted(banks, key=lambda bank: len(bank.nodes) or UNKNOWN):
        size = page_size or ORDINARY
        if size not in sizes and ORDINARY in sizes:
            size = ORDINARY  # Its pages have yet to be reserved, and will come out of this.
        pools = [pool for pool in left if pool[1] == size and (pool[0] in nodes or not nodes)]
        for pool, share in zip(pools, even_shares(amount, [left[pool] for pool in pools])):
            left[pool] -= share
    return left


def even_shares(amount: int, limits: Sequence[int]) -> list[int]:
    """They are as equal as the limits allow."""
    shares = [0] * len(limits)
    for done, index in enumerate(sorted(range(len(limits)), key=limits.__getitem__)):
        shares[index] = min(limits[index], amount // (len(limits) - done))
        amount -= shares[index]
    return shares
