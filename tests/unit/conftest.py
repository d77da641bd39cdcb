import importlib
import json
import logging
import os
import pkgutil
import re
import shutil
import subprocess
import tarfile
from pathlib import Path
from xml.etree import ElementTree

import pytest

import tuned_epyc
from tests.support import debian, machines
from tests.support.kernel import FakeHost
from tuned_epyc.cli.main import main
from tuned_epyc.host.bus import ConnectedHost
from tuned_epyc.host.system import Host
from tuned_epyc.machine import source
from tuned_epyc.machine.tree import Tree

debian.use_tuned()

ROOT = Path(__file__).parents[2]
REAL_MACHINES = ROOT.parent / "shared/machines"


def pytest_generate_tests(metafunc):
    if "real_machine" in metafunc.fixturenames:
        names = sorted(p.name for glob in ("*.xml", "sysfs-*") for p in REAL_MACHINES.glob(glob))
        metafunc.parametrize("real_machine", names or ["none"], indirect=True)


@pytest.fixture(autouse=True)
def never_tune_this_machine(monkeypatch):
    def within_a_folder(method):
        def call(host, *arguments):
            assert host.root, "a test tried to change the real host"
            return method(host, *arguments)

        return call

    for name in (
        "write",
        "save",
        "make_folder",
        "symlink",
        "remove",
        "remove_if_empty",
        "make_group",
        "remove_group",
    ):
        monkeypatch.setattr(Host, name, within_a_folder(getattr(Host, name)))
    for name in (
        "set_affinity",
        "busy_process",
        "mount",
        "unmount",
        "ask_link",
        "call_systemd",
        "get_from_systemd",
        "call_tuned",
        "write_from_node",
    ):
        monkeypatch.delattr(Host, name)
    for name in ("call_systemd", "get_from_systemd"):
        monkeypatch.delattr(ConnectedHost, name)


@pytest.fixture(scope="session")
def real_file(tmp_path_factory):
    """The path of a real machine's description, unpacked if need be."""
    if not REAL_MACHINES.is_dir():
        pytest.skip("the topologies of real servers are not in ../shared/machines")
    folder = tmp_path_factory.mktemp("real")

    def find(name):
        if not name.startswith("sysfs-"):
            return REAL_MACHINES / name
        if not (folder / name).exists():
            with tarfile.open(REAL_MACHINES / name) as archive:
                archive.extraction_filter = getattr(tarfile, "tar_filter", None)
                archive.extractall(folder / name)
        return next((folder / name).iterdir())

    return find


@pytest.fixture
def real_machine(request, real_file):
    return real_file(request.param)


@pytest.fixture
def small_machine():
    """Two nodes of two L3s of two cores, siblings +8, with a NIC on each node and a disk."""
    machine = machines.with_device(machines.epyc(), "eth0", 0, 3)
    machine = machines.with_device(machine, "eth1", 1, 3)
    return machines.with_device(machine, "nvme0n1", 1, 2, "nvme", managed=True)


@pytest.fixture
def make_host(tmp_path_factory, monkeypatch):
    """Makes a fake kernel, and the product takes it for the running system."""
    found = pkgutil.walk_packages(tuned_epyc.__path__, "tuned_epyc.")
    modules = [
        importlib.import_module(m.name) for m in found if re.search(r"cli\.|session|checks", m.name)
    ]

    def make(machine, linux="6.1", kind=FakeHost):
        host = make.latest = kind(tmp_path_factory.mktemp("host"), machine, linux)
        for module in [*modules, importlib.import_module("tuned_epyc.host.system")]:
            for name in {"Host", "ConnectedHost"} & vars(module).keys():
                monkeypatch.setattr(module, name, lambda: host)
        monkeypatch.setattr(source, "Tree", lambda path: host if path == "/" else Tree(path))
        return host

    make.latest = None
    return make


@pytest.fixture
def host(make_host, small_machine):
    return make_host(small_machine)


@pytest.fixture
def etc(tmp_path, monkeypatch):
    """Stands for /etc/tuned, with the shipped profiles in it and TuneD's stock ones behind."""
    from tuned import consts

    folder = tmp_path / "etc"
    shutil.copytree(ROOT / "profiles", folder)
    for path in folder.glob("*/tuned.conf"):
        path.write_text(path.read_text().replace("/etc/tuned/", f"{folder}/"))
    for path in folder.glob("*/*-variables.conf"):
        path.rename(folder / path.name)
    folders = [str(debian.stock_profiles()), str(folder)]
    monkeypatch.setattr(consts, "LOAD_DIRECTORIES", folders, raising=False)
    for name in ("ACTIVE_PROFILE_FILE", "PROFILE_MODE_FILE", "POST_LOADED_PROFILE_FILE"):
        monkeypatch.setattr(consts, name, str(folder / name.lower().removesuffix("_file")))
    (folder / "profile_mode").write_text("manual\n")
    return folder


@pytest.fixture
def daemon(etc, monkeypatch, make_host):
    import tuned.plugins
    import tuned.profiles.functions

    from tests.support.daemon import Daemon

    for package in (tuned.plugins, tuned.profiles.functions):
        monkeypatch.setattr(
            package, "__path__", [*package.__path__, str(ROOT / "tuned_epyc/plugins")]
        )
    monkeypatch.setattr("tuned_epyc.plugins.session.Session.active", None)
    daemon = Daemon(monkeypatch, lambda: make_host.latest)
    logging.getLogger("tuned").addHandler(daemon)
    yield daemon
    daemon.crash()
    logging.getLogger("tuned").removeHandler(daemon)


@pytest.fixture
def child(etc):
    """Writes an administrator's own profile."""

    def write(text, parent="epyc-hpc", name="mine"):
        (etc / name).mkdir(exist_ok=True)
        (etc / name / "tuned.conf").write_text(f"[main]\ninclude={parent}\n{text}\n")

    return write


@pytest.fixture
def command(capsys, etc):
    """Runs tuned-epyc. Returns what it printed, or its error message when it should fail."""

    def run(*words, status=0):
        capsys.readouterr()
        returned = main([str(word) for word in words])
        out, err = capsys.readouterr()
        assert returned == status, out + err
        return err if status >= 2 else out or err

    return run


@pytest.fixture
def place(command, tmp_path):
    """The domains that vm prints. libvirt must accept each, where it is installed."""

    def run(*words):
        texts = [vm["xml"] for vm in json.loads(command("vm", "--json", *words))["vms"]]
        for text in texts if shutil.which("virsh") else ():
            (tmp_path / "vm.xml").write_text(text)
            for check in (["virt-xml-validate"], ["virsh", "-c", "test:///default", "define"]):
                done = subprocess.run(
                    [*check, tmp_path / "vm.xml"], capture_output=True, text=True, check=False
                )
                assert done.returncode == 0, done.stderr
        return [*map(ElementTree.fromstring, texts)]

    return run


@pytest.fixture
def golden():
    def compare(name, text):
        path = Path(__file__).parent / "golden" / f"{name}.txt"
        if os.environ.get("UPDATE_GOLDEN"):
            path.write_text(text)
        assert text == path.read_text()
        assert max(map(len, text.splitlines())) <= 80

    return compare
