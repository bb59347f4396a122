"""What every folder uses: trees by path, dtypes, selectors, meshes, and JAX's internals."""
