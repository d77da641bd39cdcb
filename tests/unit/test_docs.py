"""The manual, the man pages and the completion describe what exists."""

import inspect
import re
import subprocess
import sys

import pytest

from tests.support import machines
from tests.support.docs import PAGES, ROOT, blocks
from tests.support.equipment import EquippedHost
from tuned_epyc import __version__
from tuned_epyc.cli.definitions import COMMANDS
from tuned_epyc.host import plans
from tuned_epyc.policy.planner import POLICIES
from tuned_epyc.policy.variables import VARIABLES

TEXT = "\n".join(page.read_text() for page in PAGES)
PLUGIN_FILES = sorted((ROOT / "tuned_epyc/plugins").glob("plugin_*.py"))
EXAMPLES = [
    *blocks(TEXT, "ini"),
    *re.findall(r"(?ms)tuned\.conf <<END\n(.*?)^END", TEXT),
    *(inspect.cleandoc(path.read_text().split("----")[1]) for path in PLUGIN_FILES),
]


def server():
    machine = machines.with_device(
        machines.epyc(l3s=6, cores=8, threads=1, memory=256 * machines.G), "eth0", 0, 4
    )
    return machines.with_device(machine, "nvme1n1", 1, 2, "nvme")


@pytest.mark.parametrize("example", EXAMPLES, ids=range(len(EXAMPLES)))
def test_every_profile_example_applies(make_host, daemon, etc, example):
    host = make_host(server(), "6.12", EquippedHost)
    host.put({"/sys/kernel/debug/sched/numa_balancing/scan_period_min_ms": 1000})
    host.add_thread(1, "systemd", host.cpus_online, "/init.scope")
    host.put(
        {f"/sys/kernel/debug/sched/fair_server/cpu{cpu}/runtime": 50 for cpu in host.cpus_online}
    )
    units = "feed", "postgresql@", "reports", "db"
    host.put({f"/etc/systemd/system/{name}.service": "" for name in units})
    parent = "" if "[main]" in example else "[main]\ninclude=epyc-latency\n"
    pool = "\n[epyc_partition]\npool.feed=1 l3" if "pool:feed" in example and parent else ""
    (etc / "example").mkdir()
    (etc / "example/tuned.conf").write_text(parent + example + pool)
    daemon.switch("example")
    assert plans.applied(host).problems == ()
    assert daemon.verify(), daemon.errors


def test_every_name_is_in_the_manual():
    options = [option.name for policy in POLICIES.values() for option in policy.options]
    documented = set(re.findall(r"`([\w.]+)[` ]", TEXT)) | {*re.findall(r"`(measure \w+)", TEXT)}
    assert {*options, *VARIABLES, *COMMANDS} - documented == set()


def test_links_lead_somewhere():
    for page in PAGES:
        for file, anchor in re.findall(r"\]\(([^)#]+)#?([^)]*)\)", page.read_text()):
            headings = re.findall(r"(?m)^#+ (.*)", (page.parent / file).read_text())
            assert not anchor or anchor in [
                re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings
            ]


def test_the_packages_have_our_version():
    for name in ("packaging/debian/changelog", "packaging/rpm/tuned-epyc.spec", "CHANGELOG.md"):
        assert re.search(r"\d+\.\d+\.\d+", (ROOT / name).read_text())[0] == __version__


def test_man_pages_and_completion(tmp_path):
    subprocess.run(
        [sys.executable, "packaging/manuals.py", tmp_path],
        cwd=ROOT,
        env={"PYTHONPATH": "."},
        check=True,
    )
    page = (tmp_path / "man/man1/tuned-epyc.1").read_text().replace(r"\-", "-")
    assert all(a.help in page for command in COMMANDS.values() for a in command.arguments)
    assert "keep_free" in (tmp_path / "man/man7/tuned-profiles-epyc.7").read_text()

    def complete(line):
        words = line.split(" ")
        script = f'. "$0"; COMP_WORDS=("$@"); COMP_CWORD={len(words) - 1}; _tuned_epyc; echo "${{COMPREPLY[*]}}"'
        file = tmp_path / "bash-completion/completions/tuned-epyc"
        return subprocess.check_output(["bash", "-c", script, file, *words], text=True).strip()

    assert complete("tuned-epyc to") == "topology"
    assert complete("tuned-epyc plan epyc-h") == "epyc-hpc"
    assert complete("tuned-epyc export --j") == "--json"
    assert complete("tuned-epyc measure n") == "noise"
    assert complete("tuned-epyc measure noise --g") == "--gaps"
    assert complete("tuned-epyc run --memory i") == "interleave"
    assert complete("tuned-epyc plan --machine ") == ""
