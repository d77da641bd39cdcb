"""The samples of the manual are what the commands print on a simulated server."""

import os
import re
import shlex
from pathlib import Path

from tests.support import machines
from tests.support.docs import PAGES, ROOT, blocks, samples
from tests.support.machines import INFINIBAND, NVIDIA_GPU, with_card, with_device, write_tree
from tuned_epyc.cli.definitions import COMMANDS
from tuned_epyc.cli.main import main
from tuned_epyc.machine.cpuset import pack
from tuned_epyc.observe.doctor import exam

DOMAIN = "<domain type='kvm'><name>db</name><vcpu>12</vcpu><memory unit='G'>16</memory><cpu mode='host-passthrough'/></domain>"


def write_other_machines():
    node = machines.epyc(1, 4, 2, 8, memory=128 * machines.G)
    for number in range(4):
        node = with_card(node, NVIDIA_GPU, number, f"0000:{0xC1 - 0x40 * number:02x}:00.0")
        node = with_card(
            node, INFINIBAND, number, f"0000:{0xC2 - 0x40 * number:02x}:00.0", (f"mlx5_{number}",)
        )
    write_tree(node, "gpu-node")
    for name, shape in (("rack1", (2, 1, 4, 8)), ("rack2", (2, 2, 3, 8)), ("edge", (1, 1, 2, 8))):
        write_tree(machines.epyc(*shape), f"fleet/{name}")
    Path("db.xml").write_text(DOMAIN)


def test_the_samples(make_host, daemon, etc, capsys, monkeypatch, tmp_path):
    host = make_host(
        with_device(with_device(machines.two_7713s(), "eth0", 0, 8), "nvme0n1", 1, 8, "nvme", True),
        "6.12",
    )
    host.add_thread(0, "shell", host.cpus_online, "/user.slice")
    for thread in (101, 102):
        host.add_thread(thread, "sshd", host.cpus_online, "/user.slice")
    host.add_thread(100, "cron", host.cpus_online, "/system.slice/cron.service")
    host.put({"/sys/fs/cgroup/system.slice/cgroup.threads": ""})
    host.install_service(200, "db")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    monkeypatch.setattr(exam.time, "sleep", lambda _: None)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr(
        os, "execvpe", lambda *_: print(f"Cpus_allowed_list:\t{pack(host.affinity(0))}")
    )
    write_other_machines()
    profile, commands, printed = (
        blocks((ROOT / "README.md").read_text(), "ini")[0],
        samples("console"),
        {},
    )

    def save(text):
        (etc / "db").mkdir(exist_ok=True)
        (etc / "db/tuned.conf").write_text(text)

    def run(*verbs):
        for line in (line for line in commands if line.split()[1] in verbs):
            capsys.readouterr()
            main(shlex.split(line)[1:])
            printed[line] = "".join(capsys.readouterr())

    save(profile)
    run("plan")
    daemon.switch("db")
    run("doctor")
    host.install_service(200, "db")
    run("topology", "cpus", "status", "export", "vm", "run")
    for text in (profile.replace("1 l3", "l3:12").replace(" in package:1", ""), profile):
        save(text)
        daemon.switch("db")
    run("repack")
    run("restore")

    if os.environ.get("UPDATE_GOLDEN"):
        for page in PAGES:

            def rewritten(block):
                lines = re.findall(r"(?m)^\$ (.*)", block[0])
                return (
                    "```console\n" + "".join(f"$ {line}\n{printed[line]}" for line in lines) + "```"
                )

            page.write_text(re.sub(r"(?ms)^```console\n.*?^```", rewritten, page.read_text()))
    assert printed == samples("console")


def test_every_command_has_a_sample():
    shown = [
        line for kind in ("console", "text") for line, output in samples(kind).items() if output
    ]
    assert [
        name for name in COMMANDS if not any(f"tuned-epyc {name}" in line for line in shown)
    ] == []


def test_every_finding_of_doctor_is_explained():
    source = "".join(path.read_text() for path in (ROOT / "tuned_epyc/observe/doctor").glob("*.py"))
    ids = {
        *re.findall(r'(?:Advice\(\s*|^    |^ {8}\(\n {12})"([a-z0-9-]+)"[,:]', source, re.MULTILINE)
    }
    page = (ROOT / "docs/troubleshooting.md").read_text().partition("## doctor")[2]
    assert ids == {*re.findall(r"(?m)^\| `(.+?)` \|", page)}
