"""Which type each tensor gets, and why."""
