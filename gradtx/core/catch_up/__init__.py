"""Making up, in closed form, for the steps that a row missed.

Each stage says what it does to a row with no gradient (``plan``). The ``clock`` knows how long each
row has been idle, and combines the stages' parts into the row's movement over that ``gap``.
"""
