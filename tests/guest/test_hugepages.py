"""Hugepages, where the kernel grants less than it says."""

import pytest

from .expect import pages

POOL = "/sys/devices/system/node/node{}/hugepages/hugepages-2048kB"
# Maps this many 2M pages on one node, and holds them. The flags are MAP_HUGETLB,
# MAP_POPULATE and MAP_NORESERVE.
HOLD = """numactl -m {} python3 -c 'import mmap, time
memory = mmap.mmap(-1, {} << 21, mmap.MAP_PRIVATE | 0x4C000); time.sleep(9999)'"""


def hold(server, name, node, count):
    server.service(name, HOLD.format(node, count))
    free, total = f"{POOL.format(node)}/free_hugepages", f"{POOL.format(node)}/nr_hugepages"
    server.run(
        f"timeout 60 sh -c 'until [ $(($(cat {total}) - $(cat {free}))) -ge {count} ]; do sleep 0.2; done'"
    )


@pytest.mark.sampled("bookworm")
def test_too_much_is_refused_before_any_write(server):
    server.child(
        "epyc-hpc",
        """
        [epyc_hugepages]
        per_node=55%
        node.1=16
        [giant]
        type=epyc_hugepages
        size=1GiB
        node.0=3
        [absent]
        type=epyc_hugepages
        size=16M
        node.1=1
        """,
    )
    said = server.profile("mine")
    assert "node 0: 3 x 1G and " in said and "but the node can spare" in said
    assert "node 1 has no 16M pages; it has 2M, 1G" in said
    assert server.get("pages") == pages(16, nodes="1")
    assert "the node can spare" in server.verify_errors()


@pytest.mark.sampled("trixie")
def test_a_short_grant_is_reported_with_its_count(server):
    """A 6G node has the memory for five 1G pages, but the kernel's own pages break up some."""
    server.child("epyc-hpc", "[epyc_hugepages]\nsize=1G\nnode.0=5\nkeep_free=0")
    said = server.profile("mine")
    granted = server.get("pages")["1G"]["0"]
    assert granted < 5
    for text in (said, server.verify_errors()):
        assert f"node 0: {granted} of 5 1G pages" in text and "epyc-boot" in text
    server.off()
    assert server.get("pages") == pages(0)


@pytest.mark.sampled("bookworm", "trixie-backports")
def test_pages_in_use_and_surplus_pages(server):
    server.run(f"echo 4 >{POOL.format(1)}/nr_hugepages; sysctl -q vm.nr_overcommit_hugepages=100")
    hold(server, "early", 0, 10)
    server.variables("epyc-hpc", hugepages_per_node=2)
    server.activate("epyc-hpc")
    surplus = f"cat {POOL.format(0)}/surplus_hugepages {POOL.format(1)}/surplus_hugepages"
    assert server.get("pages")["2M"] == {"0": 10, "1": 4}
    assert server.run(surplus).split() == ["8", "0"]
    server.variables("epyc-hpc", hugepages_per_node=32)
    server.activate("epyc-hpc")
    assert server.get("pages") == pages(32)
    hold(server, "late", 1, 20)
    with server.log() as log:
        server.off()
    assert log.errors == ""
    assert server.get("pages")["2M"] == {"0": 10, "1": 20}
    server.run("systemctl stop early late")
    assert server.get("pages") == pages(4, nodes="1")
