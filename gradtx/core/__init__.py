"""Where a step enters: the base classes with ``init`` and ``update``, and applying updates."""
