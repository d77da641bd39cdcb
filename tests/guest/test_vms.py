"""Placed VMs, under real libvirt and as a real kernel sees them from inside."""

import json
from xml.etree import ElementTree

import pytest

from tests.emulator.guest import Guest
from tests.emulator.shapes import E1000E_NIC, Shape
from tests.support import machines
from tuned_epyc.cli.main import main
from tuned_epyc.machine import cpuset


def test_placed_vms_start_under_steer_and_confine(trixie):
    """The guest has no KVM, so its VMs are emulated too, and stay paused."""
    trixie.write(
        "/root/db.xml",
        "<domain type='qemu'><name>db</name><os><type>hvm</type></os><cpu><model>qemu64</model></cpu></domain>",
    )
    for isolation, emulator, group in (
        ("steer", "0,1", "/machine.slice/"),
        ("confine", "4,5,6,7", "/epyc.slice/epyc-isolated.slice/"),
    ):
        trixie.variables(
            "epyc-virtual-host", isolation=isolation, hugepage_size="2M", hugepages_per_node=64
        )
        trixie.profile("epyc-virtual-host")
        trixie.run("""
            tuned-epyc vm --vcpus 4 --memory 128M --into /root/db.xml >/root/placed.xml
            virsh define /root/placed.xml; virsh start --paused db
        """)
        pid = int(trixie.run("cat /run/libvirt/qemu/db.pid"))
        threads = trixie.run(f"grep -l 'CPU ./' /proc/{pid}/task/*/comm | cut -d/ -f5").split()
        assert [trixie.cpus_of(thread) for thread in threads] == [[4], [5], [6], [7]]
        assert ",".join(map(str, trixie.cpus_of(pid))) == emulator
        assert group in trixie.run(f"cat /proc/{pid}/cgroup")
        assert "huge" in trixie.run(f"grep 'bind:0.*N0=64' /proc/{pid}/numa_maps")
        [second] = trixie.json("vm --vcpus 2 --memory 64M")["vms"]
        assert second["cells"] == [{"node": 1, "cpus": [12, 13], "memory": 64 << 20}]
        trixie.verify()
        if isolation == "steer":
            trixie.run("virsh destroy db; virsh undefine db")
    trixie.off()
    assert trixie.run("virsh domstate db") == "paused"
    assert [trixie.cpus_of(thread) for thread in threads] == [[4], [5], [6], [7]]


def test_a_real_time_vm_with_two_cells_runs_where_its_xml_says(trixie):
    cells = "".join(f"<cell cpus='{cpus}' memory='64' unit='MiB'/>" for cpus in ("0-1", "2-3"))
    trixie.write(
        "/root/rt.xml",
        f"""<domain type='qemu'><name>rt</name><vcpu>4</vcpu><iothreads>1</iothreads>
          <currentMemory unit='MiB'>96</currentMemory><os><type>hvm</type></os>
          <cputune><vcpusched vcpus='0-3' scheduler='fifo' priority='1'/></cputune>
          <cpu><model>qemu64</model><numa>{cells}</numa></cpu></domain>""",
    )
    trixie.variables(
        "epyc-virtual-host", isolation="confine", hugepage_size="2M", hugepages_per_node=32
    )
    trixie.profile("epyc-virtual-host")
    [beside] = trixie.json(f"vm --vcpus 2 --memory 64M --cpus os={E1000E_NIC}")["vms"]
    assert beside["cells"][0]["cpus"] == [12, 13]
    trixie.run("""
        tuned-epyc vm --into /root/rt.xml >/root/placed.xml
        virsh define /root/placed.xml; virsh start --paused rt
    """)
    placed = ElementTree.fromstring(trixie.run("cat /root/placed.xml"))
    pid = int(trixie.run("cat /run/libvirt/qemu/rt.pid"))

    def running_on(name):
        threads = trixie.run(f"grep -l '{name}' /proc/{pid}/task/*/comm | cut -d/ -f5").split()
        return [set(trixie.cpus_of(thread)) for thread in threads]

    def pinned_to(tag):
        return [cpuset.parse(pin.get("cpuset")) for pin in placed.iter(tag)]

    assert running_on("CPU ./") == pinned_to("vcpupin")
    assert running_on("IO iothread") == pinned_to("iothreadpin") == [set(trixie.cpus_of(pid))]
    assert pinned_to("emulatorpin")[0].isdisjoint(cpuset.union(pinned_to("vcpupin")))
    assert [node.get("nodeset") for node in placed.iter("memnode")] == ["0", "1"]
    for node in (0, 1):
        assert "huge" in trixie.run(f"grep 'bind:{node}.*N{node}=32' /proc/{pid}/numa_maps")
    trixie.verify()
    trixie.run("virsh dumpxml --inactive rt >/root/again.xml; virsh destroy rt")
    assert trixie.json("vm --into /root/again.xml 2>/dev/null")["vms"][0]["changes"] == []


@pytest.mark.sampled("bookworm")
def test_a_guest_sees_the_l3s_and_nodes_that_it_sits_on(release, tmp_path, capsys):
    """Three cores of each L3 leave gaps in the APIC ids."""
    host = machines.epyc(l3s=2, cores=3)
    words = ["--vcpus", "24", "--memory", "2G", "--cpus", "all", "--json", "--machine"]
    assert main(["vm", *words, str(machines.write_tree(host, tmp_path))]) == 0
    placed = ElementTree.fromstring(json.loads(capsys.readouterr().out)["vms"][0]["xml"])
    smp = ",".join(f"{name}={n}" for name, n in placed.find("cpu/topology").attrib.items())
    cells = tuple((c.get("cpus"), int(c.get("memory")) >> 10) for c in placed.iter("cell"))
    host_cpu = [int(pin.get("cpuset")) for pin in placed.iter("vcpupin")]
    with Guest(release, Shape("placed", f"24,{smp}", cells)) as guest:

        def seen_on_host(path):
            lists = guest.run(f"cat /sys/devices/system/{path}").split()
            return {frozenset(host_cpu[vcpu] for vcpu in cpuset.parse(own)) for own in lists}

        assert seen_on_host("cpu/cpu*/cache/index3/shared_cpu_list") == set(host.l3s)
        assert seen_on_host("cpu/cpu*/topology/thread_siblings_list") == set(host.cores)
        assert seen_on_host("node/node*/cpulist") == {node.cpus for node in host.nodes}


def test_a_vm_starts_where_machine_slice_is_in_a_pool(trixie):
    trixie.write(
        "/root/db.xml", "<domain type='qemu'><name>db</name><os><type>hvm</type></os></domain>"
    )
    lines = "isolation=steer\npool.vms=l3:1\nunits.vms=?machine.slice\npool.other=l3:3"
    trixie.child("epyc-virtual-host", f"[epyc_partition]\n{lines}")
    trixie.activate("mine")
    for flag, cpus, group in (
        ("", [4, 5], "/machine.slice/"),
        ("--cpus pool:other", [12, 13], "/epyc.slice/epyc-other.slice/"),
    ):
        trixie.run(f"""
            tuned-epyc vm --vcpus 2 --memory 64M --into /root/db.xml {flag} >/root/placed.xml
            virsh create --paused /root/placed.xml
        """)
        pid = int(trixie.run("cat /run/libvirt/qemu/db.pid"))
        assert trixie.cpus_of(pid) == cpus and trixie.cgroup_of(pid).startswith(group)
        trixie.verify(when_applied=True)
        trixie.run("virsh destroy db")
