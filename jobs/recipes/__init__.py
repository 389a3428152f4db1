"""Recipes and nightly files: their keys, and how they are read."""
