"""What the tests share: the float64 reference, a generator of problems, and the checks."""
