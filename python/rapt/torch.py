"""PyTorch's attention call on rapt, and a context manager that sends a model's calls to it."""

# The operators, which a saved graph needs.
import rapt._torch.calls  # noqa: F401
from rapt._integrations.routing import route
from rapt._integrations.sdpa import scaled_dot_product_attention

__all__ = ["route", "scaled_dot_product_attention"]
