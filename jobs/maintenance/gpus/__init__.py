"""`doctor --gpu`: the kernels and a tiny job, on each GPU node beside its CPU."""
