"""Catch-up: applying to a row the steps that it missed while sparse gradients skipped it.

Such a row *lags*. A *flush* catches every row up, and stores the result. docs/catch-up.md explains
the method, and ``engine/seam.py`` has all that the engine knows of it.
"""
