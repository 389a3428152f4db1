"""What to build: recipes, plans, jobs and releases. The names below are the public Python API."""

from cluster.errors import InputError, QuantfleetError
from jobs.api import dry_run, retry, submit, submit_nightly
from jobs.recipes.files import load_recipe
from jobs.recipes.recipe import Recipe, Variant
from jobs.releases.manifest import Manifest
from jobs.running.results import DryRun, JobFailed, JobResult

__all__ = [
    "DryRun",
    "InputError",
    "JobFailed",
    "JobResult",
    "Manifest",
    "QuantfleetError",
    "Recipe",
    "Variant",
    "dry_run",
    "load_recipe",
    "retry",
    "submit",
    "submit_nightly",
]
