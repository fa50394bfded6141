"""What `rapt selftest` runs. It needs only NumPy and ml_dtypes, on a GPU too."""
