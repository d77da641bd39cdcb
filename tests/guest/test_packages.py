"""Installing, upgrading and removing each kind of package."""

import subprocess
import sys

import pytest

from tests.emulator.guest import saved_boot
from tests.emulator.server import PACKAGE, ROOT
from tests.emulator.shapes import E1000E_NIC
from tests.support.docs import samples
from tuned_epyc import __version__

from .expect import DROP_ALTNAME, pages

RELEASE_0_2_0 = "78d5735"
VARIABLES = "/etc/tuned/epyc-latency-variables.conf"
SITE = "/usr/lib/python3/dist-packages"
LEFTOVERS = "find /etc /usr /var/lib/tuned-epyc /run -xdev -path '*epyc*' 2>/dev/null || true"
COMMANDS = {
    "deb": ("dpkg -i", "dpkg -i", "dpkg -r"),
    "rpm": ("rpm -i --nodeps", "rpm -U --nodeps", "rpm -e"),
}


def copy_source(folder):
    subprocess.run(
        ["make", "-s", "source", f"BUILD={folder}", f"DIST={folder}"], cwd=ROOT, check=True
    )
    subprocess.run(
        f"tar -xf *.tar.gz --strip-components=1; cp -r {ROOT}/Makefile {ROOT}/.ci .",
        shell=True,
        cwd=folder,
        check=True,
    )


def build(folder, kind, release):
    profiles = "/usr/lib/tuned" + "/profiles" * release.startswith("trixie")
    paths = [f"RPM_SITELIB={SITE}", f"RPM_PROFILES={profiles}"]
    subprocess.run(["make", "-s", kind, *paths], cwd=folder, check=True, capture_output=True)
    return max(path for path in (folder / "dist").glob(f"*.{kind}") if ".src." not in path.name)


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def without_our_package(boot, release):
    server = boot(release, saved=saved_boot(release))
    server.run("systemctl stop irqbalance")
    return server


@pytest.mark.parametrize("kind", COMMANDS)
@pytest.mark.sampled("trixie")
def test_install_upgrade_and_remove(boot, release, tmp_path, kind):
    stock = without_our_package(boot, release)
    install, upgrade, remove = COMMANDS[kind]
    copy_source(tmp_path)
    first = stock.upload(build(tmp_path, kind, stock.release))
    for name in (
        "tuned_epyc/__init__.py",
        "packaging/debian/changelog",
        "packaging/rpm/tuned-epyc.spec",
    ):
        edit(tmp_path / name, __version__, "99")
    edit(
        tmp_path / "tuned_epyc/plugins/session.py",
        "tuned-epyc settings",
        "settings of the new code",
    )
    second = stock.upload(build(tmp_path, kind, stock.release))

    before, daemon = stock.state(), stock.run("systemctl show -p MainPID tuned")
    stock.run(f"{install} {first}")
    assert stock.run("systemctl show -p MainPID tuned") == daemon
    stock.assert_restored(before)
    stock.run(f"printf 'epyc_hugepages_per_node=1\\nepyc_isolation=confine\\n' >>{VARIABLES}")
    stock.profile("epyc-latency")
    assert stock.get("pages") == pages(1, "1G")
    with stock.watching("pages", "slices", "partition", "system_cpus", "irqs"):
        stock.run(f"{upgrade} {second}")
    stock.verify()
    assert "settings of the new code" in stock.run("cat /var/log/tuned/tuned.log")
    assert stock.run(f"tail -1 {VARIABLES}") == "epyc_isolation=confine"

    stock.run(f"{remove} tuned-epyc")
    stock.assert_restored(before)
    assert "epyc" not in stock.run(
        "systemctl restart tuned; tuned-adm list; tuned-adm list plugins; cat /etc/tuned/active_profile"
    )
    stock.run("tuned-adm profile virtual-guest")
    assert stock.run("sysctl -n vm.swappiness") == "30"


@pytest.mark.sampled("bookworm")
def test_an_upgrade_from_0_2_0_moves_nothing(boot, release, tmp_path):
    """Pool b lies where 0.2.0 put it, and a fresh layout would no longer find its NIC."""
    if subprocess.run(["git", "cat-file", "-e", RELEASE_0_2_0], cwd=ROOT, check=False).returncode:
        pytest.skip("this clone lacks the commit of 0.2.0")
    subprocess.run(
        f"git archive {RELEASE_0_2_0} | tar -xC {tmp_path}", shell=True, cwd=ROOT, check=True
    )
    server = boot(release, saved=saved_boot(release))
    server.run(f"dpkg -i {server.upload(build(tmp_path, 'deb', release))}")
    before = server.state("knobs", "pages", "slices", "system_cpus", "files", "irqbalance")
    pools = f"pool.a=1 core\npool.b=1 core in os={E1000E_NIC}\nmemory.b=bind"
    server.child("epyc-latency", f"[epyc_partition]\nisolation=confine\n{pools}")
    server.variables("epyc-latency", hugepages_per_node=1)
    server.activate("mine")
    worker = server.service("worker", Slice="epyc-b.slice")
    server.run(f"ip link set {E1000E_NIC} name lan; sleep 2")
    with server.watching("pages", "pools", "partition", "system_cpus", "irqs"):
        server.run(f"dpkg -i {server.upload(PACKAGE)}")
    assert server.cpus_of(worker) == [12, 13]
    server.run(f"{DROP_ALTNAME}; ip link set lan name {E1000E_NIC}")
    server.verify(when_applied=True)
    server.run("systemctl stop worker")
    server.off()
    server.assert_restored(before)


def test_a_wheel_in_a_virtual_environment(boot, tmp_path):
    """pip builds it from a git repository, away from this checkout."""
    stock = without_our_package(boot, "trixie")
    source = tmp_path / "source"
    source.mkdir()
    copy_source(source)
    commit = "git init -q; git add .; git -c user.name=test -c user.email=test@example.org commit -qm test"
    subprocess.run(commit, shell=True, cwd=source, check=True)
    pip = [
        sys.executable,
        "-m",
        "pip",
        "wheel",
        "-q",
        "--no-deps",
        "-w",
        tmp_path,
        f"git+file://{source}",
    ]
    subprocess.run(pip, check=True, cwd=tmp_path)
    wheel = stock.upload(next(tmp_path.glob("*.whl")))
    stock.run(f"python3 -m venv /opt/env; /opt/env/bin/pip install --no-index --no-compile {wheel}")
    command = "/opt/env/bin/tuned-epyc"
    assert "IRQs of enp129s0" in stock.run(f"runuser -u operator1 -- {command} plan epyc-hpc")
    before = stock.state()
    assert stock.run(f"{command} install") == samples("text")[f"sudo {command} install"].strip()
    stock.activate("epyc-hpc")
    assert stock.get("knobs")["numa_balancing"] == "0"
    stock.run(f"echo epyc_ksm=on >>{VARIABLES}; {command} install")
    stock.verify()
    assert stock.run(f"{command} uninstall") == samples("text")[f"sudo {command} uninstall"].strip()
    stock.assert_restored(before)
    assert stock.run(LEFTOVERS) == VARIABLES
