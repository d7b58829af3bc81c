"""The command line's entrance and its exit codes."""

import os
import sys
from collections.abc import Sequence
from pkgutil import resolve_name

from perfcore import files, sources
from perfcore.cli import jobs, streams
from perfcore.cli.parser import parse
from perfcore.errors import InputError, PerfcoreError, warn
from perfcore.hardware import catalogue, local
from perfcore.plugins import files as plugin_files


def _run(argv: Sequence[str]) -> None:
    arguments = parse(argv)
    # Under torchrun only rank 0 writes, and other machines need not have the folder.
    if getattr(arguments, "out", None) and not (local.under_torchrun() and int(os.environ["RANK"])):
        files.check_destination(arguments.out)
    if getattr(arguments, "gpu", None) is not None:
        arguments.gpu = catalogue.key_for(arguments.gpu)
    jobs.say_if_gpu_is_unused(arguments)
    resolve_name(arguments.command)(arguments)


def main(argv: Sequence[str] | None = None) -> int:
    """Exit 0 if the command ran, 2 for bad input, 1 for another fault and 130 on Ctrl-C."""
    with streams.checked():
        try:
            try:
                _run(sys.argv[1:] if argv is None else argv)
            finally:  # also when --help or a command's verdict ends it with an exit
                sys.stdout.flush()
        except (PerfcoreError, OSError) as error:
            warn(" ".join(str(error).splitlines()))
            return 2 if isinstance(error, InputError) else 1
        except MemoryError:
            warn("this machine ran out of memory")
            return 1
        except KeyboardInterrupt:
            return 130
        finally:
            sources.shut_down()
            plugin_files.close()
    return 0
