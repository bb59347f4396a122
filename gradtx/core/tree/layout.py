"""What each entry of a stage's state is for. Code that edits or places a state reads only this."""

import dataclasses
import enum
from collections.abc import Callable, Container, Mapping, Sequence
from typing import TypeAlias

from gradtx.core.leaf.codec import Codec
from gradtx.core.spec.slots import LEAF_COUNTS, Shape
from gradtx.paths import Path

Axes: TypeAlias = tuple[int | None, ...]
"""For each axis of an array, the parameter's axis that it runs along, if any."""


class Role(enum.Enum):
    SLOT = enum.auto()
    """A tree like the parameters, of what the stage has seen of each leaf."""
    STAMP = enum.auto()
    """A tree like the parameters, with the value of another entry at each row's last touch."""
    HISTORY = enum.auto()
    """A tree like the parameters, of what each leaf's last steps did to its idle rows."""
    SHARED = enum.auto()
    """What the stage has seen of the whole tree."""
    COUNT = enum.auto()
    """The whole tree's steps."""
    LEAF_COUNT = enum.auto()
    """An array that sums over each leaf's steps, with one row for each leaf that has slots."""
    SETTING = enum.auto()
    """What the user has set."""
    LASTING = enum.auto()
    """Like ``SHARED``, but it never starts again, since its values must not repeat."""


@dataclasses.dataclass(frozen=True)
class Entry:
    """One key of a stage's state. Keys that have no entry are kept as they are.

    Attributes:
        codec: For a tree like the parameters, how it is stored. That may take further keys.
        source: For a stamp, the entry that it copies.
        buffers: Where a leaf may have a dict of arrays in place of one: for each of its keys, a
            function from the parameter's shape to that array's axes.
    """

    role: Role
    codec: Codec | None = None
    source: str = ""
    buffers: Mapping[str, Callable[[Shape], Axes]] = dataclasses.field(default_factory=dict)

    def leaf_of(self, path: Path, leaves: Container[Path]) -> Path:
        """The parameter, among ``leaves``, of the array at this path within the entry."""
        return path[:-1] if path not in leaves and path[-1:] and path[-1] in self.buffers else path

    def arrays_of(self, leaf: Path, shape: Shape) -> dict[Path, Axes | None]:
        """Where in the stage's state this entry may have arrays for a leaf, and their axes."""
        if not (codec := self.codec):
            return {}
        buffers = {(codec.name, *leaf, key): axes(shape) for key, axes in self.buffers.items()}
        return {**buffers, **{(key, *leaf): codec.axes_of(key, shape) for key in codec.keys}}


Layout: TypeAlias = Mapping[str, Entry]


def slot_entries(codecs: Sequence[Codec]) -> dict[str, Entry]:
    """Slots, with the step counts that go with them."""
    entries = {codec.name: Entry(Role.SLOT, codec) for codec in codecs}
    return {LEAF_COUNTS: Entry(Role.LEAF_COUNT), **entries} if entries else {}


def keys_of(layout: Layout) -> set[str]:
    return {key for name, x in layout.items() for key in (x.codec.keys if x.codec else [name])}


def with_role(layout: Layout, *roles: Role) -> dict[str, Entry]:
    return {name: entry for name, entry in layout.items() if entry.role in roles}


def codecs_of(layout: Layout) -> list[Codec]:
    """Of the entries that are trees like the parameters."""
    return [entry.codec for entry in layout.values() if entry.codec]
