"""Restarts, crashes and bad input."""

import re

import pytest

from tests.emulator.server import PACKAGE

from .expect import HOUSEKEEPING, pages

HELD = ("pages", "partition", "slices", "system_cpus", "irqs", "pinned")
JOURNAL = "/run/tuned-epyc/journal.json"
VARIABLES = "/etc/tuned/epyc-hpc-variables.conf"


def tune_fully(server):
    for profile in ("epyc-latency", "epyc-virtual-host"):
        server.variables(profile, hugepages_per_node=1, isolation="confine", housekeeping="auto-l3")
    server.profile("epyc-latency")


@pytest.mark.sampled("bullseye", "trixie")
def test_a_restart_an_upgrade_and_a_switch_disturb_nothing(quiet_server):
    server = quiet_server
    server.pin("worker", "1")
    before = server.state()
    tune_fully(server)
    assert server.get("pages") == pages(1, "1G")
    package, old_daemon = server.upload(PACKAGE), server.run("systemctl show -p MainPID tuned")
    with server.watching(*HELD):
        server.run(f"dpkg -i {package}")
        assert server.run("systemctl show -p MainPID tuned") != old_daemon
        # What an upgrade of the tuned package does to the daemon.
        server.run("DPKG_MAINTSCRIPT_PACKAGE=tuned /var/lib/dpkg/info/tuned.postinst configure 1")
        server.run("systemctl restart tuned")
        server.run("systemctl kill -s HUP tuned; sleep 1")
        server.verify(when_applied=True)
        assert server.attempt("tuned-adm profile no-such-profile").status == 1
        server.profile("epyc-latency")
        server.profile("epyc-virtual-host")
    # Only the difference is applied, and what is no longer wanted is restored.
    server.variables("epyc-virtual-host", hugepages_per_node=1, isolation="none", irq_cpus="none")
    with server.watching("pages"):
        server.run("systemctl restart tuned")
    server.verify()
    server.assert_restored({key: before[key] for key in ("irqs", "slices", "system_cpus")})
    assert [*server.get("pinned").values()] == [[1]]
    server.run("echo virtual-guest >/etc/tuned/active_profile; systemctl restart tuned")
    server.assert_restored(before)


@pytest.mark.sampled("bookworm")
def test_a_crash_at_any_point_loses_no_original(quiet_server):
    server = quiet_server
    server.pin("worker", "5")
    server.run("echo 4 >/sys/devices/system/node/node0/hugepages/hugepages-2048kB/nr_hugepages")
    before = server.state(
        "knobs", "pages", "irqs", "kernel_threads", "pinned", "system_cpus", "files", "irqbalance"
    )
    server.variables("epyc-hpc", hugepages_per_node=16, isolation="confine")
    recover = [
        "systemctl start tuned; tuned-adm off",
        "tuned-epyc restore; : >/etc/tuned/active_profile; systemctl start tuned",
    ]
    for turn, (prepare, action, moment) in enumerate(
        [
            (":", "tuned-adm -a profile epyc-hpc", f"grep -qs irqs {JOURNAL}"),
            (":", "tuned-adm -a profile epyc-hpc", "[ -e /run/systemd/system/epyc.slice.d ]"),
            ("tuned-adm profile epyc-hpc", ":", "true"),
            (
                "tuned-adm profile epyc-hpc",
                "busctl call com.redhat.tuned /Tuned com.redhat.tuned.control disable",
                "[ ! -e /run/systemd/system/epyc.slice.d ]",
            ),
        ]
    ):
        server.run(f"""
            {prepare}; daemon=$(systemctl show --value -p MainPID tuned)
            {action} >/dev/null 2>&1 &
            until {moment}; do :; done; kill -9 $daemon
            while systemctl is-active -q tuned; do sleep 0.1; done; kill $! 2>/dev/null || true
        """)
        assert server.run(f"stat -c '%U %a' {JOURNAL} /run/tuned-epyc").split() == [
            "root",
            "644",
            "root",
            "755",
        ]
        server.run(recover[turn % 2])
        server.assert_restored(before)


@pytest.mark.sampled("bookworm")
def test_a_damaged_journal_or_a_full_run_changes_nothing(quiet_server):
    server = quiet_server
    server.variables("epyc-hpc", hugepages_per_node=16, isolation="confine")
    before = server.state("knobs", "pages", "irqs", "slices", "irqbalance")
    server.write(JOURNAL, '{"version": 1, "origi')
    assert "journal.json is damaged" in server.profile("epyc-hpc")
    assert "journal.json is damaged" in server.verify_errors()
    assert server.attempt("tuned-epyc restore").status == 2
    assert server.state(*before) == before
    server.off()
    server.run(
        "mount -t tmpfs -o size=4k,mode=755 none /run/tuned-epyc; echo >/run/tuned-epyc/filler"
    )
    assert "No space left on device" in server.profile("epyc-hpc")
    assert "No space left on device" in server.verify_errors()
    assert server.state(*before) == before


