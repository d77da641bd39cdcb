"""Turns a Plan into JSON values and back. It reads every format that a release has stored."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

from tuned_epyc.machine import cpuset
from tuned_epyc.policy.format1 import with_history
from tuned_epyc.policy.plan import Allotment, Layout, Plan, Problem, Remark, Section
from tuned_epyc.policy.settings import Setting

VERSION = 2

_FROM_JSON: dict[object, Callable[[Any], Any]] = {
    "CpuSet": cpuset.parse,
    "tuple[str, ...]": tuple,
    "str": str,
    "int": int,
    "bool": bool,
}


def kinds_of_setting(base: type[Setting] = Setting) -> Iterator[type[Setting]]:
    for kind in base.__subclasses__():
        yield from [kind] if "disturbed_by" in vars(kind) else []
        yield from kinds_of_setting(kind)


def encode(plan: Plan) -> dict[str, Any]:
    """CPU sets are left to the JSON encoder's default, which is cpuset.pack."""
    return {
        "version": VERSION,
        **{field.name: getattr(plan, field.name) for field in dataclasses.fields(Plan)},
        "layout": {f.name: getattr(plan.layout, f.name) for f in dataclasses.fields(Layout)},
        "settings": [{"kind": type(s).__name__, **vars(s)} for s in plan.settings],
    }


def decode(document: dict[str, Any]) -> Plan:
    plan = Plan(
        profile=document["profile"],
        layout=_layout(document["layout"]),
        settings=tuple(_settings(document["settings"])),
        notes=tuple(Remark(*remark) for remark in document["notes"]),
    )
    if document["version"] == 1:
        return with_history(plan, [Remark(*problem) for problem in document["problems"]])
    if document["version"] != VERSION:
        raise ValueError(f"it has format {document['version']}")
    return dataclasses.replace(
        plan,
        problems=tuple(Problem(*problem) for problem in document["problems"]),
        sections=tuple(Section(*section) for section in document["sections"]),
        variables=document["variables"],
        allotments=_allotments(document["allotments"]),
        dormant=_allotments(document["dormant"]),
        last_found=document["last_found"],
    )


def _layout(stored: dict[str, Any]) -> Layout:
    pools, unused = (
        {name: cpuset.parse(cpus) for name, cpus in by_pool.items()}
        for by_pool in (stored["pools"], stored.get("unused", {}))
    )
    return Layout(
        stored["isolation"],
        cpuset.parse(stored["housekeeping"]),
        pools,
        unused,
        tuple(stored.get("unbalanced", ())),
        stored.get("homes", {}),
    )


def _allotments(stored: dict[str, list[Any]]) -> dict[str, Allotment]:
    return {
        role: Allotment(request, cpuset.parse(cpus), cpuset.parse(considered), is_listed)
        for role, (request, cpus, considered, is_listed) in stored.items()
    }


def _settings(documents: list[dict[str, Any]]) -> Iterator[Setting]:
    kinds = {kind.__name__: (kind, dataclasses.fields(kind)) for kind in kinds_of_setting()}
    for stored in documents:
        kind, fields = kinds[stored["kind"]]
        yield kind(
            **{f.name: _FROM_JSON[f.type](stored[f.name]) for f in fields if f.name in stored}
        )
