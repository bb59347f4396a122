"""The checks that every gradtx transformation passes, for testing your own."""

from gradtx.testing.contract import CHECKS, check_contract

__all__ = ["CHECKS", "check_contract"]
