"""The flags of `service`, the command that its unit runs, and where the unit goes."""

from __future__ import annotations

import argparse
import ipaddress
import os
import pwd
import re
import socket
import sys
from collections.abc import Iterator
from pathlib import Path

from dsv41_stream import InputError
from dsv41_stream.common.atomic import write_failure
from dsv41_stream.common.folders import config_home
from dsv41_stream.common.options import Option
from dsv41_stream.common.outputs import OutputKind, check_output, starting_with, writing_output
from dsv41_stream.common.published import locate
from dsv41_stream.tools import serve
from dsv41_stream.tools.common.console import notice
from dsv41_stream.tools.common.flags import flag_words, from_flags
from dsv41_stream.tools.config_file import MODEL, absolute, all_options
from dsv41_stream.tools.serve.command import ServeConfig, needs_a_key, server_config
from dsv41_stream.tools.startup import engine_options

from .units import MARK, NAME, service_unit, socket_unit

SYSTEM_FOLDER = Path("/etc/systemd/system")
UNIT = OutputKind("a unit that this command wrote", starting_with(re.escape(MARK).encode()))
# The variables that decide which files and which GPU the server finds. None holds a secret.
_CARRIED = re.compile(
    r"DSV41_(MODEL|BACKEND|VECTOR_PATH|GRAPHS|BLOCKING_WAITS|CHECK_SECONDS)|"
    r"XDG_(CACHE|CONFIG)_HOME|HF_(HOME|HUB_CACHE)|HSA_\w+|"
    r"(HIP|ROCR|CUDA)_VISIBLE_DEVICES|ROCM_PATH|LD_LIBRARY_PATH|PYTHONPATH"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--install", action="store_true", help="write the unit to systemd's folder")
    add("--force", action="store_true", help="replace a unit that this command did not write")
    add("--socket", action="store_true", help="start the server when its first client connects")
    scope = parser.add_mutually_exclusive_group().add_argument
    scope("--system", action="store_true", help="a unit for the system (default for root)")
    scope("--user", action="store_true", help="a unit for your own systemd (default for others)")
    serve.add_arguments(parser)
    parser.set_defaults(before_config=_use_the_accounts_home)


def run(args: argparse.Namespace) -> None:
    is_system = args.system or (os.geteuid() == 0 and not args.user)
    units = _units(args, _account().pw_name if is_system else None)
    if not args.install:
        print("\n".join(units.values()), end="")
        return
    folder = SYSTEM_FOLDER if is_system else config_home() / "systemd" / "user"
    _install(units, folder, args.force)
    systemctl = "sudo systemctl" if is_system else "systemctl --user"
    if not args.socket and (folder / f"{NAME}.socket").exists():
        notice(
            "An earlier socket unit is still there, and its address replaces --host and --port. "
            f"To turn it off: {systemctl} disable --now {NAME}.socket"
        )
    started = f"{NAME}.socket" if args.socket else NAME
    notice(f"To start it: {systemctl} daemon-reload && {systemctl} enable --now {started}")
    if not is_system:
        notice(
            "To start it at boot: loginctl enable-linger. A user's unit cannot add groups or "
            "raise the limit on locked memory, so for a GPU, install it with sudo instead."
        )


def _account() -> pwd.struct_passwd:
    """Whom the server will run as: the user who typed the command, even after sudo."""
    uid = os.environ.get("SUDO_UID", "") if os.geteuid() == 0 else ""
    try:
        return pwd.getpwuid(int(uid) if uid.isdecimal() else os.geteuid())
    except KeyError:
        raise InputError("This user has no name. Run the command as one that has.") from None


def _use_the_accounts_home() -> None:
    """After sudo, find the config file and the pulled models that the server will find."""
    if os.geteuid() == 0 and "SUDO_UID" in os.environ:
        os.environ["HOME"] = _account().pw_dir


def _units(args: argparse.Namespace, user: str | None) -> dict[str, str]:
    """Each unit's text, by its file name. Raises InputError if the server would not start."""
    config = engine_options(args)
    listening = from_flags(ServeConfig, args)
    if config.distributed:
        raise InputError("A unit runs the server on one machine. Leave out --distributed.")
    has_key_option = args.api_keys or listening.api_key_files or listening.no_api_key
    if "api_keys" in args.given or ("DSV41_API_KEY" in os.environ and not has_key_option):
        raise InputError(
            "Every user can read a unit, so it holds no API key. Put the key in a file, and give "
            "--api-key-file."
        )
    address = _address(listening.host)
    is_guarded = server_config(args).api_keys or listening.no_api_key
    if not (is_guarded or ipaddress.ip_address(address).is_loopback):
        raise needs_a_key(listening.host)
    if args.socket and not listening.port:
        raise InputError("--socket needs a fixed port. Give another --port than 0.")

    model = args.model or os.environ.get("DSV41_MODEL")
    path = locate(model) if model else None
    if path and not os.path.exists(path):  # no error, since a unit waits for its drives
        notice(f"{model} does not exist now. Check the path, unless its drive is not mounted yet.")
    files = [*config.mirrors, *filter(None, [path, config.state_dir])]
    environment = {name: value for name, value in os.environ.items() if _CARRIED.fullmatch(name)}
    if "DSV41_MODEL" in environment:
        environment["DSV41_MODEL"] = absolute("model", environment["DSV41_MODEL"], Path.cwd())
    units = {
        f"{NAME}.service": service_unit(
            [sys.executable, "-P", "-m", "dsv41_stream", "serve", *_serve_arguments(args)],
            dict(sorted(environment.items())),
            user=user,
            drain=listening.drain,
            has_state_dir=config.state_dir is not None,
            files=[os.path.expanduser(file) for file in files],
            has_socket=args.socket,
        )
    }
    if args.socket:
        units[f"{NAME}.socket"] = socket_unit(address, listening.port)
    return units


def _address(host: str) -> str:
    try:
        return str(socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0][4][0])
    except (OSError, UnicodeError):
        raise InputError(f"--host {host} is no address. Give one such as 0.0.0.0.") from None


def _serve_arguments(args: argparse.Namespace) -> Iterator[str]:
    """The flags that were given. The config file's options stay there, so edits to it count."""
    for option in all_options().values():
        if option.name in args.given:
            value = getattr(args, option.name)
            for each in value if option.repeated else [value]:
                yield from _flag(option, each)
    if args.config is not None:
        yield from ("--config", absolute("config", args.config, Path.cwd()))


def _flag(option: Option, value: object) -> list[str]:
    if option.kind == "path":
        value = absolute(option.name, str(value), Path.cwd())
    return [str(value)] if option is MODEL else flag_words(option, value)


def _install(units: dict[str, str], folder: Path, force: bool) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise write_failure(folder, error, InputError) from error
    if not os.access(folder, os.W_OK):
        raise InputError(f"You cannot write to {folder}. Run this with sudo, or with --user.")
    for name in units:  # before either is written
        check_output(folder / name, UNIT, force=force)
    for name, text in units.items():
        with writing_output(folder / name, UNIT, force=force, mode=0o644) as file:
            file.write(text.encode())
        notice(f"Wrote {folder / name}.")
