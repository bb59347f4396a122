"""What the author of a rule declares and calls. The class ``Rule`` is in ``core/rule.py``."""
