"""Finding a model, pinning it, and reading its headers and small files."""
