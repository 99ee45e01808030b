"""The text of the units. systemd.syntax(7) and systemd.service(5) have the rules for quoting."""

from __future__ import annotations

import grp
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress

NAME = "dsv41-stream"
MARK = "# Written by `dsv41-stream service`."
STATE_FOLDER = f"{NAME}/conversations"  # systemd makes it under %S, such as /var/lib
GPU_GROUPS = ("render", "video")
SAVE_SECONDS = 120  # after the drain, to save the conversations and free the memory
_HEAD = f"{MARK} Put your own changes in `systemctl edit {NAME}`."


def service_unit(
    command: Sequence[str],
    environment: Mapping[str, str],
    *,
    user: str | None,
    drain: float,
    has_state_dir: bool,
    files: Sequence[str],
    has_socket: bool,
) -> str:
    """A system unit that runs `command` as `user`. With None, a unit for a user's own systemd.

    It starts once the drives of `files` are mounted.
    """
    state = [] if has_state_dir else ["--state-dir", f"%S/{STATE_FOLDER}"]
    lines = [_HEAD, "[Unit]", "Description=dsv41-stream server"]
    if user:
        lines += ["Wants=network-online.target", "After=network-online.target"]
        lines += [f"RequiresMountsFor={_quoted(path)}" for path in _mounts_of(files)]
    if has_socket:
        lines += [f"Requires={NAME}.socket", f"After={NAME}.socket"]
    lines += [
        "StartLimitIntervalSec=10min",
        "StartLimitBurst=5",
        "",
        "[Service]",
        "# The server extends the start's time limit for as long as it loads.",
        "Type=notify",
        f"ExecStart={' '.join([*_command(command), *state])}",
        *(f"Environment={_quoted(f'{name}={value}')}" for name, value in environment.items()),
    ]
    if user:  # a user's systemd cannot change these
        lines += [f"User={user}", f"SupplementaryGroups={' '.join(_existing(GPU_GROUPS))}"]
    lines += [
        "# To pin the expert cache.",
        "LimitMEMLOCK=infinity",
        "# A core dump would be as large as the budget.",
        "LimitCORE=0",
        f"StateDirectory={STATE_FOLDER}",
        "StateDirectoryMode=0700",
        f"SyslogIdentifier={NAME}",
        "Restart=on-failure",
        "RestartSec=10",
        "# The server stops feeding the watchdog while /health reports an error.",
        "WatchdogSec=120",
        "WatchdogSignal=SIGTERM",
        "# At SIGTERM it finishes its requests, and then saves its conversations.",
        "KillMode=mixed",
        f"TimeoutStopSec={int(drain) + SAVE_SECONDS}",
        "SuccessExitStatus=143",
        "",
        "[Install]",
        f"WantedBy={'multi-user' if user else 'default'}.target",
    ]
    return "\n".join(lines) + "\n"


def socket_unit(address: str, port: int) -> str:
    """A unit that listens at this IP address, and starts the service for its first client."""
    lines = [
        _HEAD,
        "[Unit]",
        "Description=Port of the dsv41-stream server",
        "",
        "[Socket]",
        f"ListenStream={f'[{address}]' if ':' in address else address}:{port}",
        "# The address may not be up yet.",
        "FreeBind=yes",
        "",
        "[Install]",
        "WantedBy=sockets.target",
    ]
    return "\n".join(lines) + "\n"


def _command(words: Sequence[str]) -> list[str]:
    # systemd refuses a program with quotes in its path, and SELinux one in a home folder.
    if "=" not in words[0]:  # which env would take for a variable
        words = ["/usr/bin/env", *words]
    return [_quoted(word.replace("$", "$$")) for word in words]


def _quoted(word: str) -> str:
    """One word of a line, whatever it holds. A `%` would start a specifier."""
    word = word.replace("%", "%%")
    if re.fullmatch(r"[\w@%+=:,./-]+", word, re.ASCII):
        return word
    return f'"{"".join(map(_escaped, word))}"'


def _escaped(character: str) -> str:
    if character in '"\\':
        return f"\\{character}"
    if character.isprintable():
        return character
    return "".join(f"\\x{byte:02x}" for byte in os.fsencode(character))


def _mounts_of(files: Sequence[str]) -> list[str]:
    """The mount points of these files, other than /."""
    mounts = set()
    for path in map(os.path.realpath, files):
        while not os.path.ismount(path):
            path = os.path.dirname(path)
        mounts.add(path)
    return sorted(path for path in mounts - {"/"} if path.isprintable())  # it knows no \x


def _existing(groups: Sequence[str]) -> list[str]:
    """A unit that names a missing group fails to start."""
    found = []
    for name in groups:
        with suppress(KeyError):
            found.append(grp.getgrnam(name).gr_name)
    return found
