"""What differs from kernel to kernel, and from boot to boot."""

import pytest

from tests.support import machines
from tests.support.machines import G, M
from tests.support.planning import failures, plan, start
from tuned_epyc.host import kernel
from tuned_epyc.policy.settings import BootArguments


@pytest.mark.parametrize(
    ("release", "has"),
    [
        ("5.10.0-32-amd64", (False, False, False)),
        ("5.14.0-162.6.1.el9_1.x86_64", (False, False, False)),
        ("5.14.0-179.el9.x86_64", (True, False, False)),
        ("5.14.0-284.11.1.rt14.296.el9_2.x86_64", (True, True, False)),
        ("5.15.0-200-generic", (False, False, False)),
        ("6.1.0-50-amd64", (True, True, False)),
        ("6.5.0-1-amd64", (True, True, True)),
    ],
)
def test_what_a_release_has(host, release, has):
    host.put({"/proc/sys/kernel/osrelease": release})
    probes = kernel.has_per_node_boot_pages, kernel.has_safe_partitions, kernel.keeps_pins
    assert tuple(probe(host) for probe in probes) == has
    host.put({"/sys/fs/cgroup/cpuset.cpus.isolated": ""})
    assert kernel.has_safe_partitions(host) and kernel.keeps_pins(host)


@pytest.mark.parametrize(("choice", "passes"), [("", True), ("epyc_numa_balancing=on", False)])
def test_a_kernel_without_numa_balancing(host, daemon, etc, choice, passes):
    host.remove("/proc/sys/kernel/numa_balancing")
    (etc / "epyc-throughput-variables.conf").write_text(choice)
    daemon.switch("epyc-throughput")
    assert (daemon.verify(), not daemon.said) == (passes, passes)


@pytest.mark.parametrize(("shift", "is_same"), [(-50 * M, True), (50 * M, True), (-16 * G, False)])
def test_a_share_of_a_node_gives_the_same_arguments_at_each_boot(shift, is_same):
    text = "[epyc_partition]\nboot=on\n[epyc_hugepages]\nper_node=50%"
    first = plan(text, machines.epyc())
    second = plan(text, machines.epyc(memory=64 * G + shift), first)
    assert (second.of(BootArguments) == first.of(BootArguments)) == is_same


@pytest.mark.parametrize(
    ("earlier", "holds"),
    [
        ("hugepagesz=1G hugepages=9", True),
        ("default_hugepagesz=2M", True),
        ("hugepagesz=2M hugepages=0:4", True),
        ("default_hugepagesz=1G hugepages=9", True),
        ("hugepagesz=2M hugepages=9", False),
        ("hugepagesz=2048k", False),
        ("default_hugepagesz=2M hugepages=9", False),
        ("hugepages=9", False),
    ],
)
def test_an_earlier_argument_of_the_same_size_voids_ours(host, earlier, holds):
    host.put({"/proc/cmdline": f"{earlier} hugepagesz=2M hugepages=0:4"})
    said = failures(start(host, "[epyc_partition]\nboot=on\n[epyc_hugepages]\nnode.0=4"))
    assert ["remove any other hugepagesz=" in text for text in said] == ([] if holds else [True])
