"""Reads and writes single values in libvirt's domain XML."""

from __future__ import annotations

import re
from xml.etree.ElementTree import Element, SubElement

from tuned_epyc.errors import InputError, quote
from tuned_epyc.machine import cpuset
from tuned_epyc.machine.cpuset import CpuSet


def size_of(element: Element | None, attribute: str = "") -> int:
    """Gives bytes. To libvirt, KB is 1,000 bytes, and both K and KiB are 1,024."""
    if element is None:
        return 0
    number = (element.get(attribute) if attribute else text_of(element)) or ""
    unit = element.get("unit", "KiB").lower()
    match = re.fullmatch(r"b|bytes?|([kmgtpe])(ib|b)?", unit)
    if not match or not re.fullmatch(r"[0-9]{1,20}", number.strip()):
        raise InputError(f"<{element.tag}> has the size {quote(number + ' ' + unit)}")
    base = 1000 if match[2] == "b" else 1024
    return int(int(number) * base ** " kmgtpe".index(match[1] or " "))


def set_size(element: Element, amount: int, attribute: str = "") -> None:
    if attribute:
        element.set(attribute, str(amount >> 10))
    else:
        set_text(element, str(amount >> 10))
    element.set("unit", "KiB")


def text_of(element: Element | None) -> str:
    """A comment may stand in the middle of a value."""
    if element is None:
        return ""
    return "".join([element.text or "", *(child.tail or "" for child in element)]).strip()


def set_text(element: Element, text: str) -> None:
    if text_of(element) != text:
        element.text = text
        for comment in element:
            comment.tail = None


def parse_numbers(text: str) -> CpuSet:
    """libvirt's lists may exclude, as in 0-7,^3."""
    parts = re.sub(r"\s", "", text).split(",")
    wanted = cpuset.parse(",".join(part for part in parts if not part.startswith("^")))
    return wanted - cpuset.parse(",".join(part[1:] for part in parts if part.startswith("^")))


def numbers(element: Element | None, attribute: str) -> CpuSet:
    return parse_numbers("" if element is None else element.get(attribute, ""))


def set_numbers(element: Element, attribute: str, wanted: CpuSet) -> None:
    """A list that says the same in other words stays as it is."""
    if numbers(element, attribute) != wanted:
        element.set(attribute, cpuset.pack(wanted))


def integer(text: str, what: str) -> int:
    """It reads as C does: 0x starts a hexadecimal number, and 0 an octal one."""
    text = text.strip().lower()
    if not re.fullmatch(r"0x[0-9a-f]{1,8}|0[0-7]{0,9}|[1-9][0-9]{0,9}", text):
        raise InputError(f"{what} is {quote(text)}; write a whole number")
    return int(text, 8 if re.match("0[0-7]", text) else 0)


def child(parent: Element, tag: str, **key: str) -> Element:
    """Finds the child with these attributes. A new one goes after the last of its kind."""
    siblings = parent.findall(tag)
    for sibling in siblings:
        if all(sibling.get(name, "").strip() == value for name, value in key.items()):
            return sibling
    if not siblings:
        return SubElement(parent, tag, key)
    parent.insert([*parent].index(siblings[-1]) + 1, new := Element(tag, key))
    return new


def remove(domain: Element, path: str) -> None:
    """Removes what the path finds, and its parent if nothing else is in that."""
    above, _, tag = path.rpartition("/")
    for parent in domain.findall(above):
        found = parent.findall(tag)
        parent[:] = [element for element in parent if element not in found]
        if found and len(parent) == 0 and parent in domain:
            domain.remove(parent)
