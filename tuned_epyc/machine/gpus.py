"""Says how the vendors' runtimes number the GPUs, and which file stands for each."""

from __future__ import annotations

import re

from tuned_epyc.machine.model import AMD, NVIDIA, Device, Machine, RuntimeGpu
from tuned_epyc.machine.tree import Tree

_KFD_NODES = "/sys/class/kfd/kfd/topology/nodes"
_FIRST_RENDER_MINOR = 128


def in_runtime_order(machine: Machine, tree: Tree | None) -> list[RuntimeGpu]:
    """Orders the GPUs as CUDA and ROCm do. For an lstopo file, hwloc's names must tell."""
    nvidia = [gpu for gpu in machine.gpus if gpu.identity.vendor == NVIDIA]
    found = [_nvidia(tree, gpu, position) for position, gpu in enumerate(nvidia)]
    found += _from_kfd(machine, tree) if tree else []
    known = {gpu.device.address for gpu in found}
    others = sorted((gpu for gpu in machine.gpus if gpu.address not in known), key=_rsmi_index)
    return found + [RuntimeGpu(gpu, _drm_file(gpu, n)) for n, gpu in enumerate(others)]


def _nvidia(tree: Tree | None, gpu: Device, position: int) -> RuntimeGpu:
    """CUDA_DEVICE_ORDER=PCI_BUS_ID gives PCI order. The minor numbers need not follow it."""
    text = tree.get(f"/proc/driver/nvidia/gpus/{gpu.address}/information") if tree else ""
    fields = dict(re.findall(r"(?m)^(.+?):\s+(\S+)$", text))
    minor = fields.get("Device Minor", position)
    return RuntimeGpu(gpu, f"/dev/nvidia{minor}", fields.get("GPU UUID", ""))


def _from_kfd(machine: Machine, tree: Tree) -> list[RuntimeGpu]:
    """ROCm numbers the GPUs as the kernel's compute driver does."""
    by_slot = {gpu.address[:-2]: gpu for gpu in machine.gpus if gpu.identity.vendor == AMD}
    found = []
    for node in tree.numbered(_KFD_NODES) if by_slot else ():
        pairs = re.findall(r"(\w+) (\d+)", tree.get(f"{_KFD_NODES}/{node}/properties"))
        fields = {name: int(value) for name, value in pairs}
        domain, location = fields.get("domain", 0), fields.get("location_id", 0)
        gpu = by_slot.get(f"{domain:04x}:{location >> 8:02x}:{location >> 3 & 31:02x}")
        if gpu and (minor := fields.get("drm_render_minor")):
            uuid = f"GPU-{fields.get('unique_id', 0):016x}"
            found.append(RuntimeGpu(gpu, f"/dev/dri/renderD{minor}", uuid))
    return found


def _rsmi_index(gpu: Device) -> list[int]:
    return [int(name[4:]) for name in gpu.names if re.fullmatch(r"rsmi\d+", name)]


def _drm_file(gpu: Device, position: int) -> str:
    names = (
        name for prefix in ("renderD", "card") for name in gpu.names if name.startswith(prefix)
    )
    return f"/dev/dri/{next(names, f'renderD{_FIRST_RENDER_MINOR + position}')}"
