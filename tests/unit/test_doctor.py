import json

import pytest

from tests.support import machines
from tests.support.machines import G
from tuned_epyc.cli.main import main
from tuned_epyc.observe.doctor import exam

CPU0 = "/sys/devices/system/cpu/cpu0"
DOMAIN = "<domain><name>db</name><cputune><vcpupin vcpu='0' cpuset='0-3,^2'/></cputune></domain>"
KUBELET = 'cpuManagerPolicy: static\nreservedSystemCPUs: "{}"'
BIG_PROCESS = {"/proc/101/status": "VmRSS:\t 1048576 kB"}
MAPS = "7f00 {} anon=262144 N{}=262144 kernelpagesize_kB=4"


@pytest.fixture
def examine(daemon, capsys, monkeypatch):
    def run(host, profile="epyc-virtual-host", later=None, text=False):
        daemon.switch(profile)
        monkeypatch.setattr(exam.time, "sleep", lambda _: host.put(later or {}))
        host.changes.clear()
        status = main(["doctor", *([] if text else ["--json"])])
        output = capsys.readouterr().out
        assert status == ("remedy" in output)
        assert host.changes == []
        return output if text else [finding["id"] for finding in json.loads(output)["findings"]]

    return run


@pytest.mark.parametrize(
    ("files", "found"),
    [
        ({}, []),
        ({"/proc/77/comm": "numad"}, ["numad"]),
        ({"/proc/77/comm": "tuned-ppd"}, ["tuned-ppd"]),
        ({"/etc/sysctl.d/a.conf": " kernel/numa_balancing = 0"}, ["sysctl"]),
        ({"/etc/sysctl.d/a.conf": "kernel.numa_balancing=3 # on\n#vm.zone_reclaim_mode=1"}, []),
        ({"/usr/lib/sysctl.d/a.conf": "vm.zone_reclaim_mode=1", "/etc/sysctl.d/a.conf": ""}, []),
        ({"/etc/systemd/network/10-nic.link": "[Link]\nIRQAffinityPolicy=spread"}, ["link-irq"]),
        ({"/sys/devices/system/cpu/isolated": "2-3"}, ["isolcpus"]),
        ({"/etc/libvirt/qemu/db.xml": DOMAIN}, ["libvirt-overlap"]),
        ({"/var/lib/kubelet/config.yaml": KUBELET.format("0,8")}, ["kubelet-overlap"]),
        ({"/var/lib/kubelet/config.yaml": KUBELET.format("0,4,8,12")}, []),
        ({"/proc/xen/capabilities": "control_d"}, ["xen-dom0"]),
        ({f"{CPU0}/cpufreq/scaling_governor": "powersave"}, ["governor"]),
        ({f"{CPU0}/cpufreq/scaling_governor": "performance"}, []),
        ({f"{CPU0}/cpuidle/state2/disable": 1}, ["no-idle"]),
        ({"/proc/cmdline": "idle=poll iommu=pt"}, ["no-idle", "sev-snp"]),
        ({**BIG_PROCESS, "/proc/101/numa_maps": MAPS.format("default", 1)}, ["far-memory"]),
        ({**BIG_PROCESS, "/proc/101/numa_maps": MAPS.format("default", 0)}, []),
        ({**BIG_PROCESS, "/proc/101/numa_maps": MAPS.format("interleave:1", 1)}, []),
    ],
)
def test_findings(host, examine, files, found):
    host.put(files)
    assert examine(host) == found


@pytest.mark.parametrize(
    ("later", "found"),
    [
        ({}, []),
        ({"/proc/vmstat": "numa_miss 9000\npgscan_direct 9000"}, ["numa-miss", "direct-reclaim"]),
        ({f"{CPU0}/cpuidle/state2/usage": 15}, ["deep-idle"]),
    ],
)
def test_only_rising_counters_count(host, examine, later, found):
    host.put(
        {"/proc/vmstat": "numa_miss 5000\npgscan_direct 5000", f"{CPU0}/cpuidle/state2/usage": 5}
    )
    assert examine(host, "epyc-latency", later) == found


