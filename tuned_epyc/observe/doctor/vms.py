"""What keeps libvirt's domains from running where they should."""

from __future__ import annotations

import re
from collections.abc import Iterator

from tuned_epyc.errors import some
from tuned_epyc.host import libvirt
from tuned_epyc.host.systemd import Systemd
from tuned_epyc.machine.cpuset import pack, union
from tuned_epyc.observe.doctor.exam import Advice, Exam
from tuned_epyc.policy import values
from tuned_epyc.policy.settings import Confinement, Hugepages, Slice
from tuned_epyc.policy.values import format_size

_PLACE_ANEW = "place it anew with tuned-epyc vm --into DOMAIN.xml, and restart it"


def pins(exam: Exam) -> Iterator[Advice]:
    if not (layout := exam.isolating_layout):
        return
    slices = exam.plan.of(Slice) if exam.plan else []
    closed = union(map(layout.owned_by, filter(layout.is_closed, layout.pools)))
    for claim in {(c.name, c.cpus, c.slice): c for c in libvirt.claims(exam.host)}.values():
        if shared := claim.cpus & layout.housekeeping:
            yield Advice(
                "libvirt-overlap",
                f"the VM {claim.name} shares CPUs with the host's own work",
                f"it is pinned to the housekeeping CPUs {pack(shared)}",
                _PLACE_ANEW,
            )
        if (
            claim.cpus & closed
            and not claim.slice.startswith("epyc")
            and not any(claim.slice == s.name and claim.cpus <= s.cpus for s in slices)
        ):
            yield Advice(
                "libvirt-confined",
                f"the VM {claim.name} runs on housekeeping instead of its CPUs, or fails to start",
                f"it is pinned to CPUs {pack(claim.cpus)}, and is in no pool's slice",
                _PLACE_ANEW,
            )


def boot_order(exam: Exam) -> Iterator[Advice]:
    settings = exam.plan.settings if exam.plan else ()
    is_needed = any(isinstance(setting, (Hugepages, Confinement)) for setting in settings)
    systemd = Systemd(exam.host)
    if not is_needed or not systemd.is_running or not (names := libvirt.autostarted(exam.host)):
        return
    daemons = (unit for unit in libvirt.DAEMONS if systemd.get(unit, "UnitFileState") == "enabled")
    if early := [unit for unit in daemons if "tuned.service" not in systemd.get(unit, "After")]:
        yield Advice(
            "libvirt-order",
            f"at a boot, {some(names)} may start before TuneD has set up pages and pools",
            f"{some(early)} does not wait for tuned.service",
            f"add After=tuned.service under [Unit], with systemctl edit {early[0]}",
        )


def page_mounts(exam: Exam) -> Iterator[Advice]:
    if not exam.plan or not libvirt.defined(exam.host):
        return
    mounts = re.findall(r" hugetlbfs .*pagesize=(\w+)", exam.host.get("/proc/mounts"))
    reserved = {pool.size for pool in exam.plan.of(Hugepages) if pool.count}
    for size in map(format_size, sorted(reserved - set(map(values.size, mounts)))):
        yield Advice(
            "libvirt-mount",
            f"libvirt cannot start a VM on {size} pages",
            f"no hugetlbfs is mounted with pagesize={size}",
            f"add 'hugetlbfs /dev/hugepages{size} hugetlbfs pagesize={size},X-mount.mkdir 0 0' "
            "to /etc/fstab, mount it, and restart libvirt",
        )


CHECKS = (pins, boot_order, page_mounts)
