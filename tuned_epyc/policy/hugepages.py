"""epyc_hugepages: how many pages each node holds, within what it can spare."""

from __future__ import annotations

import re
from collections.abc import Container, Sequence
from dataclasses import replace

from tuned_epyc.errors import ConflictError, FitError, InputError, some
from tuned_epyc.machine import cpuset
from tuned_epyc.machine.model import Machine, Node
from tuned_epyc.policy import selectors, values
from tuned_epyc.policy.draft import Draft
from tuned_epyc.policy.options import Option, Options
from tuned_epyc.policy.plan import Plan
from tuned_epyc.policy.selectors import Selector
from tuned_epyc.policy.settings import Hugepages
from tuned_epyc.policy.values import Amount, format_size

LEAST_KEPT_FREE = 256 << 20
_SHIFT = 512 << 20  # The kernel lands on another node at each boot, with its initrd.


def _parse_nodes(text: str) -> str | Selector:
    """A list stays text until the machine gives its N."""
    if not re.fullmatch("[0-9nN:/, -]+", text):
        return selectors.parse(text)
    numbers = re.sub(" ?- ?", "-", text).replace(" ", ",")
    if not cpuset.parse(numbers):
        raise InputError("write node numbers, such as 0-1, or a selector")
    return numbers


def _parse_keep_free(text: str) -> Amount:
    return Amount() if text == "0" else values.memory_amount(text)


SIZE = Option("size", values.page_size, "2M", "The page size, such as 2M or 1G")
PER_NODE = Option("per_node", values.page_amount, "", "Pages (16), a size (16G) or a share (80%)")
NODES = Option("nodes", _parse_nodes, "all", "Node numbers, or a selector")
NODE = Option("node.N", values.page_amount, "", "Overrides per_node on node N", values.whole_number)
KEEP_FREE = Option(
    "keep_free", _parse_keep_free, "5%", "Stays available on each node; 256M at least"
)
OPTIONS = (SIZE, PER_NODE, NODES, NODE, KEEP_FREE)


def kept_free(memory: int, amount: Amount | None = None) -> int:
    return max(LEAST_KEPT_FREE, (amount or KEEP_FREE.parse(KEEP_FREE.default)).in_bytes(memory))


def reserved(machine: Machine, plan: Plan | None) -> dict[tuple[int, int], int]:
    """Gives the bytes in hugepages by node and page size, once the plan is applied."""
    counts = {(node.id, size): n for node in machine.nodes for size, n in node.hugepages.items()}
    counts.update({(p.node, p.size): p.count for p in (plan.of(Hugepages) if plan else ())})
    return {(node, size): count * size for (node, size), count in counts.items() if count}


def plan(draft: Draft, sections: Sequence[Options]) -> None:
    wanted: dict[str, Hugepages] = {}
    owners = {pool.section for pool in draft.previous.of(Hugepages)}
    for options in sorted(sections, key=lambda options: options.section not in owners):
        with draft.reporting(options.section):
            for node, amount in _amounts(draft, options).items():
                with draft.reporting(options.section):
                    pool = _pool(options, _with_settled_size(draft, node), amount)
                    if (owner := wanted.setdefault(pool.key, pool)) is not pool:
                        raise ConflictError(
                            f"[{owner.section}] sets the {pool.label} too; keep one"
                        )
    asked = [*wanted.values(), *_held_back(draft, wanted.keys())]
    planned = _node_by_node(draft, asked)
    # Only now is it known whether the node that a section moves to has room.
    if held := _held_back(draft, {pool.key for pool in (*asked, *planned)}):
        planned = _node_by_node(draft, [*asked, *held])
    draft.settings += planned


def _node_by_node(draft: Draft, pools: Sequence[Hugepages]) -> list[Hugepages]:
    by_node: dict[int, list[Hugepages]] = {}
    for pool in pools:
        by_node.setdefault(pool.node, []).append(pool)
    nodes = (draft.machine.node_by_id[number] for number in sorted(by_node))
    return [pool for node in nodes for pool in _within_headroom(draft, node, by_node[node.id])]


def _held_back(draft: Draft, replaced: Container[str]) -> list[Hugepages]:
    """Released pages may never come back, so a section with a problem releases none."""
    unmet, nodes = {problem.section for problem in draft.problems}, draft.machine.node_by_id
    earlier = (pool for pool in draft.previous.of(Hugepages) if pool.key not in replaced)
    return [pool for pool in earlier if pool.section in unmet and pool.node in nodes]


