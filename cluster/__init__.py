"""Where things run and live: the store, the task cache and Ray. Knows nothing of models."""