def one_node():
    machine = machines.epyc()
    return machine._replace(nodes=(machine.nodes[0]._replace(cpus=machine.cpus),))


@pytest.mark.parametrize(
    ("name", "machine"),
    [
        ("healthy", machines.epyc(2, 4)),
        ("numa-off", one_node()),
        (
            "uneven",
            machines.with_nodes(machines.epyc(2, 2), {1: {"memory": 0}, 2: {"memory": 32 * G}}),
        ),
        ("invented-l3", machines.epyc(1, 1, 1, 12)),
    ],
)
def test_platforms(make_host, examine, golden, name, machine):
    host = make_host(machine)
    host.put({"/proc/cpuinfo": host.read("/proc/cpuinfo") + "\nflags\t: fpu hypervisor"})
    golden(f"doctor-{name}", examine(host, text=True))


@pytest.mark.parametrize(
    ("edit", "found"),
    [
        ("# nothing", []),
        ("epyc_isolation=steer", ["unapplied"]),
        ("epyc_housekeeping=numa:7", ["unapplied"]),
        ("epyc_ksm=maybe", ["refused"]),
    ],
)
def test_an_edit_that_was_not_applied(daemon, host, etc, command, monkeypatch, edit, found):
    monkeypatch.setattr("os.geteuid", lambda: 0)
    monkeypatch.setattr(exam.time, "sleep", lambda _: None)
    daemon.switch("epyc-throughput")
    (etc / "epyc-throughput-variables.conf").write_text(edit)
    report = json.loads(command("doctor", "--json", status=len(found)))
    assert [finding["id"] for finding in report["findings"]] == found


def test_a_slice_that_is_no_pool(host, examine, daemon):
    daemon.switch("epyc-virtual-host")
    host.start_service(200, "typo", "epyc-bd.slice")
    assert examine(host) == ["stray-slice"]


@pytest.mark.parametrize(
    ("housekeeping", "pools", "found"),
    [
        ("95 0 0 5 0 0 0", "10 0 0 90 0 0 0", ["housekeeping-busy"]),
        ("95 0 0 5 0 0 0", "99 0 0 1 0 0 0", []),
        ("0 0 0 20 0 10 70", "99 0 0 1 0 0 0", ["housekeeping-busy"]),
        ("50 0 0 40 0 0 10", "0 0 0 99 0 0 0", []),
    ],
)
def test_saturated_housekeeping(host, examine, housekeeping, pools, found):
    stat = "\n".join(f"cpu{n} {pools if n % 4 else housekeeping}" for n in range(16))
    assert examine(host, later={"/proc/stat": stat}) == found


def test_drift(host, examine):
    later = {"/proc/sys/vm/zone_reclaim_mode": 1}
    assert examine(host, later=later) == ["drift"]


@pytest.mark.parametrize(("mounted", "found"), [("2M", ["libvirt-mount"]), ("1024M", [])])
def test_libvirt_needs_a_mount_for_each_page_size(host, examine, etc, mounted, found):
    (etc / "epyc-virtual-host-variables.conf").write_text("epyc_hugepages_per_node=1")
    mounts = f"hugetlbfs /dev/hugepages hugetlbfs rw,relatime,pagesize={mounted} 0 0"
    host.put({"/proc/mounts": mounts, "/etc/libvirt/qemu/db.xml": "<domain/>"})
    assert examine(host) == found


def test_a_vm_pinned_into_an_unbalanced_pool(make_host, small_machine, examine, child):
    host = make_host(small_machine, "6.12")
    host.put({"/etc/libvirt/qemu/db.xml": DOMAIN.replace("0-3,^2", "7")})
    for balance, is_found in (("on", False), ("off", True)):
        child(f"[epyc_partition]\npool.a=l3:3\nbalance.a={balance}", "epyc-latency")
        assert ("libvirt-confined" in examine(host, "mine")) == is_found


def test_a_wrong_line_of_the_profile(host, examine, child):
    child("[epyc_partition]\nunit.db=db", "epyc-latency")
    assert "problem" in examine(host, "mine")
