"""Reads and changes ONNX graphs. It needs onnx-ir, so `rapt.ort` imports it only when it must."""
