"""From a recipe to a plan, reading only configs, headers and data files."""
