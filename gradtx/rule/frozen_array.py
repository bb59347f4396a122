"""An array that can be the value of a frozen dataclass's field."""

import numpy as np

from gradtx.base.aliases import ArrayLike, DType


class FrozenArray:
    """A read-only array that can be hashed and compared, such as a per-element learning rate."""

    def __init__(self, values: ArrayLike) -> None:
        self._values = np.array(values, np.float64)
        self._values.flags.writeable = False
        self.shape, self.dtype = self._values.shape, self._values.dtype

    def __array__(self, dtype: DType | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self._values, dtype, copy=copy)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, FrozenArray) and np.array_equal(self._values, other._values)

    def __hash__(self) -> int:
        return hash((self.shape, (self._values + 0.0).tobytes()))

    def __repr__(self) -> str:
        return f"np.array({np.array2string(self._values, separator=', ', floatmode='unique')})"
