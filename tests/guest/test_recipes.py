"""The recipes of the manual, run as written."""

import re

from tests.emulator.guest import saved_boot
from tests.emulator.server import PACKAGE
from tests.emulator.shapes import E1000E_NIC
from tests.support.docs import recipe

from .expect import HOUSEKEEPING, e1000e_queues, is_spread, pages


def test_an_hpc_node(trixie):
    libgomp = "OMP_DISPLAY_ENV=true python3 -c 'import ctypes; ctypes.CDLL(\"libgomp.so.1\")'"
    output = trixie.run(recipe("An HPC node") + libgomp)
    assert re.search("NodeName=guest CPUs=16 .* CpuSpecList=0-1,8-9", output)
    assert "OMP_PLACES = '{2:2},{4:4},{10:2},{12:4}'" in output


def test_a_kvm_host(trixie):
    domain = "<name>db</name><vcpu>4</vcpu><memory unit='G'>1</memory><os><type>hvm</type></os><cpu><model>qemu64</model></cpu>"
    trixie.write("/root/old.xml", f"<domain type='qemu'>{domain}</domain>")
    trixie.run("cd /root; virsh define old.xml\n" + recipe("A KVM host with 1G pages"))
    assert trixie.get("pages") == pages(1, "1G")
    assert "N0=1 kernelpagesize_kB=1048576" in trixie.run(
        "cat /proc/$(cat /run/libvirt/qemu/db.pid)/numa_maps"
    )
    trixie.run("virsh autostart db; systemctl enable libvirtd")
    assert "libvirt-" not in trixie.attempt("tuned-epyc doctor").output
    trixie.run("rm -r /etc/systemd/system/libvirtd.service.d; systemctl daemon-reload")
    assert "libvirt-order: at a boot, db may start" in trixie.attempt("tuned-epyc doctor").output
    trixie.run("echo epyc_isolation=confine >>/etc/tuned/epyc-virtual-host-variables.conf")
    assert "unapplied" in [finding["id"] for finding in trixie.json("doctor")["findings"]]
    assert "(VMs and containers: db)" in trixie.profile("epyc-virtual-host")
    assert "libvirt-confined: the VM db" in trixie.attempt("tuned-epyc doctor").output


def test_a_service_beside_its_nic(trixie):
    trixie.run(f"ip link set {E1000E_NIC} down; ip link set {E1000E_NIC} name eth0 up")
    trixie.write("/etc/systemd/system/feed.service", "[Service]\nExecStart=sleep infinity\n")
    trixie.run(recipe("A latency-critical service beside its NIC"))
    assert trixie.cpus_of(trixie.run("systemctl show --value -p MainPID feed")) == [12, 13, 14, 15]
    assert is_spread(e1000e_queues(trixie.get("irqs"), "eth0"), [12, 13, 14, 15])
    assert trixie.get("system_cpus") == HOUSEKEEPING


def test_stock_cpu_partitioning_by_shape(trixie):
    trixie.run(recipe("Stock cpu-partitioning, by shape"))
    assert trixie.cpus_of(1) == HOUSEKEEPING
    assert "nohz_full=4-7,12-15" in trixie.run("cat /etc/tuned/bootcmdline")


def test_the_playbook_changes_nothing_the_second_time(boot):
    server = boot("trixie", saved=saved_boot("trixie"))
    server.write("/root/playbook.yml", recipe("A fleet, with Ansible", "yaml"))
    play = f"LC_ALL=C.UTF-8 ansible-playbook -i guest, -c local -e package={server.upload(PACKAGE)} /root/playbook.yml"
    assert re.search("changed=4 .* failed=0", server.run(play))
    assert server.get("pages") == pages(64)
    assert re.search("changed=0 .* failed=0", server.run(play))
