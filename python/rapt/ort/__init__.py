"""rapt inside ONNX Runtime."""

from rapt.ort._explain import Explanation, explain
from rapt.ort._plugin import PROVIDER, library_path
from rapt.ort._rewrite import rewrite
from rapt.ort._session import session

__all__ = ["PROVIDER", "Explanation", "explain", "library_path", "rewrite", "session"]
