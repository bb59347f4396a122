"""``Secret``: an argument that is never printed or saved."""

from typing import Any


class Secret:
    """Holds a value, such as the key of a private optimizer, and compares by it."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __repr__(self) -> str:
        return "..."

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Secret) and (self is other or bool(self.value == other.value))

    def __hash__(self) -> int:
        return hash(self.value)
