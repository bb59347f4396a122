"""The rules, by family.

Each is a class named as users call it, so that its signature, its ``repr``, its errors and its key
in the state all carry the one name.
"""
