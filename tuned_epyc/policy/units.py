"""units.NAME: which systemd units belong to each pool."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import NamedTuple

from tuned_epyc.errors import ConflictError, InputError, WaitingError, closest, quote
from tuned_epyc.policy.draft import Draft
from tuned_epyc.policy.options import Option, Options
from tuned_epyc.policy.plan import Plan, pool_role
from tuned_epyc.policy.settings import PoolService, is_own_slice

MAX_GLOBS = 1024
# In a plan's last_found, this sets the globs of units apart from those of devices.
_FOUND = "unit "
_GLOB = re.compile(r"[\w:.@\\*?\[\]!-]{1,255}", re.ASCII)
_OTHER_KINDS = (
    "scope",
    "socket",
    "timer",
    "target",
    "mount",
    "automount",
    "swap",
    "path",
    "device",
)


class Glob(NamedTuple):
    text: str
    is_optional: bool

    @property
    def is_plain_name(self) -> bool:
        return not re.search(r"[*?\[]", self.text)

    def matches(self, unit: str) -> bool:
        """Only a star matches the NUL, so a template matches if all of its instances do."""
        return fnmatchcase(unit.replace("@.", "@\0."), self.text)


def template_of(unit: str) -> str:
    return re.sub(r"@.*\.", "@.", unit)


def _is_top_level_slice(name: str) -> bool:
    return name.endswith(".slice") and "-" not in name and not is_own_slice(name)


def _parse_glob(word: str) -> Glob:
    text = word.removeprefix("?")
    stem, _, kind = text.rpartition(".")
    if not _GLOB.fullmatch(text) or text.count("*") > 4 or text.startswith((".", "@", "!")):
        raise InputError(
            f"{quote(word)} is no unit's name; write for example db.service, pg@*.service or "
            "machine.slice, with up to 4 stars"
        )
    if stem and kind.lower() in _OTHER_KINDS:
        raise InputError(
            f"{quote(word)} cannot be put in a pool; name a service, or a top-level slice such as "
            "machine.slice for containers"
        )
    # As for systemctl, a name without a kind is a service.
    is_typed = stem and kind.lower() in ("service", "slice")
    text = f"{stem}.{kind.lower()}" if is_typed else f"{text}.service"
    if text.endswith(".slice") and not _is_top_level_slice(text):
        raise InputError(
            f"{quote(word)} is no top-level slice of the host's own; name its services"
        )
    return Glob(text.replace("@.", "@*."), word.startswith("?"))


def parse_globs(text: str) -> tuple[Glob, ...]:
    words = text.replace(",", " ").split()
    if not 0 < len(words) <= MAX_GLOBS:
        raise InputError(f"write 1 to {MAX_GLOBS} units, such as db.service pg@*.service")
    return tuple(map(_parse_glob, words))


UNITS = Option(
    "units.NAME", parse_globs, "", "Globs of the services and top-level slices in a pool"
)


def globs(options: Options) -> list[tuple[str, Glob]]:
    """Each comes with its pool. A plain name outranks a glob, and else the first line wins."""
    pairs = [(pool, g) for pool in options.members(UNITS) for g in options.get(UNITS, pool) or ()]
    return sorted(pairs, key=lambda pair: not pair[1].is_plain_name)


def globs_of(plan: Plan) -> list[Glob]:
    """These match the name of each unit that is, or would be, in one of the plan's pools."""
    texts = [key.removeprefix(_FOUND) for key in plan.last_found if key.startswith(_FOUND)]
    return [Glob(text, False) for text in (*texts, *(s.name for s in plan.of(PoolService)))]


def check_consistent(options: Options) -> None:
    pools: dict[str, str] = {}
    for pool, glob in globs(options):
        if (other := pools.setdefault(glob.text, pool)) != pool:
            raise ConflictError(f"units.{pool}: {glob.text} is in units.{other} too; keep one")


def members(draft: Draft, options: Options) -> dict[str, list[str]]:
    """Gives the units of each pool. No unit leaves its pool over what may be a mistake."""
    found = {pair: _units_of(draft, options.section, *pair) for pair in globs(options)}
    doubtful = {pool for (pool, _), units in found.items() if units is None}
    placed, before = draft.layout.pools, earlier_members(draft.previous)
    earlier = {unit: pool for unit, pool in before.items() if pool in placed or pool in doubtful}
    # A slice moves at once, while a service stays where it runs until its restart.
    listed = {pool for pool in placed if draft.allotments[pool_role(pool)].is_listed}
    claims = [
        (u, pool) for u, pool in earlier.items() if pool not in listed and u.endswith(".slice")
    ]
    claims += [
        (unit, pool if pool in placed else earlier.get(unit, pool))
        for (pool, _), own in found.items()
        if pool not in doubtful
        for unit in own or ()
    ]
    claims += earlier.items() if doubtful else ()  # It may be the unit that a wrong line meant.
    by_pool = defaultdict(list)
    for unit, pool in sorted(dict(reversed(claims)).items()):
        by_pool[pool].append(unit)
    return dict(by_pool)


def _units_of(draft: Draft, section: str, pool: str, glob: Glob) -> list[str] | None:
    """Gives None, and reports it, for a glob that must find a unit and never has."""
    known, key = draft.facts.units, _FOUND + glob.text
    found = _find(glob, known or {})
    draft.last_found[key] = found[:1] or [*draft.previous.last_found.get(key, ())]
    if known is not None and not draft.last_found[key] and not glob.is_optional:
        message = (
            f"{quote(glob.text)} finds no unit, so no new unit of this line enters the pool; "
            f"{_guess(glob.text, known)}write ?{glob.text} if it may be missing"
        )
        draft.problem(
            section, WaitingError(message, glob.text).about(f"units.{pool}"), f"units.{pool}"
        )
        return None
    # A drop-in can wait for a unit that is installed or started later.
    awaited = Glob(glob.text.replace("@*.", "@."), False)
    return found or ([awaited.text] if awaited.is_plain_name else [])


def _guess(name: str, known: Mapping[str, str]) -> str:
    stems = {unit.rpartition(".")[0]: unit for unit in known}
    close = closest(name.rpartition(".")[0], stems, 0.6)
    return f"did you mean {stems[close]}? Otherwise " if close else ""


def _find(glob: Glob, known: Mapping[str, str]) -> list[str]:
    if glob.is_plain_name:
        if glob.text in known:
            return [known[glob.text]]
        return [glob.text] if template_of(glob.text) in known else []
    found = {unit for name, unit in known.items() if glob.matches(name)}
    return sorted(unit for unit in found if unit.endswith(".service") or _is_top_level_slice(unit))


def earlier_members(previous: Plan) -> dict[str, str]:
    pool_by_cpus = {cpus: pool for pool, cpus in previous.layout.pools.items()}
    return {
        **{name: pool_by_cpus[cpus] for name, cpus in previous.pooled_slices.items()},
        **{service.name: service.pool for service in previous.of(PoolService)},
    }