def _amounts(draft: Draft, options: Options) -> dict[int, Amount]:
    machine = draft.machine
    per_node = options.get(PER_NODE)
    named: dict[int, Amount | None] = {}
    amounts = {}
    if per_node is not None:
        nodes = options[NODES]
        if isinstance(nodes, Selector):
            cpus = draft.select("nodes", nodes)
            held = _nodes_of_offline_cpus(draft, options.section, nodes)
            chosen = (n for n in machine.nodes if n.cpus & cpus or n.id in held)
            amounts = {node.id: per_node for node in chosen if node.has_memory}
            if not amounts:
                raise FitError(f"nodes: no node of {nodes.text} has memory; name other nodes")
        else:
            named = dict.fromkeys(cpuset.parse(nodes, max(machine.node_by_id)), per_node)
            if not named:
                raise FitError(f"nodes: {nodes} names none of {some(machine.node_by_id)}")
    named.update({int(member): options.get(NODE, member) for member in options.members(NODE)})
    usable = frozenset(node.id for node in machine.nodes if node.has_memory)
    if lacking := frozenset(named) - usable:
        message = f"node {cpuset.pack(lacking)} has no memory here; nodes {cpuset.pack(usable)} do"
        draft.problem(options.section, FitError(message))
    merged = {**amounts, **named}
    return {node: amount for node, amount in merged.items() if amount and node in usable}


def _nodes_of_offline_cpus(draft: Draft, section: str, selector: Selector) -> set[int]:
    """A selector sees only online CPUs, and a node must keep its pages without them."""
    has_pool_moved = selector.uses("role") and draft.layout.pools != draft.previous.layout.pools
    if not draft.facts.offline_cpus or section not in draft.unedited or has_pool_moved:
        return set()
    return {pool.node for pool in draft.previous.of(Hugepages) if pool.section == section}


def _with_settled_size(draft: Draft, number: int) -> Node:
    """A node's size shifts a little from boot to boot, and a share of it must not."""
    node = draft.machine.node_by_id[number]
    for pool in draft.previous.of(Hugepages):
        if pool.node == number and node.memory and abs(pool.node_memory - node.memory) <= _SHIFT:
            return node._replace(memory=pool.node_memory or node.memory)
    return node


def _pool(options: Options, node: Node, amount: Amount) -> Hugepages:
    size = options[SIZE]
    if node.memory is None:
        raise FitError(f"node {node.id}: the size of its memory is not known")
    if size not in node.hugepages:
        sizes = some(map(format_size, sorted(node.hugepages)))
        raise FitError(f"size: node {node.id} has no {format_size(size)} pages; it has {sizes}")
    asked = amount.in_bytes(node.memory, size)
    if 0 < asked < size:
        raise FitError(
            f"node {node.id}: {format_size(asked)} is less than one {format_size(size)} page"
        )
    keep_free = kept_free(node.memory, options[KEEP_FREE])
    reason = f"{format_size(asked // size * size)} of the node's {format_size(node.memory)}"
    return Hugepages(options.section, reason, node.id, size, asked // size, keep_free, node.memory)


def _within_headroom(draft: Draft, node: Node, pools: list[Hugepages]) -> list[Hugepages]:
    """A node grows by all that its sections ask for, over all sizes, or not at all."""
    now, total = node.hugepages, node.memory or 0
    held = {size: draft.facts.original_pages.get((node.id, size)) for size in now}
    originals = {size: now[size] if count is None else count for size, count in held.items()}
    targets = {**originals, **{p.size: max(p.count, originals[p.size]) for p in pools}}
    keep_free = max(pool.keep_free for pool in pools)

    in_pools = sum(size * count for size, count in now.items())
    growth = sum(size * count for size, count in targets.items()) - in_pools
    # Pages that were in use at an earlier rollback are surplus, and return at no cost.
    for size, count in targets.items():
        surplus = draft.facts.surplus_pages.get((node.id, size), 0)
        growth -= size * min(surplus, max(0, count - now[size]))
    spare = max(0, draft.facts.page_room.get(node.id, total) - in_pools - keep_free)
    # A boot frees what is in use now, but not what the OS itself needs. With the running OS as
    # the only measure of that, boot arguments are held to the same headroom.
    if growth <= spare:
        draft.boot_pages.update({(node.id, pool.size): pool.count for pool in pools})
        return [replace(pool, count=targets[pool.size], keep_free=keep_free) for pool in pools]
    asked = " and ".join(f"{pool.count} x {format_size(pool.size)}" for pool in pools)
    message = (
        f"node {node.id}: {asked} needs {format_size(growth)} more, but the node can spare "
        f"{format_size(spare)} and keep {format_size(keep_free)} free; ask for less"
    )
    for section in dict.fromkeys(pool.section for pool in pools):
        draft.problem(section, FitError(message))
    kept = [
        replace(pool, count=min(targets[pool.size], now[pool.size]), reason="held before")
        for pool in pools
        if now[pool.size]
    ]
    # The refused pages were to replace these.
    sizes = {pool.size for pool in pools}
    kept += [p for p in draft.previous.of(Hugepages) if p.node == node.id and p.size not in sizes]
    draft.boot_pages.update({(node.id, pool.size): pool.count for pool in kept})
    return kept
