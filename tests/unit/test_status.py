"""status gives verify's verdict, and plan names rivals and the impact on running work."""

import json

import pytest

from tests.support.kernel import CGROUPS, KERNEL_THREAD
from tuned_epyc.cli.main import main

DOMAIN = "<domain><name>{}</name><cputune><vcpupin vcpu='0' cpuset='{}'/></cputune></domain>"


@pytest.fixture(autouse=True)
def as_root(monkeypatch):
    monkeypatch.setattr("os.geteuid", lambda: 0)


def status_problems(command):
    report = json.loads(command("status", "--json", status=1))
    assert not report["ok"]
    return [problem["message"] for problem in report["problems"]]


def test_a_stock_section_that_fails_verify_fails_status(host, daemon, command, monkeypatch):
    import tuned.plugins.base
    import tuned.units

    def drifted(manager, ignore_missing):
        tuned.plugins.base.log.error("verify: failed: 'transparent_hugepages' = 'never'")
        return False

    daemon.switch("epyc-hpc")
    command("status")
    monkeypatch.setattr(tuned.units.Manager, "verify_tuning", drifted)
    assert status_problems(command) == ["'transparent_hugepages' = 'never'"]
    monkeypatch.setattr("os.geteuid", lambda: 1000)
    assert "root can see why" in status_problems(command)[0]


def test_a_full_run_fails_status(host, daemon, command):
    daemon.switch("epyc-latency")
    host.is_full = True
    host.add_thread(500, "xfsaild", host.cpus_online, "", KERNEL_THREAD)
    daemon.event()
    [message] = status_problems(command)
    assert "No space left on device" in message


def test_a_failure_between_applies_is_stored_with_the_plan(host, daemon, command):
    daemon.switch("epyc-latency")
    distances = "/sys/devices/system/node/node0/distance"
    right = host.read(distances)
    host.put({distances: "far", "/proc/irq/99/node": 0})
    daemon.event()
    assert "far" in host.read("/run/tuned-epyc/plan.json")
    host.put({distances: right})
    daemon.event()
    command("status")


def test_a_dead_daemon_fails_status(host, daemon, command, etc):
    daemon.switch("epyc-hpc")
    daemon.crash()
    assert "TuneD is not running" in status_problems(command)[0]


def test_json_without_a_profile(host, capsys):
    assert main(["status", "--json"]) == 3
    report = json.loads(capsys.readouterr().out)
    assert (report["profile"], report["ok"], report["settings"]) == (None, False, [])


@pytest.mark.parametrize("words", ["export nova", "vm --vcpus 2 --memory 1G"])
def test_export_and_vm_fail_on_a_profile_with_problems(host, daemon, child, command, capsys, words):
    child("[epyc_partition]\npool.db=99 cores", "epyc-latency")
    daemon.switch("mine")
    for more in ([], ["--profile", "mine"]):
        capsys.readouterr()
        assert main([*words.split(), *more]) == 1
        out, err = capsys.readouterr()
        assert out == "" and "fix the problems of mine first:\n  [epyc_partition] pool.db" in err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[sysctl]\nkernel.numa_balancing=1", "[epyc_numa] for kernel.numa_balancing"),
        ("[mine]\ntype=sysctl\nvm.nr_hugepages=4", "[epyc_hugepages] for 1G pages on node 0"),
        ("[sysfs]\n/sys/devices/system/node/*1/hugepages/*/nr_*=1", "for 1G pages on node 1"),
        ("[sysfs]\n/sys/devices/virtual/workqueue/cpumask=1", "for unbound workqueues"),
        ("[scheduler]\nisolated_cores=1", "isolated_cores competes with [epyc_partition]"),
        ("[scheduler]\ndefault_irq_smp_affinity=1", "for default IRQ affinity"),
        ("[irqbalance]\nbanned_cpus=1", "[epyc_irq] for irqbalance"),
        ("[service]\nservice.irqbalance=start", "[epyc_irq] for irqbalance"),
        ("[systemd]\ncpu_affinity=0", "cpu_affinity competes"),
        ("[bootloader]\ncmdline_mine=+quiet isolcpus=1", "cmdline_mine (isolcpus) competes"),
        ("[sysctl]\nkernel.numa_balancing=1\n[epyc_numa]\nbalancing=", ""),
        ("[sysctl]\nvm.swappiness=1\n[bootloader]\ncmdline=quiet\n[systemd]\ncpu_affinity=", ""),
    ],
)
def test_other_owners_are_named_at_plan_and_at_apply(host, daemon, child, command, text, message):
    child(f"[variables]\nepyc_hugepages_per_node=1\n{text}", "epyc-latency")
    notes = [note["message"] for note in json.loads(command("plan", "mine", "--json"))["notes"]]
    daemon.switch("mine")
    for said in (notes, daemon.said):
        assert len(said) == bool(message) and message in str(said)


def test_a_second_vm_section_is_a_rival_of_epyc_thp(host, daemon, child):
    child("[variables]\nepyc_thp=never\n[vm]\ntransparent_hugepages=always", "epyc-throughput")
    daemon.switch("mine")
    assert daemon.said == [
        "tuned-epyc: [vm] transparent_hugepages competes with epyc_thp; keep one"
    ]


