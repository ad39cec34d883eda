"""Confines a function to arguments with a structure. Reproduction scripts include this source."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

Project = Callable[[Any, str], Any]


def projected(value: Any, plan: Any, project: Project) -> Any:
    """`plan` is the name of a structure, or a dict of plans for the items of `value`."""
    if not isinstance(plan, dict):
        return project(value, plan)
    items = value.items() if isinstance(value, dict) else enumerate(value)
    moved = {k: projected(item, plan[k], project) if k in plan else item for k, item in items}
    return moved if isinstance(value, dict) else type(value)(moved.values())


def confined(fn: Any, plan: dict[Any, Any], project: Project) -> Callable[..., Any]:
    def with_structure(*args: Any, **kwargs: Any) -> Any:
        return fn(*projected(args, plan, project), **kwargs)

    return with_structure
