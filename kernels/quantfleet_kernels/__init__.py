"""Arrays in, arrays out: block formats, solvers and metrics."""
