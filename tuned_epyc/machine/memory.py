"""Each node's memory and hugepage pools, from sysfs."""

from __future__ import annotations

import re

from tuned_epyc.machine.tree import NODE_FOLDER, Tree


def meminfo(tree: Tree, node: int) -> dict[str, int]:
    """Sizes in bytes. A kernel without NUMA has only the global file."""
    path = f"{NODE_FOLDER}/node{node}/meminfo" if tree.exists(NODE_FOLDER) else "/proc/meminfo"
    return _sizes(tree.get(path))


def default_page_size(tree: Tree) -> int:
    return _sizes(tree.get("/proc/meminfo")).get("Hugepagesize", 0)


def _sizes(text: str) -> dict[str, int]:
    return {name: int(kib) << 10 for name, kib in re.findall(r"(\S+): +(\d+) kB", text)}


def pool_folder(node: int, size: int) -> str:
    return f"{NODE_FOLDER}/node{node}/hugepages/hugepages-{size >> 10}kB"


def host_pool_folder(size: int) -> str:
    return f"/sys/kernel/mm/hugepages/hugepages-{size >> 10}kB"


def page_sizes(tree: Tree, node: int) -> list[int]:
    names = " ".join(tree.entries(f"{NODE_FOLDER}/node{node}/hugepages"))
    return sorted(int(kib) << 10 for kib in re.findall(r"hugepages-(\d+)kB", names))


def pool_count(tree: Tree, node: int, size: int, kind: str) -> int:
    return int(tree.get(f"{pool_folder(node, size)}/{kind}_hugepages") or 0)


def persistent_pages(tree: Tree, node: int, size: int) -> int:
    """nr_hugepages also counts surplus pages, which go when their user lets go."""
    return pool_count(tree, node, size, "nr") - pool_count(tree, node, size, "surplus")


def used_pages(tree: Tree, node: int, size: int) -> int:
    return pool_count(tree, node, size, "nr") - pool_count(tree, node, size, "free")


def promised_pages(tree: Tree, size: int) -> int:
    """Gives the pages that programs have mapped, and that still count as free."""
    return int(tree.get(f"{host_pool_folder(size)}/resv_hugepages") or 0)


def available(tree: Tree) -> dict[int, int]:
    """Gives the bytes that each node could give up without swapping or the OOM killer."""
    watermarks: dict[int, int] = {}
    for zone in tree.get("/proc/zoneinfo").split("Node ")[1:]:
        if match := re.search(r"\n +high +(\d+)", zone):
            node = int(zone.partition(",")[0])
            watermarks[node] = watermarks.get(node, 0) + int(match[1]) * 4096
    found = {}
    for node in tree.numbered(NODE_FOLDER, "node"):
        info = meminfo(tree, node)
        cache = info.get("Active(file)", 0) + info.get("Inactive(file)", 0)
        reclaimable = cache + info.get("SReclaimable", 0) // 2
        found[node] = max(0, info.get("MemFree", 0) + reclaimable - watermarks.get(node, 0))
    return found
