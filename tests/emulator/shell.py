"""make shell: a root shell on an emulated two-socket EPYC, with the package installed."""

import os
import select
import shutil
import sys
import termios
import tty

from .server import Server


def relay(link):
    """Until the guest powers off."""
    keyboard, saved = sys.stdin.fileno(), termios.tcgetattr(sys.stdin)
    tty.setraw(keyboard)
    try:
        while True:
            if keyboard in select.select([keyboard, link], [], [])[0]:
                link.sendall(os.read(keyboard, 4096))
            elif shown := link.recv(4096):
                os.write(sys.stdout.fileno(), shown)
            else:
                return
    finally:
        termios.tcsetattr(keyboard, termios.TCSADRAIN, saved)


def main(release="trixie"):
    if not sys.stdin.isatty():
        sys.exit("make shell needs a terminal.")
    columns, rows = shutil.get_terminal_size()
    with Server(release) as server:
        link = server.plug_console()
        print(f"This is root on Debian {release}, emulated. exit throws the guest away.")
        server.service(
            "shell",
            f"sh -c 'stty cols {columns} rows {rows}; exec bash -l'",
            TTYPath="/dev/hvc0",
            StandardInput="tty",
            User="root",
            WorkingDirectory="/root",
            Environment="TERM=linux",
            ExecStopPost="/bin/systemctl poweroff --force --force",
        )
        relay(link)


if __name__ == "__main__":
    main(*sys.argv[1:])
