"""From a plan to a finished job: recording it, starting its driver, and reporting its end."""
