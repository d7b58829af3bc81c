"""`perfcore serve`: hand the process over to Streamlit."""

import argparse
import json
import os
import socket
import sys
from pathlib import Path

from perfcore.cli.experiments import load_plugins
from perfcore.errors import InputError, quoted, warn
from perfcore.hardware import catalogue, local
from perfcore.plugins import files as plugin_files
from perfcore.plugins import offered_models
from perfcore.server.public_url import VARIABLE, PublicUrl
from perfcore.traces import files


def app_path() -> Path:
    """The checkout's app.py if there is one: an editable install also holds a stale copy."""
    package = Path(__file__).parents[1]
    in_checkout = (package / "kernels").is_symlink()
    return package.parent / "app.py" if in_checkout else package / "_app" / "app.py"


def check_address(host: str, port: int) -> None:
    if not 0 < port < 2**16:
        raise InputError(f"the port must be from 1 to 65535, got {port}")
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        socket.create_server((host, port), family=family).close()
    except (OSError, TypeError) as error:
        cause = str(getattr(error, "strerror", error)).split(" (")[0]
        raise InputError(f"cannot listen on {quoted(host)} port {port}: {cause}") from None


def serve(arguments: argparse.Namespace) -> None:
    check_address(arguments.host, arguments.port)
    offered_models.launch_with(arguments.model)
    load_plugins(arguments)  # to refuse a faulty one here; the server loads them for itself
    plugin_files.close()
    for path in arguments.card:
        catalogue.add_file(path)
    catalogue.catalogue()  # a faulty card file in the home folder is refused here too
    traces, plugins, public_url = arguments.trace, arguments.plugin, arguments.public_url
    if public := PublicUrl.parse(public_url) if public_url else PublicUrl.from_environment():
        os.environ[VARIABLE] = str(public)
    for path in traces:
        files.expand([path])
    os.environ[files.LAUNCH_VARIABLE] = json.dumps([str(path.resolve()) for path in traces])
    os.environ[plugin_files.LAUNCH_VARIABLE] = json.dumps([str(p.absolute()) for p in plugins])
    if arguments.token:
        os.environ["PERFCORE_TOKEN"] = arguments.token
    if notice := local.cpu_notice():
        warn(notice)
    options = [f"--server.address={arguments.host}", f"--server.port={arguments.port}"]
    os.execv(
        sys.executable, [sys.executable, "-P", "-m", "streamlit", "run", str(app_path()), *options]
    )