@pytest.mark.sampled("bookworm")
def test_a_rollback_needs_no_room_in_run(server):
    before = server.state("slices", "system_cpus", "files", "irqbalance")
    server.variables("epyc-hpc", isolation="confine")
    server.activate("epyc-hpc")
    server.run("cat /dev/zero >/run/filler || true")
    server.off()
    server.assert_restored(before)


@pytest.mark.sampled("bullseye")
def test_a_wrong_variable_refuses_the_profile_and_leaks_nowhere(server):
    server.variables("epyc-throughput", hugepages_per_node=8)
    server.profile("epyc-throughput")
    with server.watching("pages", "slices", "irqs"):
        for text, message in (
            (
                b"epyc_hugepages_per_node=99\nepyc_housekeeping=7-3",
                "epyc_housekeeping='7-3': '7-3' runs backwards",
            ),
            (
                b"epyc_isolaton=steer",
                "line 1: 'epyc_isolaton' is no variable; did you mean epyc_isolation?",
            ),
            (b"epyc_isolation\n steer", "'epyc_isolation' is not name=value"),
            (b"epyc_irq_cpus=0-99999999999", "past the limit"),
            (b"epyc_isolation=steer\nepyc_thp=a}b", "write always, madvise or never"),
            ("epyc_ksm=on".encode("utf-16"), "is not UTF-8"),
        ):
            server.write(VARIABLES, text)
            refused = server.attempt("tuned-adm profile epyc-hpc")
            assert refused.status == 1 and message in refused.output, refused.output
        server.verify(when_applied=True)
    assert server.get("knobs")["numa_balancing"] == "1"
    untidy = '\ufeff# Mine\r\n\r\nEPYC_Hugepages_Per_Node = "2"\r\n  epyc_hugepage_size = 2048kB  # small\r\n'
    server.write(VARIABLES, untidy + "epyc_thp=always\r\nepyc_thp='MADVISE'\r\n")
    server.activate("epyc-hpc")
    assert server.state("pages", "slices") == {"pages": pages(2), "slices": {}}
    assert "[madvise]" in server.run("cat /sys/kernel/mm/transparent_hugepage/enabled")


@pytest.mark.sampled("trixie")
def test_a_typo_at_a_restart_holds_the_tuning_and_fails_verify(quiet_server):
    server = quiet_server
    before = server.state()
    tune_fully(server)
    server.variables("epyc-latency", hugepages_per_nod=1)
    with server.watching(*HELD):
        server.run("systemctl restart tuned")
        assert "did you mean epyc_hugepages_per_node?" in server.verify_errors()
        assert server.attempt("tuned-adm profile epyc-latency").status == 1
        server.run("sleep 3")
    assert not server.json("status")["ok"]
    server.off()
    server.assert_restored(before)


@pytest.mark.sampled("trixie")
def test_a_wrong_section_is_said_and_fails_verify(server):
    server.variables("epyc-hpc", hugepages_per_node=8)
    server.profile("epyc-hpc")
    server.child(
        "epyc-hpc",
        """
        [epyc_hugepages]
        size=2 megs
        [epyc_numa]
        balancng=on
        ksm=on
        [scheduler]
        runtime=0
        ps_blacklist=${f:epyc_cpus:l3:99}
        [sysfs]
        /sys/kernel/mm/ksm/pages_to_scan=${f:epyc_cpus:l3:99}
        """,
    )
    said = server.profile("mine")
    for text in (said, server.verify_errors()):
        assert "size='2 megs': write a hugepage size" in text
        assert "'balancng' is no option of epyc_numa; did you mean balancing?" in text
        assert "'l3:99' selects nothing" in text
    assert (server.get("pages"), server.get("knobs")["run"]) == (pages(8), "0")
    server.child("epyc-hpc", "[epyc_irqs]\ncpus=all")
    assert "did you mean epyc_irq?" in server.attempt("tuned-adm profile mine").output


@pytest.mark.sampled("bullseye")
def test_a_plugin_that_does_not_load_cannot_pass_verify(server):
    tuned = "/usr/lib/python3/dist-packages/tuned"
    for broken, message in (
        (f"{tuned}/plugins/plugin_epyc_irq.py", "the epyc_irq plugin does not load"),
        (f"{tuned}/profiles/functions/function_epyc_variables.py", "tuned-epyc is installed"),
    ):
        server.run(f"rm {broken}; systemctl restart tuned")
        refused = server.attempt("tuned-adm profile epyc-hpc")
        assert refused.status == 1 and message in refused.output, refused.output
        assert server.attempt("tuned-adm verify").status == 1


@pytest.mark.sampled("bookworm")
def test_without_a_daemon_the_tuning_stays_until_restore(quiet_server):
    server = quiet_server
    before = server.state("pages", "irqs", "slices", "system_cpus", "files", "irqbalance")
    server.variables("epyc-latency", hugepages_per_node=1, isolation="confine")
    server.run("systemctl stop tuned; sed -i 's/^daemon.*/daemon = 0/' /etc/tuned/tuned-main.conf")
    server.run(
        "timeout 120 tuned -l -p epyc-latency; timeout 120 tuned -l -p epyc-latency; tuned-epyc status"
    )
    assert server.state("pages", "system_cpus") == {
        "pages": pages(1, "1G"),
        "system_cpus": HOUSEKEEPING,
    }
    server.run("tuned-epyc restore")
    server.assert_restored(before)
    assert server.attempt("tuned-epyc status").status == 3


