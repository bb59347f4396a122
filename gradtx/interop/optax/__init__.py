"""gradtx's optimizers as optax's own types: ``as_optax``, and the code behind ``gradtx.optax``.

``namespace.py`` swaps optax's constructors for those of ``adapter.py``. Each keeps its call as a
``Recipe``, which builds both libraries' optimizers. gradtx's does the work, and optax's only shows
the form of the state. ``links.py`` finds each stage in that state, and ``conversion.py`` moves its
arrays there and back while a step is traced.
"""
