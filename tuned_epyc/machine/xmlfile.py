"""XML from users, read within limits and written back."""

from __future__ import annotations

import re
from xml.etree import ElementTree

from tuned_epyc.errors import InputError

MAX_BYTES = 32 << 20
MAX_DEPTH = 64


def read(path: str) -> bytes:
    with open(path, "rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise InputError(f"it is past the limit of {MAX_BYTES >> 20} MiB")
    return data


class _Builder(ElementTree.TreeBuilder):
    def start_ns(self, prefix: str, uri: str) -> None:
        """Lets render write a namespace with the prefix that it came with."""
        if prefix and not re.fullmatch(r"ns\d+", prefix):
            ElementTree.register_namespace(prefix, uri)


def parse(data: bytes) -> ElementTree.Element:
    # Entities can grow without bound. Dropping NULs finds them in UTF-16 too.
    if b"<!ENTITY" in data.replace(b"\0", b""):
        raise InputError("it declares XML entities, which are not accepted")
    parser = ElementTree.XMLParser(target=_Builder(insert_comments=True))
    try:
        root = ElementTree.fromstring(data.lstrip(), parser)
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise InputError(f"it is not well-formed XML ({error})") from None
    level = [root]
    for _ in range(MAX_DEPTH):
        level = [child for element in level for child in element]
    if level:
        raise InputError(f"it nests past the limit of {MAX_DEPTH} elements")
    return root


def render(root: ElementTree.Element) -> str:
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding="unicode").rstrip()
