import random

import pytest

from tests.support.machines import G, M
from tuned_epyc.errors import InputError
from tuned_epyc.machine import cpuset
from tuned_epyc.policy import values
from tuned_epyc.policy.planner import POLICIES


@pytest.mark.parametrize(
    ("text", "cpus"),
    [
        ("0-2,8", {0, 1, 2, 8}),
        ("13-N", {13, 14, 15}),
        ("N", {15}),
        ("0-15:2/8", {0, 1, 8, 9}),
        ("1-N:1/7", {1, 8, 15}),
        ("", set()),
    ],
)
def test_the_kernels_list_syntax(text, cpus):
    assert cpuset.parse(text, 15) == cpus


@pytest.mark.parametrize(
    "text",
    ["7-3", "4-15,x", "0-99999999999", "8192", "0-7:3/2", "0-7:0/0", "-1", "\u0663", "9" * 5000],
)
def test_a_wrong_list_is_never_read_as_empty(text):
    with pytest.raises(InputError):
        cpuset.parse(text)


def test_lists_and_masks_round_trip():
    rng = random.Random(1)
    samples = [
        {0, 33, 767, 1023},
        {8191},
        *(rng.sample(range(1024), rng.randrange(99)) for _ in range(200)),
    ]
    for cpus in map(frozenset, samples):
        assert cpuset.parse(cpuset.pack(cpus)) == cpus == cpuset.parse_mask(cpuset.mask(cpus))
        assert cpuset.from_bytes(sum(1 << cpu for cpu in cpus).to_bytes(1024, "little")) == cpus
    assert cpuset.mask(frozenset({0, 33})) == "00000002,00000001"


@pytest.mark.parametrize("text", ["1G", "1GB", "1GiB", "1048576kB", "1 g", "1024M", "1.0G"])
def test_one_size_has_many_spellings(text):
    assert values.page_size(text) == G


def test_switches():
    assert [values.switch(text) for text in ("on", "YES", "True", "1")] == [True] * 4
    assert [values.switch(text) for text in ("Off", "no", "false", "0")] == [False] * 4


def test_amounts():
    amounts = [values.page_amount(text).in_bytes(100 * G, 2 * M) for text in ("16", "1.5G", "80 %")]
    assert amounts == [32 * M, 1536 * M, 80 * G]


@pytest.mark.parametrize("text", ["100%", "-1", "1,5G", "1e3", "1.5", "G", "9" * 30])
def test_wrong_amounts(text):
    with pytest.raises(InputError, match="write pages"):
        values.page_amount(text)


@pytest.mark.parametrize("text", ["2048", "3M", "4K", "0M"])
def test_wrong_page_sizes(text):
    with pytest.raises(InputError, match="such as 2M or 1G"):
        values.page_size(text)


def test_every_parser_gives_a_value_or_our_error():
    rng = random.Random(2)
    pieces = [
        *"0179-,:./%~x^!*[] =\0\u00b2\u0663\u0130N",
        "G",
        "kB",
        "l3",
        "numa",
        "all",
        "os=",
        "pci=",
        " cores in ",
        "9" * 20,
    ]
    options = [option for policy in POLICIES.values() for option in policy.options]
    accepted = 0
    for _ in range(3000):
        text = "".join(rng.choices(pieces, k=rng.randint(1, 6)))
        for option in options:
            try:
                accepted += option.read(option.name, text) is not None
            except InputError as error:
                assert str(error).startswith(f"{option.name}=")
    assert accepted > 1000
    with pytest.raises(InputError, match="past the limit"):
        options[0].read("housekeeping", "0," * 20000)
