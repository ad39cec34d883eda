"""Reads the `versions` of a known fault."""

from __future__ import annotations

import functools
import sys
from importlib import metadata

from packaging.requirements import InvalidRequirement, Requirement

from gradcheck.errors import UsageError


def are_installed(versions: str) -> bool:
    """Whether requirements such as "torch<2.14; triton>=3" hold. Mere words always do."""
    if not isinstance(versions, str):
        raise UsageError(f"versions={versions!r} will not do: pass text, such as 'torch<2.14'")
    if not any(operator in versions for operator in "<>="):
        return True
    try:
        requirements = [Requirement(part) for part in versions.split(";")]
    except InvalidRequirement:
        raise UsageError(
            f"versions={versions!r} will not do: write requirements with a semicolon between "
            "them, such as 'torch>=2.13,<2.15; triton<4'"
        ) from None
    return all(
        (version := _version_of(each.name)) and each.specifier.contains(version, prereleases=True)
        for each in requirements
    )


def _version_of(name: str) -> str | None:
    """A module may come from a package of another name, as TensorFlow does from `tf-nightly`."""
    return getattr(sys.modules.get(name.lower()), "__version__", None) or _of_package(name)


@functools.cache
def _of_package(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None
