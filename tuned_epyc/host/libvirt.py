"""The domains that libvirt has, read from its files so that no daemon need run."""

from __future__ import annotations

import contextlib
import os
from dataclasses import replace
from xml.etree.ElementTree import Element

from tuned_epyc.errors import InputError, quote
from tuned_epyc.machine import memory, xmlfile
from tuned_epyc.machine.tree import Tree
from tuned_epyc.workloads.vms import passthrough, reading
from tuned_epyc.workloads.vms.model import Claim

DAEMONS = ("libvirtd.service", "virtqemud.service")
_MEDIATED = "/sys/bus/mdev/devices"
_DEFINED, _RUNNING = "/etc/libvirt/qemu", "/run/libvirt/qemu"


def read_document(path: str) -> Element:
    """Reads a domain, also out of the status file of a running one."""
    try:
        document = xmlfile.parse_document(xmlfile.read(path))
        root = xmlfile.root_of(document)
        domain = root.find("domain") if root.tag == "domstatus" else root
        if domain is None or domain.tag != "domain":
            raise InputError("it is no libvirt domain; write one with virsh dumpxml")
        reading.claim_of(domain)
    except FileNotFoundError:
        advice = "write one with virsh dumpxml --inactive --security-info NAME"
        raise InputError(f"there is no file {quote(path)}; {advice}") from None
    except InputError as error:
        raise InputError(f"cannot read the domain {quote(path)}: {error}") from None
    return document if domain is root else xmlfile.document_of(domain)


def read_domain(path: str) -> Element:
    return xmlfile.root_of(read_document(path))


def aliases(tree: Tree) -> passthrough.Aliases:
    """Gives the devices behind each mediated device, and each network of SR-IOV functions."""
    found = {}
    for uuid in tree.entries(_MEDIATED):
        found[f"mdev {uuid}"] = tree.link(f"{_MEDIATED}/{uuid}").split("/")[-2:-1]
    for name in _names(tree, f"{_DEFINED}/networks"):
        with contextlib.suppress(OSError, InputError):  # Only root can read them.
            network = xmlfile.parse(xmlfile.read(tree.path(f"{_DEFINED}/networks/{name}.xml")))
            for forward in network.findall("forward"):
                if forward.get("mode") in ("hostdev", "passthrough"):
                    links = (link.attrib["dev"] for link in forward.findall("*[@dev]"))
                    functions = map(passthrough.pci_address, forward.findall("address"))
                    found[f"network {name}"] = [*links, *functions][:1]  # It gets one of them.
    return found


def claims(tree: Tree) -> list[Claim]:
    """A domain that was defined anew while it runs has a claim for now, and one for later.

    Raises PermissionError for an ordinary user, where libvirt has domains.
    """
    found: dict[Claim, Claim] = {}
    default_page = memory.default_page_size(tree)
    for folder in (_DEFINED, _RUNNING):
        for name in sorted(os.listdir(tree.path(folder))) if tree.exists(folder) else ():
            if name.endswith(".xml"):
                domain = read_domain(tree.path(f"{folder}/{name}"))
                claim = reading.claim_of(domain, default_page)
                found[claim] = replace(claim, is_running=folder == _RUNNING)
    return list(found.values())


def defined(tree: Tree) -> list[str]:
    return _names(tree, _DEFINED)


def running(tree: Tree) -> list[str]:
    return _names(tree, _RUNNING)


def autostarted(tree: Tree) -> list[str]:
    return _names(tree, f"{_DEFINED}/autostart")


def _names(tree: Tree, folder: str) -> list[str]:
    return [name.removesuffix(".xml") for name in tree.entries(folder) if name.endswith(".xml")]
