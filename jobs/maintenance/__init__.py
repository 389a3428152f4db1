"""Looking after a store and a cluster, between jobs."""
