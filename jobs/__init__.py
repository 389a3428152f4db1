"""What to build: recipes, plans, jobs and releases."""
