"""Reads XML from users within limits, and writes it back."""

from __future__ import annotations

from xml.etree import ElementTree
from xml.etree.ElementTree import Element
from xml.parsers import expat

from tuned_epyc.errors import InputError

MAX_BYTES = 32 << 20
MAX_DEPTH = 64


def read(path: str) -> bytes:
    with open(path, "rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise InputError(f"it is past the limit of {MAX_BYTES >> 20} MiB")
    return data


def parse(data: bytes) -> Element:
    return root_of(parse_document(data))


def parse_document(data: bytes) -> Element:
    """The result holds the root, and the comments around it.

    Namespaces are not resolved, so each prefix and declaration is written back as it came.
    """
    # Entities can grow without bound. Dropping NULs finds them in UTF-16 too.
    if b"<!ENTITY" in data.replace(b"\0", b""):
        raise InputError("it declares XML entities, which are not accepted")
    builder = ElementTree.TreeBuilder(insert_comments=True, insert_pis=True)
    parser = expat.ParserCreate()
    parser.StartElementHandler, parser.EndElementHandler = builder.start, builder.end
    parser.CharacterDataHandler, parser.CommentHandler = builder.data, builder.comment
    parser.ProcessingInstructionHandler = builder.pi
    document = builder.start("document", {})
    try:
        parser.Parse(data.lstrip(), True)
    except (expat.ExpatError, LookupError, ValueError) as error:
        raise InputError(f"it is not well-formed XML ({error})") from None
    level = [document]
    for _ in range(MAX_DEPTH + 1):
        level = [child for element in level for child in element]
    if level:
        raise InputError(f"it nests past the limit of {MAX_DEPTH} elements")
    return document


def document_of(root: Element) -> Element:
    document = Element("document")
    document.append(root)
    return document


def root_of(document: Element) -> Element:
    return next(element for element in document if isinstance(element.tag, str))


def render(document: Element) -> str:
    """A value with a comment in it gets no indent, which would become part of it."""
    texts = [(e, e.text, [c.tail for c in e]) for e in root_of(document).iter() if len(e)]
    ElementTree.indent(root_of(document))
    for element, text, tails in texts:
        if "".join(filter(None, [text, *tails])).strip():
            element.text = text
            for child, tail in zip(element, tails):
                child.tail = tail
    return "\n".join(ElementTree.tostring(part, encoding="unicode").strip() for part in document)
