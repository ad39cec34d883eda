"""What a module held just before it was called, so that the call can be made again.

Its weights are left out, as a check moves those. The rest may change from call to call: buffers,
seeds, flags such as `training`, and tensors that one call leaves for the next.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from gradcheck.frameworks import nests
from gradcheck.frameworks.discovery import reach_of
from gradcheck.frameworks.modules import is_module
from gradcheck.frameworks.objects import Objects
from gradcheck.frameworks.protocol import Framework


class Snapshot:
    """Of all that a module, a function or their arguments lead to."""

    def __init__(self, framework: Framework, *subjects: Any) -> None:
        reach, objects = reach_of(framework, *subjects), Objects(bool, bool)
        self.holders = reach.holders
        self.modules = [item for item in reach.objects if is_module(item)]
        objects.add_owned(self.modules)
        objects.add(reach.objects)
        self._parts, self._state = objects.parts, framework.state_class()

    def keep(self, variables: list[Any]) -> None:
        """Saves these too, and the random streams. The holders are then of no more use."""
        self._state.add(variables)
        self._state.hold_streams()
        self.holders = []

    def items(self) -> Iterator[Any]:
        """All that it held."""
        return (item for part in self._parts for item in part.saved)

    def restore(self, replacements: dict[int, Any]) -> None:
        """With other objects in the place of some, which go by their ids."""
        self._state.restore()
        for part in self._parts:
            saved = part.saved
            part.put(
                [replacements.get(id(item), item) for item in saved] if replacements else saved
            )

    def noting_new_items(self) -> Callable[[], list[Any]]:
        """Gives a function for the leaves that a call then leaves behind, such as a side loss."""
        before = [part.now() for part in self._parts]

        def found() -> list[Any]:
            pairs = zip(self._parts, before, strict=True)
            changed = [(part.now(), set(map(id, old))) for part, old in pairs if part.differs(old)]
            new = (item for now, old in changed for item in now if id(item) not in old)
            return [leaf for item in new for leaf in nests.leaves_of_any(item)]

        return found

    @contextmanager
    def undone_afterwards(self) -> Iterator[None]:
        """Whatever is restored in here, the objects end up as they are now."""
        now = [(part, part.now()) for part in self._parts]
        try:
            yield
        finally:
            for part, items in now:
                part.put(items)
