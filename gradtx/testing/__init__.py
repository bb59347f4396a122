"""The contract that every transformation keeps, for testing your own.

>>> import gradtx.testing
>>> gradtx.testing.check_contract(gradtx.trace(0.9))
"""

from gradtx.testing.contract import CHECKS, check_contract

__all__ = ["CHECKS", "check_contract"]
