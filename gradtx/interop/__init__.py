"""Everything that serves another library.

The files directly in this folder recognize other libraries' objects and names without importing
them, and any part of gradtx may use them. The folders build on the rest of gradtx.
"""
