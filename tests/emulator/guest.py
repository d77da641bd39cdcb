"""A running guest: software emulation, no outside network, and a disk that is thrown away."""

import base64
import json
import shutil
import socket
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from . import cache
from .shapes import TWO_SOCKETS

TIMEOUT = 400


@dataclass
class Result:
    status: int
    output: str
    seconds: float


class Guest:
    def __init__(self, release, shape, saved=None):
        """Boots the release's image, or resumes the state that save() left in a folder."""
        self.release, self.shape = release, shape
        self._image = cache.image(release)
        self._work = Path(tempfile.mkdtemp(prefix="guest-"))
        self._process = None
        base, kind = (saved / "disk.qcow2", "qcow2") if saved else (self._image / "disk.img", "raw")
        create = ["qemu-img", "create", "-q", "-f", "qcow2", "-b", base, "-F", kind]
        subprocess.run([*create, self._work / "disk.qcow2"], check=True)
        try:
            self._start("", saved)
        except BaseException:
            self.close()
            raise

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        self._kill()
        shutil.rmtree(self._work)

    def attempt(self, command):
        return Result(**self._ask({"command": command}))

    def run(self, command):
        result = self.attempt(command)
        assert result.status == 0, f"{command}\nexited with {result.status}:\n{result.output}"
        return result.output.strip()

    def write(self, path, content):
        data = content.encode() if isinstance(content, str) else content
        self._ask({"path": path, "data": base64.b64encode(data).decode()})

    def upload(self, path):
        self.write(f"/root/{path.name}", path.read_bytes())
        return f"/root/{path.name}"

    def plug_nvme(self):
        """QEMU cannot save an NVMe controller, so it arrives after the restore."""
        drive = {"driver": "null-co", "node-name": "null", "size": 1 << 30, "read-zeroes": True}
        self._monitor_call("blockdev-add", **drive)
        self._monitor_call("device_add", driver="nvme", drive="null", serial="1", bus="spare1")
        self.run("timeout 60 sh -c 'until [ -e /sys/block/nvme0n1 ]; do sleep 0.2; done'")

    def plug_nic(self):
        """A NIC with eight queues arrives on node 0, and is brought up."""
        self._monitor_call("netdev_add", type="hubport", id="wire2", hubid=1)
        self._monitor_call("device_add", driver="vmxnet3", netdev="wire2", bus="spare0", romfile="")
        folder = "/sys/bus/pci/devices/0000:82:00.0/net"
        self.run(
            f"timeout 60 sh -c 'until [ -e {folder}/en* ]; do sleep 0.2; done'; udevadm settle"
        )
        name = self.run(f"ls {folder}")
        self.run(f"ip link set {name} up")
        return name

    def plug_console(self):
        """Returns the host's end of /dev/hvc0."""
        address = {"type": "unix", "data": {"path": str(self._work / "terminal")}}
        backend = {"type": "socket", "data": {"addr": address, "server": True, "wait": False}}
        self._monitor_call("chardev-add", id="terminal", backend=backend)
        link = self._connect("terminal")
        self._monitor_call("device_add", driver="virtconsole", chardev="terminal")
        self.run("timeout 60 sh -c 'until stty -F /dev/hvc0; do sleep 0.2; done'")
        return link

    def cold_boot(self, kernel_arguments=""):
        self.run("sync")
        self._kill()
        self._start(kernel_arguments, None)

    def save(self, folder):
        self.run("sync; echo 3 >/proc/sys/vm/drop_caches; tuned-adm list >/dev/null")
        self._monitor_call("stop")
        self._monitor_call("migrate-set-parameters", **{"max-bandwidth": 1 << 34})
        self._monitor_call("migrate", uri=f"exec:cat >'{folder}/state'")
        self._await_migration()
        self._monitor_call("quit")
        self._process.wait()
        shutil.copy(self._work / "disk.qcow2", folder)

    def _start(self, kernel_arguments, saved):
        work = self._work
        append = "root=/dev/vda rw console=ttyS0 quiet mitigations=off tsc=reliable apparmor=0"
        append += " oops=panic panic=-1"  # A crash ends QEMU at once.
        options = {
            "-machine": "q35,sata=off,smbus=off",
            # Several threads race with the kernel's patching of its own code, and it dies on int3.
            "-accel": "tcg,thread=single",
            "-display": "none",
            "-kernel": self._image / "vmlinuz",
            "-initrd": self._image / "initrd",
            "-append": f"{append} {self.shape.kernel_arguments} {kernel_arguments}",
            "-drive": f"id=disk,file={work}/disk.qcow2,if=none,cache=unsafe",
            "-chardev": f"socket,id=agent,path={work}/agent,server=on,wait=off",
            "-qmp": f"unix:{work}/monitor,server=on,wait=off",
            "-serial": f"file:{work}/console",
            **({"-incoming": f"exec:cat '{saved}/state'"} if saved else {}),
        }
        command = [*self.shape.wrapper(), "qemu-system-x86_64", "-nodefaults", "-no-reboot"]
        command += self.shape.qemu_arguments()
        command += [word for option in options.items() for word in option]
        command += ["-device", "virtio-blk-pci,drive=disk,bus=pcie.0"]
        command += ["-device", "virtio-serial-pci,bus=pcie.0,max_ports=2"]
        command += ["-device", "virtserialport,chardev=agent,name=agent"]
        with open(work / "stderr", "w") as stderr:
            self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stderr=stderr)
        self._agent = self._connect("agent").makefile("rwb")
        self._monitor = self._connect("monitor").makefile("rwb")
        self._monitor.readline()
        self._monitor_call("qmp_capabilities")
        if saved:
            self._await_migration()
            self._monitor_call("cont")
        else:
            self.run("systemctl is-system-running --wait || true")

    def _kill(self):
        if self._process:
            self._process.kill()
            self._process.wait()

    def _connect(self, name):
        while self._process.poll() is None:
            with socket.socket(socket.AF_UNIX) as link:
                if link.connect_ex(str(self._work / name)) == 0:
                    link.settimeout(TIMEOUT)
                    return link.dup()
            time.sleep(0.02)
        raise RuntimeError((self._work / "stderr").read_text())

    def _ask(self, request):
        try:
            _send(self._agent, request)
            return json.loads(self._agent.readline())
        except (OSError, ValueError) as error:
            console = (self._work / "console").read_text(errors="replace")
            raise RuntimeError(f"the guest did not answer:\n{console[-3000:]}") from error

    def _monitor_call(self, command, **arguments):
        _send(self._monitor, {"execute": command, "arguments": arguments})
        reply = json.loads(self._monitor.readline())
        while "event" in reply:
            reply = json.loads(self._monitor.readline())
        assert "error" not in reply, reply
        return reply["return"]

    def _await_migration(self):
        while (status := self._monitor_call("query-migrate").get("status")) != "completed":
            assert status != "failed", "QEMU could not save or restore the guest"
            time.sleep(0.05)


