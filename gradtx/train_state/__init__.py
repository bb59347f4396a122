"""``TrainState``, which gives dense training's result at the cost of the rows touched.

It trains with a copy of the user's optimizer in which catch-up is turned on, ``sparse_tx``,
and keeps that copy's lagging arrays to itself. ``state.py`` is the public class.
"""
