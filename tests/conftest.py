import os

import pytest

from perfcore.hardware import local

if not local.gpus():
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined, so before any import


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not local.gpus():
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))
