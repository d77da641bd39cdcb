"""Random histories of edits, typos, restarts, boots and hotplug, on generated machines."""

import random
import shutil

import pytest

from tests.support import machines
from tests.support.kernel import FakeHost
from tests.support.planning import profile, start
from tuned_epyc.host import plans, reconciler
from tuned_epyc.host.keeper import Keeper
from tuned_epyc.machine.cpuset import pack, union
from tuned_epyc.policy.pending import Cause
from tuned_epyc.policy.settings import Hugepages, Route


class History:
    def __init__(self, rng, folder):
        self.rng, self.folder = rng, folder
        machine = machines.epyc(
            2, rng.choice([1, 2]), 2, rng.randint(1, 3), threads=rng.choice([1, 2])
        )
        if rng.random() < 0.5:
            machine = machines.random_machine(rng, most_l3s=2, most_cores=2)
        self.machine = machines.with_device(machine, "eth0", machine.nodes[-1].id, 2)
        self.host = FakeHost(folder / "0", self.machine, rng.choice(["6.1", "6.12"]))
        self.isolation, self.pools = rng.choice(["steer", "confine"]), {"a": "1 core"}
        self.placed_as, self.typo, self.has_nic = {}, None, True
        self.housekeeping = "core:0"
        self.restart()

    @property
    def text(self):
        lines = "".join(f"pool.{name}={request}\n" for name, request in self.pools.items())
        text = (
            f"[epyc_partition]\nisolation={self.isolation}\nhousekeeping={self.housekeeping}\n{lines}"
            "[epyc_hugepages]\nper_node=4\nnodes=0\n[epyc_irq]\n"
            "[nic]\ntype=epyc_irq\nmatch=eth0\ncpus=pool:a\n"
        )
        return text.replace(*self.typo) if self.typo else text

    def restart(self):
        self.keeper = start(self.host, self.text)

    def edit(self):
        rng, name = self.rng, self.rng.choice("abcd")
        where = rng.choice(["", "", " in package:0", " in numa:last", " in os=eth0"])
        requests = [
            f"{rng.randint(1, 4)} cores{where}",
            f"{rng.randint(1, 2)} l3{where}",
            f"core:{rng.randrange(len(self.machine.cores))}:{rng.randint(1, 2)}",
        ]
        self.pools[name], self.typo = rng.choice(requests), None
        if rng.random() < 0.15 and name != "a":
            del self.pools[name]
        if rng.random() < 0.1:
            self.housekeeping = rng.choice(["core:0", "core:0-1", "auto-core", "auto-l3"])
        self.restart()

    def mistype(self):
        name = self.rng.choice([*self.pools])
        line = f"pool.{name}={self.pools[name]}"
        self.typo = None
        self.restart()
        before = self.kernel()
        self.typo = self.rng.choice(
            [
                ("isolation", "isolaton"),
                (f"={self.isolation}", "=none"),
                ("housekeeping=", "housekeeping=os=eth9 "),
                (line, f"pool.{name}=999 cores"),
                (line, f"pool.{name}=2 coers"),
                (line, line.replace("pool", "pol")),
                ("nodes=", "node="),
                ("per_node=4", "per_node=99%"),
                ("match=", "mach="),
                ("match=eth0", "match=eht0"),
                ("pool:a", "pool:z"),
            ]
        )
        self.restart()
        assert self.keeper.plan.problems and self.kernel() == before, self.typo

    def hotplug(self):
        cpus, first = self.machine.cpus, self.machine.cores[0]
        away = union(self.rng.sample(self.rng.choice([self.machine.cores, self.machine.l3s]), 1))
        away = self.rng.choice([away, {max(away)}, set()]) - first
        self.host.set_online(pack(cpus - away))
        self.event(Cause.CPU_HOTPLUG)

    def rename_nic(self):
        self.host.remove("/sys/class/net/eth0")
        self.has_nic = not self.has_nic
        if self.has_nic:
            target = f"sys/devices/pci0000:00/{self.machine.devices[0].address}/net/eth0"
            machines.link(self.host.root, "sys/class/net/eth0", target)
        self.event(Cause.RECHECK)

    def event(self, cause):
        restarted = Keeper(self.host, profile(self.text), print).preview()
        self.keeper.keep_up(cause)
        assert self.keeper.plan == restarted

    def stop_and_start(self):
        assert reconciler.restore(self.host) == []
        self.restart()

    def boot(self):
        old = self.host
        self.host = FakeHost(f"{old.root}0", self.machine, "6.12")
        self.host.put({plans.REMEMBERED: old.read(plans.REMEMBERED)})
        self.has_nic = True
        shutil.rmtree(old.root)
        self.restart()

    def kernel(self):
        plan, host = self.keeper.plan, self.host
        return (
            [host.pool_cpus(name) for name in "abcd"],
            [host.get(f"/proc/irq/{irq}/smp_affinity_list") for irq in (100, 101)],
            host.affinity(100),
            [(s.key, s.wanted) for s in (*plan.of(Hugepages), *plan.of(Route))],
        )

    def step(self):
        old, was_online = self.keeper.plan, self.host.cpus_online
        actions = [self.edit] * 4 + [self.hotplug] * 2
        actions += [self.mistype, self.restart, self.rename_nic, self.stop_and_start, self.boot]
        self.rng.choice(actions)()
        new = self.keeper.plan
        roles = new.layout.roles.values()
        assert not new.failures and sum(map(len, roles)) == len(union(roles))
        assert union(roles) == self.machine.cpus or not new.layout.pools
        for role, had in old.allotments.items():
            has, name = new.allotments.get(role), role.partition(":")[2]
            if not has:
                assert name not in self.pools
            elif has.request == had.request and name != "isolated":
                # Only a CPU that was offline when the role was placed may join it.
                assert has.cpus & had.considered == had.cpus & had.considered, role
            elif has.request.split()[1:] == had.request.split()[1:] != []:
                grows = has.request > had.request
                assert had.cpus < has.cpus if grows else has.cpus & was_online <= had.cpus, role
        for name, cpus in new.layout.pools.items():
            assert self.host.pool_cpus(name) == pack(cpus)


@pytest.mark.parametrize("seed", range(30))
def test_no_history_moves_an_unedited_pool(tmp_path, seed):
    history = History(random.Random(seed), tmp_path)
    for _ in range(20):
        history.step()