def _send(link, request):
    link.write(json.dumps(request).encode() + b"\n")
    link.flush()


def saved_boot(release, shape=TWO_SOCKETS):
    """A booted guest with stock TuneD, turned off."""

    def build(folder):
        print(f"Booting {release} as {shape.name}, once (about a minute)", flush=True)
        with Guest(release, shape) as guest:
            while not shape.is_usable(guest):
                guest.cold_boot()
            guest.run("tuned-adm off")
            guest.save(folder)

    qemu = subprocess.check_output(["qemu-system-x86_64", "--version"])
    key = cache.digest(shape, shape.qemu_arguments(), qemu)
    return cache.cached(cache.image(release), shape.name, key, build)


def saved_installation(release, shape, package):
    """The same with the package installed and both NICs up."""
    booted = saved_boot(release, shape)

    def build(folder):
        with Guest(release, shape, booted) as guest:
            guest.run(f"dpkg -i {guest.upload(package)}")
            # On the emulator's dies, this driver of Linux 5.10 can crash when a CPU goes offline.
            guest.run("echo blacklist rapl >/etc/modprobe.d/rapl.conf; rmmod rapl || true")
            guest.run("for nic in /sys/class/net/en*; do ip link set ${nic##*/} up; done")
            guest.save(folder)

    return cache.cached(booted, "installed", cache.digest(package.read_bytes()), build)
