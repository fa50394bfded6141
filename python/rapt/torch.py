"""PyTorch's attention call on rapt, and a context manager that sends a model's calls to it."""

from rapt._routing import route
from rapt._sdpa import scaled_dot_product_attention

__all__ = ["route", "scaled_dot_product_attention"]
