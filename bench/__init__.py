"""Measurements for the docs, and the checkout's name for `rapt.bench`."""

import rapt.bench

__path__.extend(rapt.bench.__path__)  # so `bench.measure` and the others import
