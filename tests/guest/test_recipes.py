"""The recipes of the manual, run as written."""

import re

import pytest

from tests.emulator.guest import saved_boot
from tests.emulator.server import PACKAGE
from tests.emulator.shapes import E1000E_NIC
from tests.support.docs import recipe

from .expect import ALL, HOUSEKEEPING, cpus, e1000e_queues, is_spread, pages


def follow(server, heading):
    """As the top of the page says, older releases have another directory for profiles."""
    folder = "/etc/tuned/profiles/" if server.release.startswith("trixie") else "/etc/tuned/"
    return server.run(recipe(heading).replace("/etc/tuned/profiles/", folder))


@pytest.mark.sampled("trixie")
def test_a_shared_database_host(programs):
    server = programs
    server.run(f"ip link set {E1000E_NIC} down; ip link set {E1000E_NIC} name eth0 up")
    server.install_service("feed")
    server.install_service("reports", "sh -c 'while :; do :; done'")
    server.run("tar -ch -C / bin/busybox | podman import -q - app")
    server.run("podman create --name web --network none app /bin/busybox sleep 9999")
    server.run("systemctl start postgresql")
    shown = follow(server, "A shared database host")
    pools = {name: cpus(text) for name, text in server.json("status")["pools"].items()}
    database = int(server.run("head -1 /var/lib/postgresql/*/main/postmaster.pid"))
    web = server.run("podman inspect -f '{{.State.Pid}}' web")
    found = map(
        server.cpus_of, (database, server.main_pid("feed"), web, server.main_pid("reports"))
    )
    assert [*found] == [pools[name] for name in ("db", "feed", "boxes", "batch")]
    assert {cpu // 8 for cpu in pools["db"]} == {0, 1} and min(pools["feed"]) >= 8
    assert server.run("runuser -u postgres -- psql -Atc 'select 6 * 7' 2>/dev/null") == "42"
    assert " huge " in server.run(f"cat /proc/{database}/numa_maps")
    assert is_spread(e1000e_queues(server.get("irqs"), "eth0"), pools["feed"])
    batch = "/sys/fs/cgroup/epyc.slice/epyc-batch.slice"
    assert server.run(f"cat {batch}/cpu.max {batch}/memory.max").split() == [
        "50000",
        "100000",
        str(1 << 30),
    ]
    assert re.search(r"pool:boxes.*\n  container libpod-", shown) and "misplaced" not in shown

    server.run("podman run -d --cpuset-cpus 0-1 --network none app /bin/busybox sleep 9999")
    assert "container-cpus" in server.attempt("tuned-epyc doctor").output
    server.off()
    assert [*map(server.cpus_of, (database, web))] == [ALL, ALL]


@pytest.mark.sampled("trixie")
def test_a_dpdk_poller(programs):
    server = programs
    follow(server, "A DPDK poller")
    forwarding = "journalctl -u testpmd | grep 'RX-packets: [1-9]' >/dev/null"
    server.run(
        f'timeout 120 sh -c "until {forwarding}; do sleep 2; done" || journalctl -u testpmd | tail -30 >/dev/stderr; {forwarding}'
    )

    def placed():
        # DPDK 20 does not name its helper threads, which it pins to the rest of housekeeping.
        threads = (pair for pair in server.get("threads").items() if pair[1] != HOUSEKEEPING[1:])
        return sorted(
            on for name, on in threads if re.match("dpdk-(testpmd|worker)|(lcore|rte)-worker", name)
        )

    server.verify()
    assert placed() == [[0], [4]] and server.cpus_of(1) == HOUSEKEEPING
    assert "pinned here: testpmd.service on 4" in server.run("tuned-epyc ps")
    server.off()
    assert placed() == [[0], [4]] and server.cpus_of(1) == ALL


@pytest.mark.sampled("trixie")
def test_moving_from_cpu_partitioning(server):
    lines = "isolated_cores=4-7,12-15\nno_balance_cores=14-15\n"
    server.write("/etc/tuned/cpu-partitioning-variables.conf", lines)
    server.profile("cpu-partitioning")
    poller = server.pin("poller", "5")
    said = follow(server, "Moving from cpu-partitioning")
    assert server.cpus_of(1) == HOUSEKEEPING
    if not server.release.startswith("trixie"):
        assert "balance.pinned=off: it needs Linux" in said
        return
    assert server.cpus_of(poller) == [5]
    server.cold_boot(server.run(". /etc/tuned/bootcmdline; echo $TUNED_BOOT_CMDLINE"))
    server.verify()
    assert server.run("cat /sys/devices/system/cpu/nohz_full") == "4-7,12-15"
    assert server.get("partitions") == {"epyc-pinned.slice": "isolated"}
    assert server.cpus_of(server.service("new")) == HOUSEKEEPING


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
