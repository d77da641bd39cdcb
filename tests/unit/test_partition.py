import random
from itertools import combinations

import pytest

from tests.support import machines
from tests.support.planning import plan, problems
from tuned_epyc.machine.cpuset import pack, union
from tuned_epyc.policy import allocation
from tuned_epyc.policy.settings import BootArguments, Confinement, KernelThreads, Slice


def partition(lines, machine, **facts):
    return plan(f"[epyc_partition]\nisolation=confine\n{lines}", machine, **facts)


def pools(lines, machine):
    planned = partition(lines, machine)
    assert problems(planned) == ""
    return {name: pack(cpus) for name, cpus in planned.layout.pools.items()}


def spans(machine, cpus):
    used = [domain for domain in machine.domains if domain.cpus & cpus]
    return len(used), len({domain.node for domain in used})


def test_pools_share_no_l3_where_they_need_not():
    found = pools(
        "housekeeping=core:0\npool.a=2 cores\npool.b=6 Cores\npool.c=l3:2",
        machines.epyc(l3s=3, cores=4, threads=1),
    )
    assert found == {"a": "4-5", "b": "12-17", "c": "8-11", "isolated": "1-3,6-7,18-23"}


def test_a_later_pool_is_not_starved_by_an_earlier_one():
    found = pools(
        "housekeeping=core:0\npool.a=1 core\npool.b=1 l3", machines.epyc(1, 1, 2, 4, threads=1)
    )
    assert (found["a"], found["b"]) == ("1", "4-7")


def test_a_core_with_an_offline_sibling_still_counts():
    assert pools("housekeeping=l3:0\npool.a=2 cores", machines.epyc(offline={10}))["a"] == "2-3,11"


def test_a_pool_stays_in_one_socket_where_it_can():
    assert (
        pools("housekeeping=numa:0\npool.a=4 cores", machines.epyc(2, 2, 1, 2, threads=1))["a"]
        == "4-7"
    )


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("pool.a=3 l3", "pool.a: asked for 3 L3 domains, with 2 free (CPUs 2-3,6-7,10-11,14-15)"),
        ("pool.a=l3:1\npool.b=core:2", "pool.b: CPUs 2,10 are already in pool a"),
        ("pool.a=core:0", "all its CPUs are housekeeping"),
        ("pool.a-b=l3:1", "letters, digits and underscores"),
        ("pool.isolated=l3:1", "kept for what no pool claims"),
        ("pool.a=two cores", "an amount is written N cores"),
        ("pool.a=pool:b", "cannot be used here"),
        ("pool.a=1 l3 in os=eth9", "'os=eth9' selects nothing"),
    ],
)
def test_a_wrong_pool_is_left_out_and_the_rest_applies(small_machine, lines, message):
    planned = partition(lines, small_machine)
    assert message in problems(planned)
    assert planned.of(Confinement)


def test_pools_need_isolation(small_machine):
    assert "pools need isolation" in problems(plan("[epyc_partition]\npool.a=1 l3", small_machine))


def test_without_cgroup_v2_only_kernel_work_is_steered(small_machine):
    planned = partition("", small_machine, has_slices=False)
    assert planned.of(KernelThreads) and not planned.of(Slice) and not planned.of(Confinement)
    assert "need systemd on cgroup v2" in problems(planned)


def test_bound_memory_goes_to_the_nearest_node_that_has_some():
    machine = machines.with_nodes(machines.epyc(2, 2), {3: {"memory": 0}})
    slices = partition("pool.a=numa:3\nmemory.a=bind", machine).of(Slice)
    assert [own.nodes for own in slices] == [{0, 1, 2}, {2}, set()]


@pytest.mark.parametrize("seed", range(300))
def test_the_allocator_is_as_good_as_trying_everything(seed):
    rng = random.Random(seed)
    machine = machines.random_machine(rng, most_l3s=2 if seed % 2 else 1, most_cores=5)
    free = union(core for core in machine.cores if rng.random() < 0.8) or machine.cpus
    offers = [(d.node, len(allocation.free_cores(d, free))) for d in machine.domains]
    count = rng.randint(1, sum(size for _, size in offers))
    for l3s in range(1, len(offers) + 1):
        enough = [c for c in combinations(offers, l3s) if sum(size for _, size in c) >= count]
        if enough:
            break
    cores = allocation.take_cores(machine, free, count)
    assert len(set(cores)) == count and union(cores) <= free
    assert spans(machine, union(cores)) == (l3s, min(len({node for node, _ in c}) for c in enough))


@pytest.mark.parametrize("seed", range(60))
def test_layouts_of_large_machines(seed):
    rng = random.Random(seed)
    machine = machines.epyc(2, 4, 4, 16) if seed < 3 else machines.random_machine(rng, 4, 16)
    counts = [rng.randint(1, max(1, len(machine.cores) // 5)) for _ in range(4)]
    lines = "".join(f"pool.p{n}={count} cores\n" for n, count in enumerate(counts))
    planned = partition(f"housekeeping={rng.choice(['auto-core', 'core:0'])}\n{lines}", machine)
    roles = planned.layout.roles.values()
    assert sum(map(len, roles)) == len(machine.cpus) and union(roles) == machine.cpus
    assert all(any(core <= role for role in roles) for core in machine.cores)
    free = machine.cpus - planned.layout.housekeeping
    for n, count in enumerate(counts if not planned.problems else []):
        pool = planned.layout.pools[f"p{n}"]
        sizes = sorted((len(allocation.free_cores(d, free)) for d in machine.domains), reverse=True)
        assert sum(core <= pool for core in machine.cores) == count
        assert sum(sizes[: spans(machine, pool)[0] - 1]) < count
        free -= pool


def test_boot_arguments_are_packed():
    lines = "boot=on\nhousekeeping=0-7,384-391\n[epyc_hugepages]\nsize=1G\nper_node=4\nnode.1=6"
    machine, cpus = machines.epyc(2, 1, 12, 16), "8-383,392-767"
    start = f"nohz_full={cpus} rcu_nocbs={cpus} isolcpus=managed_irq,{cpus} hugepagesz=1G"
    for is_new, amount in ((True, "0:4,1:6"), (False, "8")):
        [arguments] = partition(lines, machine, has_per_node_boot_pages=is_new).of(BootArguments)
        assert arguments.wanted == (
            f"{start} hugepages={amount} irqaffinity=0-7,384-391 skew_tick=1 tsc=nowatchdog "
            "rcupdate.rcu_normal_after_boot=1 rcutree.nohz_full_patience_delay=1000"
        )
    one_node = partition(
        "boot=on\n[epyc_hugepages]\nnode.0=4", machine, has_per_node_boot_pages=False
    )
    assert "a boot reserves only 0 of the 4 2M pages" in str(one_node.notes)
    scattered = partition("boot=on\nhousekeeping=core:even", machine)
    assert "past the 800" in problems(scattered) and not scattered.of(BootArguments)


def test_boot_arguments_never_ask_for_what_would_starve_a_node():
    planned = partition("boot=on\n[epyc_hugepages]\nsize=1G\nper_node=63", machines.epyc())
    assert "hugepages" not in planned.of(BootArguments)[0].wanted


def test_housekeeping_without_isolation_is_said():
    def notes(selector):
        return plan(f"[epyc_partition]\nhousekeeping={selector}", machines.epyc()).notes

    assert "sets no CPU aside" in str(notes("core:0")) and not notes("auto-l3")
