"""torchrun's key-value store, for a parent that must not import torch. Runs in a child process."""

import os
from collections.abc import Sequence
from datetime import timedelta
from functools import cache

from torch.distributed import PrefixStore, Store, TCPStore  # type: ignore[attr-defined]

from perfcore.processes.child import Report


@cache
def _store() -> Store:
    """As `init_process_group` finds it, but without waiting for every rank to arrive."""
    agent_hosts = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    store = TCPStore(
        os.environ["MASTER_ADDR"],
        int(os.environ["MASTER_PORT"]),
        is_master=not agent_hosts and os.environ["RANK"] == "0",
        timeout=timedelta(seconds=60),
        wait_for_workers=False,
    )
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    return PrefixStore(f"perfcore/{attempt}", store)


def put(report: Report, key: str, value: bytes) -> None:
    _store().set(key, value.decode())


def get(report: Report, keys: Sequence[str]) -> list[bytes | None]:
    return [_store().get(key) if _store().check([key]) else None for key in keys]


def add(report: Report, key: str, amount: int) -> int:
    return _store().add(key, amount)
