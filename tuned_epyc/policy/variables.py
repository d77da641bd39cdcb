"""The variables of the shipped profiles, and the file that administrators set them in."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from tuned_epyc.errors import InputError, closest, quote, suggestion
from tuned_epyc.policy import hugepages, irq, numa, partition, values
from tuned_epyc.policy.options import Option

PREFIX = "epyc_"
MAX_FILE_BYTES = 1 << 20
MAX_VARIABLES = 1000

VARIABLES: Mapping[str, Option[Any]] = {
    "epyc_isolation": partition.ISOLATION,
    "epyc_housekeeping": partition.HOUSEKEEPING,
    "epyc_irq_cpus": irq.CPUS,
    "epyc_numa_balancing": numa.BALANCING,
    "epyc_zone_reclaim": numa.ZONE_RECLAIM,
    "epyc_ksm": numa.KSM,
    "epyc_thp": Option(
        "thp",
        values.one_of("always", "madvise", "never"),
        "",
        "Transparent hugepages: always, madvise or never",
    ),
    "epyc_hugepage_size": hugepages.SIZE,
    "epyc_hugepages_per_node": hugepages.PER_NODE,
}


def real_name(name: str, *, typed: bool) -> str:
    """Refuses a name that is nearly one of ours. typed says that it came from a person's file."""
    lower = name.lower()
    if lower in VARIABLES and (typed or name == lower):
        return lower
    is_near = typed and (PREFIX + lower in VARIABLES or closest(lower, VARIABLES, 0.85))
    if is_near or lower.startswith(PREFIX):
        raise InputError(f"{quote(name)} is no variable; {suggestion(lower, VARIABLES)}")
    return name


def assignment(text: str, if_malformed: str) -> tuple[str, str]:
    name, equals, value = (part.strip() for part in text.partition("="))
    if not equals or not re.fullmatch(r"\w+", name):
        raise InputError(if_malformed)
    name, cleaned = real_name(name, typed=True), values.clean(value)
    return name, cleaned if name in VARIABLES else value


def parse_file(text: str) -> dict[str, str]:
    """name=value lines. Indents, the case of our names and a repeated line do not matter."""
    if len(text) > MAX_FILE_BYTES:
        raise InputError(f"the file is past the limit of {MAX_FILE_BYTES >> 20} MiB")
    found: dict[str, str] = {}
    for number, raw in enumerate(text.splitlines(), 1):
        line = re.split(r"(?:^|(?<=\s))#", raw, maxsplit=1)[0].strip()
        if not line or line.startswith(";") or re.fullmatch(r"\[.*\]", line):
            continue
        try:
            advice = f"{quote(line)} is not name=value; fix it, or start it with #"
            found.update([assignment(line, advice)])
            if len(found) > MAX_VARIABLES:
                raise InputError(f"the file is past the limit of {MAX_VARIABLES} variables")
        except InputError as error:
            raise InputError(f"line {number}: {error}") from None
    return found
