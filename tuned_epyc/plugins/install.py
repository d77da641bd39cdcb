"""Puts the plugins and profiles where TuneD looks, and takes them away. The packages use it too."""

from __future__ import annotations

import filecmp
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from tuned_epyc.errors import HostError, InputError, some
from tuned_epyc.host import journal, plans, reconciler, rollback, service_files
from tuned_epyc.host.system import STATE_FOLDER, Host
from tuned_epyc.host.systemd import TUNED_UNIT, Systemd
from tuned_epyc.plugins import locate, unit_files

MANIFEST = "/var/lib/tuned-epyc/installed"
_VARIABLES = Path("/etc/tuned")


class Places(NamedTuple):
    site: Path  # Holds the tuned package.
    profiles: Sequence[Path]


def find_places(site: str | None, profiles: Sequence[str]) -> Places:
    """Asks this host's TuneD for what is not given."""
    if not profiles:
        locate.make_importable()
        profiles = locate.profile_folders()[:1]
    return Places(Path(site) if site else locate.daemon_package().parent, [*map(Path, profiles)])


def _copies(places: Places, root: Path) -> Iterator[tuple[Path, Path]]:
    """Each source, and where it goes."""
    # The daemon runs as root, so it gets its own copy, never a link into someone's environment.
    library = places.site / locate.PACKAGE.name
    if _under(root, library).resolve() != locate.PACKAGE.resolve():
        for source in sorted(locate.PACKAGE.rglob("*.py")):
            yield source, library / source.relative_to(locate.PACKAGE)
        for source in sorted(locate.bundled_profiles().glob("*/*.conf")):
            yield source, library / "profiles" / source.parent.name / source.name
    for kind, folder in (("plugin", "plugins"), ("function", "profiles/functions")):
        for source in sorted(locate.PACKAGE.glob(f"plugins/{kind}_*.py")):
            yield source, places.site / "tuned" / folder / source.name
    for source in sorted(locate.bundled_profiles().glob("*/tuned.conf")):
        for profiles in places.profiles:
            yield source, profiles / source.parent.name / source.name


def _variables_files() -> Iterator[tuple[Path, Path]]:
    for source in sorted(locate.bundled_profiles().glob("*/*-variables.conf")):
        yield source, _VARIABLES / source.name


def _under(root: Path, path: Path) -> Path:
    return root / path.absolute().relative_to("/")


def copy_files(places: Places, root: Path) -> None:
    new = ((source, path) for source, path in _variables_files() if not _under(root, path).exists())
    for source, path in [*_copies(places, root), *new]:
        Host(str(root)).save(str(path.absolute()), source.read_text())
    for name, text in unit_files.FILES.items():
        Host(str(root)).save(name, text)
    _under(root, Path(unit_files.GENERATOR)).chmod(0o755)


def install(host: Host, places: Places) -> None:
    root = Path(host.path("/"))
    paths = [*(path for _, path in _copies(places, root)), *map(Path, unit_files.FILES)]
    earlier = [Path(line) for line in host.get(MANIFEST).splitlines()]
    if not earlier and any(host.exists(str(path)) for path in paths):
        raise InputError("a package has installed tuned-epyc already; remove it, or use it")
    needs_link = host.exists("/lib/systemd/system-generators") and not host.link("/lib")
    paths += [Path(unit_files.GENERATOR_LINK)] if needs_link else []
    host.save(MANIFEST, "".join(f"{path}\n" for path in dict.fromkeys([*paths, *earlier])))
    copy_files(places, root)
    if needs_link and not host.link(unit_files.GENERATOR_LINK):
        host.symlink(unit_files.GENERATOR_LINK, unit_files.GENERATOR)
    _remove(host, [path for path in earlier if path not in paths])
    _restart_if_loaded(host)


def uninstall(host: Host) -> list[Path]:
    """Returns the variables files that stay because they were edited."""
    paths = [Path(line) for line in host.get(MANIFEST).splitlines()]
    if not paths:
        raise InputError("tuned-epyc install has put nothing here; for a package, use rpm or dpkg")
    deactivate(host)
    edited = []
    for source, path in _variables_files():
        if host.exists(str(path)) and not filecmp.cmp(source, host.path(str(path)), shallow=False):
            edited.append(path)
        else:
            paths.append(path)
    _remove(host, [*paths, Path(MANIFEST)])
    _restart_if_loaded(host)
    _remove(host, [Path(journal.LOCK)])
    return edited


def deactivate(host: Host) -> None:
    """Leaves TuneD with no profile, if the one that it has needs us."""
    locate.make_importable()
    from tuned.utils.commands import commands

    post_loaded = locate.with_post_loaded(None)
    if _needs_us(host, locate.saved_profile()):
        subprocess.run(["tuned-adm", "off"], capture_output=True, check=False)
        # Without a daemon to ask, tuned-adm leaves the profile to come back at the next boot.
        commands().save_active_profile(None, True)
        if _needs_us(host, post_loaded):
            commands().save_post_loaded_profile(None)
    if host.exists(STATE_FOLDER) and (failures := reconciler.restore(host)):
        raise HostError(f"{some(failures)}; run tuned-epyc restore again, or reboot")
    if Systemd(host).is_running and Systemd(host).loaded(rollback.FINISHER):
        Systemd(host).stop_alone(rollback.FINISHER)
    if Systemd(host).is_running and Systemd(host).loaded(unit_files.TIMER):
        Systemd(host).stop_alone(unit_files.TIMER)
    host.remove(f"/etc/systemd/system/timers.target.wants/{unit_files.TIMER}")
    service_files.keep_for_boot(host, {})
    _remove(host, [Path(plans.REMEMBERED)])


def _needs_us(host: Host, profile: str) -> bool:
    from tuned_epyc.plugins import loader

    try:
        return bool(profile and loader.plugins_used(profile))
    except InputError:
        return plans.is_applied(host)


def _remove(host: Host, paths: Sequence[Path]) -> None:
    """Removes files with their bytecode, and the directories that exist only for them."""
    for path in paths:
        file = Path(host.path(str(path)))
        for doomed in (file, *file.parent.glob(f"__pycache__/{file.stem}.*.pyc")):
            doomed.unlink(missing_ok=True)
        for folder in (path.parent / "__pycache__", *path.parents):
            if "epyc" in str(folder) or folder.name == f"{TUNED_UNIT}.d":
                host.remove_if_empty(str(folder))


def _restart_if_loaded(host: Host) -> None:
    """A daemon keeps the code that it has imported, and systemd the unit that it has read."""
    systemd = Systemd(host)
    if not systemd.is_running:
        return
    try:
        is_read = unit_files.DROP_IN in systemd.get(TUNED_UNIT, "DropInPaths")
        if is_read != host.exists(unit_files.DROP_IN):
            systemd.reload()
        if host.exists(STATE_FOLDER):
            systemd.restart_if_running(TUNED_UNIT)
    except HostError as error:
        raise error.about("the files are done, but TuneD still needs a restart") from None