def test_a_second_variables_file(host, daemon, child, command, etc):
    (etc / "own.conf").write_text("")
    child(f"[variables]\ninclude={etc}/own.conf", "epyc-hpc")
    child(f"[variables]\ninclude={etc}/own.conf", "balanced", "neighbour")
    for names in ("mine", "epyc-hpc neighbour"):
        daemon.switch(names)
    assert daemon.said == []
    (etc / "epyc-hpc-variables.conf").write_text("epyc_ksm=on")
    message = "sets epyc_ksm, but TuneD reads only the variables file of"
    assert f"{message} neighbour" in daemon.attempt("epyc-hpc neighbour")
    daemon.switch("mine")
    assert f"{message} mine" in daemon.said[-1]
    assert message in " ".join(command("plan", "mine").split())


def impact(command, *words):
    found = json.loads(command("plan", *words, "--json"))["impact"]
    return [f"{i['effect']} {i['kind']} {i['name']}: {i['detail']}" for i in found]


def test_the_impact_of_confine(golden, host, command):
    docker = f"/system.slice/docker-{'ab' * 32}.scope"
    host.add_thread(300, "app", host.cpus_online, docker)
    host.add_thread(
        301, "qemu", host.cpus_online, r"/machine.slice/machine-qemu\x2d1\x2dmy\x2dvm.scope"
    )
    host.add_thread(302, "poller", {6}, "/system.slice/ovs.service")
    host.systemd.units |= {
        "rt.service": {"CPUAffinity": "6-7"},
        "ok.service": {"CPUAffinity": "0,7"},
    }
    host.put(
        {
            f"{CGROUPS}/machine.slice/cgroup.events": "populated 1",
            f"{CGROUPS}{docker}/memory.numa_stat": f"anon N0=5 N1={1 << 30}\nfile N1={1 << 30}",
            "/etc/systemd/system/rt.service.d/pin.conf": "CPUAffinity=6-7",
            "/etc/systemd/system/ok.service": "CPUAffinity=0,7",
            "/etc/libvirt/qemu/old.xml": DOMAIN.format("old", "7"),
        }
    )
    words = "epyc-hpc", "--set", "epyc_isolation=confine", "--set", "epyc_housekeeping=l3:0"
    assert {
        "moves VM my-vm: from CPUs 0-15 to 0-1,8-9",
        "moves unit ovs.service: from CPUs 0-15 to 0-1,8-9",
        "moves task poller (302) of ovs.service: from its pin on CPUs 6 to 0-1,8-9",
        "memory container docker-abababababab: leaves 1G on node 1, away from its CPUs",
        "fails unit rt.service: would no longer start: it has CPUAffinity=6-7 in system.slice",
        "fails VM old: would no longer start: it is pinned to CPUs 7 in machine.slice",
    } <= set(impact(command, *words))
    shown = command("plan", *words).partition("\n\nImpact on this host\n")[2]
    golden("impact-confine", shown)
    assert "ok.service" not in shown and "(101)" not in shown
    assert impact(command, "epyc-latency") == [] and host.changes == []


def test_the_impact_of_a_growing_pool(host, daemon, child, command):
    child("[epyc_partition]\npool.db=1 core", "epyc-latency")
    daemon.switch("mine")
    host.start_service(200, "db", "epyc-db.slice")
    host.start_service(201, "batch", "epyc-isolated.slice")
    host.put({"/etc/libvirt/qemu/web.xml": DOMAIN.format("web", "3,7")})
    assert impact(command, "mine") == []
    child("[epyc_partition]\npool.db=2 cores", "epyc-latency")
    assert impact(command, "mine") == [
        "moves unit batch.service: from CPUs 3,6-7,11,14-15 to 6-7,14-15",
        "overlap VM web: is pinned to CPUs 3, which pool:db would take",
    ]


@pytest.mark.parametrize(("count", "is_short"), [(3, False), (2, True), (0, True)])
def test_the_impact_of_releasing_pages_that_are_in_use(
    host, daemon, child, command, count, is_short
):
    pages = "[variables]\nepyc_hugepage_size=2M\nepyc_hugepages_per_node={}"
    child(pages.format(4), "epyc-throughput")
    daemon.switch("mine")
    host.put({"/sys/devices/system/node/node1/hugepages/hugepages-2048kB/free_hugepages": 1})
    child(pages.format(count) if count else "", "epyc-throughput")
    said = [line.partition(";")[0] for line in impact(command, "mine")]
    assert said == [f"pages node 1: has 3 2M pages in use, but would keep {count}"] * is_short


def test_pages_that_are_mapped_but_untouched_are_in_use(host, daemon, child, command):
    child("[variables]\nepyc_hugepage_size=2M\nepyc_hugepages_per_node=4", "epyc-throughput")
    daemon.switch("mine")
    host.put({"/sys/kernel/mm/hugepages/hugepages-2048kB/resv_hugepages": 5})
    [said] = impact(command, "epyc-throughput")
    assert said.startswith("pages node 0-1: has 5 2M pages in use, but would keep 0")
    assert impact(command, "mine") == []


def test_an_emulator_on_housekeeping_is_no_overlap(host, command):
    domain = DOMAIN.format("web", "7").replace("</cputune>", "<emulatorpin cpuset='0'/></cputune>")
    host.put({"/etc/libvirt/qemu/web.xml": domain})
    assert "emulatorpin" in domain and impact(command, "epyc-virtual-host") == []


def test_evict_beside_an_unbalanced_pool_moves_work_to_housekeeping(
    make_host, small_machine, child, command
):
    host = make_host(small_machine, "6.12")
    host.add_thread(300, "web", host.cpus_online, "/system.slice/web.service")
    child("[epyc_partition]\nisolation=evict\npool.a=l3:3\nbalance.a=off", "epyc-latency")
    assert "moves unit web.service: from CPUs 0-15 to 0-1,4-5,8-9,12-13" in impact(command, "mine")
