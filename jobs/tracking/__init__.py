"""What the store knows of each job: its record, log, lease and cancellation."""
