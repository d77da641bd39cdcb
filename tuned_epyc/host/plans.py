"""The applied plan, stored beside the journal for the command and for the next apply."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Callable, Iterator
from typing import Any

from tuned_epyc.errors import EpycError, HostError
from tuned_epyc.host.journal import STATE_FOLDER, JournalError
from tuned_epyc.host.system import Host
from tuned_epyc.machine import cpuset
from tuned_epyc.machine.tree import Tree
from tuned_epyc.policy.plan import Layout, Plan, Remark
from tuned_epyc.policy.settings import Setting

PLAN = f"{STATE_FOLDER}/plan.json"
VERSION = 1

_FROM_JSON: dict[object, Callable[[Any], Any]] = {
    "CpuSet": cpuset.parse,
    "tuple[str, ...]": tuple,
    "str": str,
    "int": int,
    "bool": bool,
}


def save(host: Host, plan: Plan) -> None:
    document = {
        "version": VERSION,
        "profile": plan.profile,
        "layout": {
            field.name: getattr(plan.layout, field.name) for field in dataclasses.fields(Layout)
        },
        "settings": [
            {"kind": type(setting).__name__, **vars(setting)} for setting in plan.settings
        ],
        "problems": plan.problems,
        "notes": plan.notes,
    }
    try:
        host.save(PLAN, json.dumps(document, default=cpuset.pack) + "\n")
    except OSError as error:
        raise JournalError(f"cannot write {PLAN}: {error.strerror}; make room there") from None


def load(tree: Tree) -> Plan | None:
    if not tree.exists(PLAN):
        return None
    try:
        document = json.loads(tree.read(PLAN))
        if document["version"] == VERSION:
            return _decode(document)
    except (OSError, ValueError, LookupError, TypeError, AttributeError, EpycError):
        pass
    raise HostError(f"{PLAN} cannot be read; apply the profile again with tuned-adm profile")


def _decode(document: dict[str, Any]) -> Plan:
    kinds = {kind.__name__: (kind, dataclasses.fields(kind)) for kind in _subclasses(Setting)}
    settings = []
    for stored in document["settings"]:
        kind, fields = kinds[stored["kind"]]
        values = {f.name: _FROM_JSON[f.type](stored[f.name]) for f in fields if f.name in stored}
        settings.append(kind(**values))
    layout = document["layout"]
    pools = {name: cpuset.parse(cpus) for name, cpus in layout["pools"].items()}
    return Plan(
        profile=document["profile"],
        layout=Layout(layout["isolation"], cpuset.parse(layout["housekeeping"]), pools),
        settings=tuple(settings),
        problems=tuple(Remark(*remark) for remark in document["problems"]),
        notes=tuple(Remark(*remark) for remark in document["notes"]),
    )


def _subclasses(kind: type[Setting]) -> Iterator[type[Setting]]:
    for subclass in kind.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)
