"""Many runs with one result: sweeps, VTAB and the paper's Table 2."""
