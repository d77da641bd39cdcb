"""Finds this host's TuneD and its directories, from any Python."""

from __future__ import annotations

import importlib.util
import logging
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from tuned_epyc.errors import HostError

PACKAGE = Path(__file__).parent.parent
_ASK = "import tuned.consts as c; print(c.__file__)"


def bundled_profiles() -> Path:
    """They are inside the package once it is installed, and beside it in a checkout."""
    installed = PACKAGE / "profiles"
    return installed if installed.is_dir() else PACKAGE.parent / "profiles"


def daemon_package() -> Path:
    """Finds the tuned package of the interpreter that runs the daemon."""
    search = os.pathsep.join(["/usr/sbin", "/usr/bin", os.environ.get("PATH", "")])
    if script := shutil.which("tuned", path=search):
        with open(script, errors="replace") as file:
            interpreter = file.readline().removeprefix("#!").split()
        ask = [*interpreter, "-I", "-c", _ASK]
        answer = subprocess.run(ask, capture_output=True, text=True, check=False)
        if answer.returncode == 0:
            return Path(answer.stdout.strip()).parent
    raise HostError(
        "TuneD is not installed; install your distribution's tuned package, which starts it. "
        "To plan without it, see 'Planning on a laptop' in docs/installing.md"
    )


def make_importable() -> None:
    """Lets the command import TuneD, which a virtual environment does not see."""
    spec = importlib.util.find_spec("tuned")
    if spec and spec.origin:
        if not Path(spec.origin).with_name("consts.py").exists():
            raise HostError(f"{spec.origin} is not TuneD; remove it with pip uninstall tuned")
    else:
        sys.path.append(str(daemon_package().parent))
    import tuned.logs  # noqa: F401 - It sets the class of the logger below.

    logging.getLogger("tuned").setLevel(logging.ERROR)


def profile_folders() -> list[str]:
    """Later ones win. The version does not give the layout: each build sets its own."""
    from tuned import consts
    from tuned.utils.global_config import GlobalConfig

    if hasattr(consts, "LOAD_DIRECTORIES"):
        return list(consts.LOAD_DIRECTORIES)
    if not os.path.exists(consts.GLOBAL_CONFIG_FILE):
        return list(consts.CFG_DEF_PROFILE_DIRS)
    return list(GlobalConfig().get_list(consts.CFG_PROFILE_DIRS, consts.CFG_DEF_PROFILE_DIRS))


def saved_profile() -> str:
    """Gives the profile that TuneD has applied, and will apply when it next starts."""
    from tuned.utils.commands import commands

    return with_post_loaded(commands().get_active_profile()[0])


def with_post_loaded(profile: str | None) -> str:
    """TuneD adds the one in /etc/tuned/post_loaded_profile to whichever is chosen."""
    from tuned.utils.commands import commands

    return " ".join(filter(None, [profile, commands().get_post_loaded_profile()]))


def runs_as_daemon() -> bool:
    """With daemon=0, TuneD applies a profile and ends."""
    from tuned import consts

    return bool(_main_config().get_bool(consts.CFG_DAEMON, consts.CFG_DEF_DAEMON))


def rolls_back_on_exit() -> bool:
    from tuned import consts

    # The option came with TuneD 2.21.
    is_kept = hasattr(consts, "CFG_ROLLBACK") and _main_config().get("rollback") == "not_on_exit"
    return runs_as_daemon() and not is_kept


def _main_config() -> Any:
    from tuned import consts
    from tuned.utils.global_config import GlobalConfig

    is_there = os.path.exists(consts.GLOBAL_CONFIG_FILE)
    return GlobalConfig(consts.GLOBAL_CONFIG_FILE if is_there else os.devnull)


def command_to_apply_again() -> list[str]:
    from tuned.utils.commands import commands

    profile, is_manual = commands().get_active_profile()
    if profile and is_manual is not False:
        return ["tuned-adm", "profile", *profile.split()]
    return ["tuned-adm", "auto_profile"]
