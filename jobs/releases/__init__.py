"""Releases: their manifests, and how they appear in the store."""
