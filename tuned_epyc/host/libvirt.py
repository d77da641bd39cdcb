"""The domains that libvirt has, read from its files so that no daemon need run."""

from __future__ import annotations

import os
from xml.etree.ElementTree import Element

from tuned_epyc.errors import InputError, quote
from tuned_epyc.machine import memory, xmlfile
from tuned_epyc.machine.tree import Tree
from tuned_epyc.workloads import domain_xml
from tuned_epyc.workloads.vms import Claim

DAEMONS = ("libvirtd.service", "virtqemud.service")
_DEFINED, _RUNNING = "/etc/libvirt/qemu", "/run/libvirt/qemu"


def read_domain(path: str) -> Element:
    try:
        root = xmlfile.parse(xmlfile.read(path))
        domain = root.find("domain") if root.tag == "domstatus" else root
        if domain is None or domain.tag != "domain":
            raise InputError("it is no libvirt domain; write one with virsh dumpxml")
        domain_xml.claim_of(domain)
    except FileNotFoundError:
        advice = "write one with virsh dumpxml --inactive --security-info NAME"
        raise InputError(f"there is no file {quote(path)}; {advice}") from None
    except InputError as error:
        raise InputError(f"cannot read the domain {quote(path)}: {error}") from None
    return domain


def claims(tree: Tree) -> list[Claim]:
    """Raises PermissionError for an ordinary user, where libvirt has domains."""
    found, default_page = {}, memory.default_page_size(tree)
    for folder in (_DEFINED, _RUNNING):
        for name in sorted(os.listdir(tree.path(folder))) if tree.exists(folder) else ():
            if name.endswith(".xml"):
                domain = read_domain(tree.path(f"{folder}/{name}"))
                found[name] = domain_xml.claim_of(
                    domain, default_page, is_running=folder == _RUNNING
                )
    return list(found.values())


def defined(tree: Tree) -> list[str]:
    return _names(tree, _DEFINED)


def running(tree: Tree) -> list[str]:
    return _names(tree, _RUNNING)


def autostarted(tree: Tree) -> list[str]:
    return _names(tree, f"{_DEFINED}/autostart")


def _names(tree: Tree, folder: str) -> list[str]:
    return [name.removesuffix(".xml") for name in tree.entries(folder) if name.endswith(".xml")]
