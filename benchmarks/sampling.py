"""A pytest plugin that keeps one op in GRADCHECK_SAMPLE, chosen by name alike in every release."""

import os
import zlib


def pytest_collection_modifyitems(items):
    every = int(os.environ["GRADCHECK_SAMPLE"])
    items[:] = [i for i in items if zlib.crc32(i.name.partition("[")[0].encode()) % every == 0]
