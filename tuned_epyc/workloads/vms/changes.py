"""Lists every difference between a domain as it was and as it is placed."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from xml.etree.ElementTree import Element

from tuned_epyc.errors import some
from tuned_epyc.workloads.vms.elements import text_of

# Each element's attributes and text, by its path.
Contents = Mapping[str, Sequence[str]]


def contents(domain: Element) -> Contents:
    found: dict[str, list[str]] = defaultdict(list)

    def visit(parent: Element, above: str) -> None:
        for element in parent.findall("*"):
            path = f"{above}{element.tag}"
            words = [text_of(element), *(f"{k}={v}" for k, v in element.attrib.items())]
            if element.tag == "vcpupin":
                words = [f"{element.get('vcpu')}:{element.get('cpuset')}"]
            if any(words) or element.find("*") is None:
                found[path].append(" ".join(filter(None, words)) or "present")
            visit(element, f"{path}/")

    visit(domain, "")
    return dict(found)


def between(before: Contents, after: Contents) -> Iterator[str]:
    for path in {**after, **before}:
        old, new = before.get(path, ()), after.get(path, ())
        gone, come = ([w for w in own if w not in other] for own, other in ((old, new), (new, old)))
        if gone or come:
            yield f"<{path}>: {some(gone)} -> {some(come)}"
