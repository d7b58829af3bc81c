"""`perfcore serve`: hand the process over to Streamlit."""

import json
import os
import socket
import sys
from collections.abc import Sequence
from pathlib import Path

from perfcore.errors import InputError, quoted
from perfcore.hardware import local
from perfcore.plugins import files as plugin_files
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


def serve(
    host: str,
    port: int,
    token: str | None,
    traces: Sequence[Path] = (),
    plugins: Sequence[Path] = (),
    public_url: str | None = None,
) -> None:
    if public := PublicUrl.parse(public_url) if public_url else PublicUrl.from_environment():
        os.environ[VARIABLE] = str(public)
    for path in traces:
        files.expand([path])
    os.environ[files.LAUNCH_VARIABLE] = json.dumps([str(path.resolve()) for path in traces])
    os.environ[plugin_files.LAUNCH_VARIABLE] = json.dumps([str(p.absolute()) for p in plugins])
    if token:
        os.environ["PERFCORE_TOKEN"] = token
    if notice := local.cpu_notice():
        print(f"perfcore: {notice}", file=sys.stderr, flush=True)
    options = [f"--server.address={host}", f"--server.port={port}"]
    os.execv(
        sys.executable, [sys.executable, "-P", "-m", "streamlit", "run", str(app_path()), *options]
    )
