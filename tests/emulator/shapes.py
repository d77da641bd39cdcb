"""The emulated hardware, as QEMU arguments."""

from dataclasses import dataclass

from .acpi import power_table

# Software emulation drops topoext, and with it the L3 domains, unless features are forced.
PROCESSOR = (
    "qemu64,vendor=AuthenticAMD,family=25,model=1,model-id=AMD EPYC 7003 (emulated),+ssse3,"
    "+sse4.1,+sse4.2,+popcnt,+pdpe1gb,+topoext,-svm,xlevel=0x8000001e,level=13,x-force-features=on"
)


@dataclass(frozen=True)
class Shape:
    name: str
    smp: str = "16,sockets=2,dies=2,cores=2,threads=2"
    nodes: tuple = (("0-7", 2048), ("8-15", 2048))  # CPUs and MiB
    nic_nodes: tuple = (0, 1)
    kernel_arguments: str = ""

    def wrapper(self):
        """QEMU runs under this command."""
        return []

    def is_usable(self, guest):
        return True

    def qemu_arguments(self):
        words = f"-cpu|{PROCESSOR}|-smp|{self.smp}|-m|{sum(mib for _, mib in self.nodes)}M".split(
            "|"
        )
        for number, (cpus, mib) in enumerate(self.nodes):
            node = f"node,nodeid={number}" + (f",cpus={cpus}" if cpus else "")
            if mib:
                words += ["-object", f"memory-backend-ram,id=ram{number},size={mib}M"]
                node += f",memdev=ram{number}"
            words += ["-numa", node]
        # The two NICs are wired to each other and to nothing else.
        for n, (node, model) in enumerate(zip(self.nic_nodes, ("virtio-net-pci", "e1000e"))):
            words += ["-netdev", f"hubport,id=wire{n},hubid=0"]
            for device in (
                f"pxb-pcie,id=pxb{n},bus_nr={128 + 64 * n},numa_node={node},bus=pcie.0",
                f"pcie-root-port,id=port{n},bus=pxb{n},chassis={n + 1}",
                f"pcie-root-port,id=spare{n},bus=pxb{n},chassis={n + 11}",
                f"{model},netdev=wire{n},romfile=,bus=port{n}",
            ):
                words += ["-device", device]
        return words


class Remapped(Shape):
    """As on real servers, an IRQ moves at once or is refused. One device has 257 of them."""

    def qemu_arguments(self):
        iommu = "intel-iommu,intremap=on"  # QEMU cannot save the state of AMD's.
        ports = "virtio-serial-pci,bus=spare0,max_ports=127,vectors=257"
        return ["-device", iommu, *super().qemu_arguments(), "-device", ports]


class WithGpus(Shape):
    """Each node has a display device that is no VGA, which counts as a GPU."""

    def qemu_arguments(self):
        cards = (f"bochs-display,bus=spare{node},romfile=" for node in (0, 1))
        return super().qemu_arguments() + [word for card in cards for word in ("-device", card)]


class Equipped(Shape):
    """It has cpufreq, cpuidle, a NIC whose queues can be changed, and from Linux 6.15 on resctrl."""

    def wrapper(self):
        return ["unshare", "--map-root-user", "--net"]  # The NIC's tap device leads nowhere.

    def is_usable(self, guest):
        """The kernel finds as many cache classes as the number of the CPU that asks, plus one."""
        classes = "/sys/fs/resctrl/info/L3/num_closids"
        found = guest.attempt(
            f"mount -t resctrl resctrl /sys/fs/resctrl; cat {classes}; umount /sys/fs/resctrl"
        )
        return found.status or int(found.output) >= 4

    def qemu_arguments(self):
        # QEMU answers an unknown CPUID leaf with its last. Leaf 11 reads as four ways and 1 GB/s.
        words = [word.replace("level=13", "level=11") for word in super().qemu_arguments()]
        words += ["-netdev", "tap,id=tap,queues=8,script=no,downscript=no,vhost=off"]
        words += ["-device", "virtio-net-pci,netdev=tap,mq=on,vectors=18,romfile=,bus=spare0"]
        return [*words, "-acpitable", f"file={power_table(16)}"]


# L3s 0-3, 4-7, 8-11 and 12-15, siblings adjacent. Large enough for two 1G pages a node.
TWO_SOCKETS = Shape("two-sockets", nodes=(("0-7", 6144), ("8-15", 6144)))
GPUS = WithGpus("gpus", nodes=(("0-7", 3072), ("8-15", 3072)))
EQUIPPED = Equipped("equipped", kernel_arguments="setcpuid=rdt_a,cat_l3,mba")
# Node 1, which holds the e1000e, has no memory. Node 4 has no CPUs.
ODD_NODES = Shape(
    "odd-nodes",
    nodes=(("0-3", 1024), ("4-7", 0), ("8-11", 1024), ("12-15", 1024), ("", 1024)),
)
REMAPPED = Remapped(
    "remapped", "4,sockets=2,dies=1,cores=2,threads=1", (("0-1", 1024), ("2-3", 1024))
)
ONE_CORE = Shape("one-core", "2,sockets=1,dies=1,cores=1,threads=2", (("0-1", 2048),), (0, 0))
ONE_L3_CGROUP_V1 = Shape(
    "one-l3-v1",
    "4,sockets=1,dies=1,cores=2,threads=2",
    (("0-3", 2048),),
    (0, 0),
    "systemd.unified_cgroup_hierarchy=0 SYSTEMD_CGROUP_ENABLE_LEGACY_FORCE=1",
)

VIRTIO_NIC, VIRTIO_PCI = "enp129s0", "0000:81:00.0"
MULTIQUEUE_NIC = "enp130s0"
E1000E_NIC, E1000E_PCI = "enp193s0", "0000:c1:00.0"
