"""Small libvirt domains, and what tests read from placed ones."""

from tuned_epyc.machine import cpuset


def domain(body="", name="db", vcpus=4, memory="<memory unit='GiB'>4</memory>"):
    system = "<os><type arch='x86_64' machine='q35'>hvm</type></os>"
    return (
        f"<domain type='kvm'><name>{name}</name>{memory}<vcpu>{vcpus}</vcpu>{system}{body}</domain>"
    )


def cells(*parts, more=""):
    """Each part has a cell's vCPUs and its GiB."""
    listed = "".join(
        f"<cell id='{n}' cpus='{cpus}' memory='{gib}' unit='GiB' {more}/>"
        for n, (cpus, gib) in enumerate(parts)
    )
    return f"<cpu mode='host-passthrough'><numa>{listed}</numa></cpu>"


def pins(placed):
    return [int(pin.get("cpuset")) for pin in placed.iter("vcpupin")]


def cpus_at(placed, path):
    return cpuset.parse(placed.find(path).get("cpuset"))


def nodes(placed):
    return placed.find("numatune/memory").get("nodeset")
