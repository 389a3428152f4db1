"""What calibration learns of each module's inputs, in the forms that solvers read."""
