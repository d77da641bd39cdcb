import random

import pytest

from tests.support import debian, machines
from tuned_epyc.errors import EpycError, FitError, InputError
from tuned_epyc.machine import source
from tuned_epyc.machine.cpuset import pack, parse
from tuned_epyc.policy import selectors

KINDS = ["package", "numa", "l3", "core", "pu"]


def select(text, machine, roles=None):
    return pack(selectors.parse(text).select(machine, roles))


@pytest.mark.parametrize(
    ("text", "cpus"),
    [
        ("numa:all.l3:0", "0-1,4-5,8-9,12-13"),
        ("core:all.pu:0", "0-7"),
        ("all ~l3:0", "2-7,10-15"),
        ("l3:0-2 xnuma:1", "4-5,12-13"),
        ("l3:last core:7:2", "0,6-8,14-15"),
        ("' Package : 1 . L3:Odd '  ~ 14 - 15", "6-7"),
        ("0, 2,  4-N xcore:even.pu:0", "0,2,4,6"),
        ("os=eth1", "4-7,12-15"),
        ("PCI=1:0.0", "0-3,8-11"),
        ("auto-core", "0,4,8,12"),
        ("auto-l3", "0-1,4-5,8-9,12-13"),
        ("Housekeeping pool:Db", "0-1"),
    ],
)
def test_forms(small_machine, text, cpus):
    assert select(text, small_machine, {"housekeeping": parse("0"), "pool:Db": parse("1")}) == cpus


@pytest.mark.parametrize(
    "text",
    [
        "",
        "l3",
        "l3:x",
        "l3:3-1",
        "l3:0,l3:1",
        "die:0",
        "~l3:0",
        "pci=eth0",
        "core:0:0",
        "0x0f",
        "l3:99999999999",
    ],
)
def test_malformed(text):
    with pytest.raises(InputError):
        selectors.parse(text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("l3:0 l3:9", "'l3:9' selects nothing: this machine has package:0-1, numa:0-1, l3:0-3"),
        ("os=ETH0", "this machine has eth0, eth1, nvme0n1"),
        ("l3:0 xnuma:1", "its terms cancel out"),
    ],
)
def test_selecting_nothing_names_the_term_and_the_machine(small_machine, text, message):
    with pytest.raises(FitError, match=message):
        select(text, small_machine)


def test_offline_cpus_and_sparse_nodes():
    machine = machines.epyc(offline={1, 8}, node_ids=[1, 4])
    assert select("0-9 ~1", machine) == "0,2-7,9"
    assert select("numa:4", machine) == select("package:1.numa:0", machine) == "4-7,12-15"


@pytest.mark.parametrize(
    ("machine", "core", "l3"),
    [
        (machines.two_7713s(), "0-3,64-67,128-131,192-195", "0-7,64-71,128-135,192-199"),
        (machines.epyc(1, 4, 6, 2, threads=1), "0,12,24,36", "0-3"),
        (machines.epyc(1, 1, 1, 6), "0,6", "0,6"),
        (machines.build([[[2, 2]], [[3, 1]]], threads=1), "0,4", "0,4"),
    ],
)
def test_automatic_housekeeping(machine, core, l3):
    assert (select("auto-core", machine), select("auto-l3", machine)) == (core, l3)


def random_selector(rng, machine):
    def index(is_leading):
        """hwloc-calc 2.9 hangs on an open range that starts far past the end."""
        first = rng.choice([0, 0, 1, 1, 2, 3, 5])
        return rng.choice(
            [
                first,
                first,
                f"{first}-{first + rng.randrange(4)}",
                f"{min(first, 1) * is_leading}-",
                f"{first}:{rng.randint(1, 4)}",
                "all",
                "odd",
                "even",
            ]
        )

    def term():
        names = [f"os={n}" for d in machine.devices for n in d.names]
        if machine.devices and rng.random() < 0.15:
            return rng.choice(
                names + [f"pci={d.address}" for d in machine.devices if ":" in d.address]
            )
        kinds = sorted(
            rng.sample([k for k in KINDS if machine.l3s or k != "l3"], rng.choice([1, 1, 2, 3])),
            key=KINDS.index,
        )
        kinds = kinds[::-1] if rng.random() < 0.05 else kinds
        return ".".join(f"{kind}:{index(kind == kinds[0])}" for kind in kinds)

    return " ".join(
        [term(), *(rng.choice(["", "~", "x", "^"]) + term() for _ in range(rng.randrange(3)))]
    )


def assert_agrees_with_hwloc(path, rng, count):
    machine = source.load(str(path))
    ours = {}
    for text in {random_selector(rng, machine): None for _ in range(count)}:
        # hwloc numbers nodes by position. Ours are the kernel's, which differ where there are gaps.
        in_order = dict.fromkeys(domain.node for domain in machine.domains)
        if "numa" in text and [*in_order] != [*range(len(machine.nodes))]:
            continue
        try:
            ours[text] = selectors.parse(text).select(machine)
        except FitError as error:
            # hwloc passes over a term that selects nothing. Alone, such a term must be empty too.
            ours[str(error).split("'")[1] if "cancel" not in str(error) else text] = frozenset()
    ours = {text: cpus for text, cpus in ours.items() if not text.endswith("...")}
    asked = "".join(f"{text}\n" for text in ours)
    answer = debian.hwloc("hwloc-calc", "-i", path, "-q", "--po", "-I", "pu", text=asked)
    if answer.returncode or not answer.stdout:
        return False
    lines = [line for line in answer.stdout.splitlines() if not line.startswith("Waiting")]
    assert ours == dict(zip(ours, map(parse, lines)))
    assert sum(map(bool, ours.values())) > count // 20
    return True


def test_real_machines_agree_with_hwloc(real_machine):
    unreadable = real_machine.name.endswith(".v3.xml") or "cpuless" in str(real_machine)
    assert assert_agrees_with_hwloc(real_machine, random.Random(3), 400) or unreadable


@pytest.mark.parametrize("seed", range(6))
def test_generated_machines_agree_with_hwloc(tmp_path, seed):
    rng = random.Random(seed)
    machine = machines.random_machine(rng, most_l3s=2, most_cores=3)
    assert assert_agrees_with_hwloc(machines.write_tree(machine, tmp_path), rng, 300)


def test_any_text_gives_cpus_or_our_error(small_machine):
    rng = random.Random(4)
    selected = 0
    for _ in range(3000):
        text = list(random_selector(rng, small_machine))
        text[rng.randrange(len(text))] = rng.choice("0189:.-,=~x N\0\u00b2")
        try:
            assert selectors.parse("".join(text)).select(small_machine) <= small_machine.cpus
            selected += 1
        except EpycError:
            pass
    assert selected > 50
