"""The role of each entry in a stage's state.

Code that edits or shards a state, such as ``reset`` and ``migrate``, works from these roles alone.
"""

import dataclasses
import enum
from collections.abc import Callable, Container, Mapping, Sequence
from typing import TypeAlias

from gradtx.base.paths import Path
from gradtx.rule.slots import LEAF_COUNTS, Shape
from gradtx.storage.codec import Codec

Axes: TypeAlias = tuple[int | None, ...]
"""For each axis of a state array, the parameter's axis that it corresponds to, or ``None``."""


class Role(enum.Enum):
    SLOT = enum.auto()
    """A parameter-shaped tree of each leaf's statistics, such as a momentum."""
    STAMP = enum.auto()
    """A parameter-shaped tree of timestamps: a step count as it was at each row's last update."""
    HISTORY = enum.auto()
    """A parameter-shaped tree that records what each leaf's recent steps did to its idle rows."""
    SHARED = enum.auto()
    """A statistic of the whole tree."""
    COUNT = enum.auto()
    """The step count of the whole tree."""
    LEAF_COUNT = enum.auto()
    """A count or a sum over steps, in an array with one row for each leaf that has slots."""
    SETTING = enum.auto()
    """Hyperparameter values that the user has set."""
    LASTING = enum.auto()
    """Like ``SHARED``, but never reset, since its values must not repeat, as for a PRNG key."""


@dataclasses.dataclass(frozen=True)
class Entry:
    """Describes one key of a stage's state. Keys with no ``Entry`` are kept as they are.

    Attributes:
        role: What the key holds.
        codec: How a parameter-shaped tree is stored. Quantized storage adds a key for the scales.
        source: For timestamps, the key of the count that they are copied from.
        buffers: For an entry in which a leaf may hold a dict of arrays. Maps each key of that dict
            to a function from the parameter's shape to the array's ``Axes``.
    """

    role: Role
    codec: Codec | None = None
    source: str = ""
    buffers: Mapping[str, Callable[[Shape], Axes]] = dataclasses.field(default_factory=dict)

    def leaf_of(self, path: Path, leaves: Container[Path]) -> Path:
        """Returns the path of the parameter that owns the array at ``path`` in this entry."""
        return path[:-1] if path not in leaves and path[-1:] and path[-1] in self.buffers else path

    def arrays_of(self, leaf: Path, shape: Shape) -> dict[Path, Axes | None]:
        """Returns the paths in the stage's state that may hold a leaf's arrays, and their axes."""
        if not (codec := self.codec):
            return {}
        buffers = {(codec.name, *leaf, key): axes(shape) for key, axes in self.buffers.items()}
        return {**buffers, **{(key, *leaf): codec.axes_of(key, shape) for key in codec.keys}}


Layout: TypeAlias = Mapping[str, Entry]


def slot_entries(codecs: Sequence[Codec]) -> dict[str, Entry]:
    """Returns the entries for these slots, and for the per-leaf step counts that go with them."""
    entries = {codec.name: Entry(Role.SLOT, codec) for codec in codecs}
    return {LEAF_COUNTS: Entry(Role.LEAF_COUNT), **entries} if entries else {}


def keys_of(layout: Layout) -> set[str]:
    return {key for name, x in layout.items() for key in (x.codec.keys if x.codec else [name])}


def with_role(layout: Layout, *roles: Role) -> dict[str, Entry]:
    return {name: entry for name, entry in layout.items() if entry.role in roles}


def codecs_of(layout: Layout) -> list[Codec]:
    """Returns the codecs of the entries that are parameter-shaped trees."""
    return [entry.codec for entry in layout.values() if entry.codec]
