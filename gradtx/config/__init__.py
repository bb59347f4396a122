"""gradtx's own JSON format. ``to_config`` and ``from_config`` are in ``interop/importers/``."""