def test_not_on_exit_keeps_the_tuning_and_its_originals(trixie):
    trixie.run(
        "echo 'rollback = not_on_exit' >>/etc/tuned/tuned-main.conf; systemctl restart tuned"
    )
    tune_fully(trixie)
    with trixie.watching(*HELD):
        trixie.run("systemctl stop tuned; systemctl start tuned")
    trixie.profile("virtual-guest")
    assert trixie.state("pages", "slices", "files") == {
        "pages": pages(0),
        "slices": {},
        "files": [],
    }


@pytest.mark.sampled("trixie")
def test_events_verify_and_switches_together_leak_nothing(quiet_server):
    server = quiet_server
    before = server.state("knobs", "pages", "slices", "files", "irqbalance")
    server.variables("epyc-hpc", hugepages_per_node=4, isolation="steer", housekeeping="auto-l3")
    server.write(
        "/root/switch.py",
        "import dbus, sys, time\n"
        "tuned = dbus.Interface(dbus.SystemBus().get_object('com.redhat.tuned', '/Tuned'), 'com.redhat.tuned.control')\n"
        "for turn in range(int(sys.argv[1])):\n"
        "    name = ['epyc-hpc', 'epyc-latency'][turn % 2] if turn % 10 != 4 else 'epyc-throughput'\n"
        "    assert tuned.switch_profile(name)[0]\n"
        "    tuned.verify_profile()\n",
    )

    def usage():
        server.verify(when_applied=True)
        folder = "/proc/$(systemctl show --value -p MainPID tuned)"
        report = f"ls {folder}/task | wc -l; ls {folder}/fd | wc -l; awk '/VmRSS/ {{print $2}}' {folder}/status"
        return [*map(int, server.run(report).split())]

    server.profile("epyc-hpc")
    server.run("python3 /root/switch.py 6")
    threads, descriptors, kib = usage()
    flap = "sh -c 'while sleep 0.7; do ip link set enp193s0 down; ip link set enp193s0 up; done'"
    server.service("flap", flap)
    with server.log() as log:
        server.run("python3 /root/switch.py 50; systemctl stop flap; ip link set enp193s0 up")
    assert "Traceback" not in log.errors and "BUG" not in log.errors
    after = usage()
    assert after[:2] == [threads, descriptors]
    # Python's allocator grows in steps of 1 MB while nothing leaks. A unit test counts the objects.
    assert after[2] < kib + 3072
    server.off()
    server.assert_restored(before)


@pytest.mark.sampled("trixie")
def test_a_mistake_keeps_the_pools_and_the_pages(quiet_server):
    server = quiet_server
    before = server.state()
    right = "[epyc_partition]\nisolation=confine\npool.db=1 l3\n[big]\ntype=epyc_hugepages\nsize=1G\nper_node=1"
    server.child("epyc-latency", right)
    server.activate("mine")
    assert server.get("pages") == pages(1, "1G") and server.cpus_of(1) == HOUSEKEEPING
    assert server.get("partition") == ("root" if server.has_partitions else "member")
    with server.watching("pages", "partition", "slices", "system_cpus"):
        for old, new, message in (
            ("confine", "confine\nhousekeeping=os=eth9", "'os=eth9' selects nothing"),
            ("1G\nper_node=1", "2M\nper_node=99%", "ask for less"),
            ("type=epyc_hugepages", "", "add type=epyc_hugepages"),
        ):
            server.child("epyc-latency", right.replace(old, new))
            assert message in server.profile("mine")
            assert message in server.verify_errors()
    server.off()
    server.assert_restored(before)


@pytest.mark.sampled("bookworm")
def test_a_post_loaded_profile_outlasts_a_switch_but_not_a_removal(server):
    for folder in ("/etc/tuned", "/etc/tuned/profiles"):
        server.write(f"{folder}/mine/tuned.conf", "[main]\n[epyc_hugepages]\nper_node=8\n")
    server.run("echo mine >/etc/tuned/post_loaded_profile; systemctl restart tuned")
    server.profile("virtual-guest")
    assert server.get("pages") == pages(8)
    with server.watching("pages"):
        server.profile("balanced")
    server.run("systemctl kill -s KILL tuned; systemctl stop tuned; dpkg -r tuned-epyc")
    assert server.get("pages")["2M"] == {}
    assert server.run("cat /etc/tuned/post_loaded_profile") == ""


@pytest.mark.sampled("bullseye", "trixie")
def test_switches_do_not_fill_the_filter_of_tuneds_udev_socket(server):
    def filter_bytes():
        sockets = server.run("ss -H -a -m -p -f netlink | grep uevent:tuned")
        return sum(map(int, re.findall(r",o(\d+),", sockets)))

    server.profile("throughput-performance")
    stock = filter_bytes()
    server.profile("epyc-throughput")
    assert (ours := filter_bytes()) > stock  # Each apply would add that much.
    for name in ("throughput-performance", "epyc-throughput"):
        server.profile(name)
    assert filter_bytes() == ours
