"""The error that each 8-bit format gives attention on a model's Q, K and V, as a Markdown table.

It reads a file of {layer: (q, k, v)} in "bhsd", as test_model_activations.py saves.
"""

import argparse
from typing import Any

import torch

import rapt

# The format, its options, and those that only v has.
FORMATS: dict[str, tuple[str, dict[str, Any], dict[str, Any]]] = {
    "FP8 e4m3, per tensor": ("fp8", {}, {}),
    "FP8 e4m3, per head": ("fp8", {"per": "head"}, {}),
    "FP8 e5m2, per head": ("fp8", {"per": "head", "element": "e5m2"}, {}),
    "MXFP8 e4m3": ("mxfp8", {}, {}),
    "MXFP8 e4m3, v along tokens": ("mxfp8", {}, {"block_axis": 2}),
    'MXFP8 e4m3, `rounding="floor"`': ("mxfp8", {"rounding": "floor"}, {}),
    "MXFP8 e5m2": ("mxfp8", {"element": "e5m2"}, {}),
}


def percent_off(got: Any, want: Any) -> float:
    return float(100 * (got.double() - want).norm() / want.norm())


def attend_exactly(*inputs: Any) -> Any:
    return torch.nn.functional.scaled_dot_product_attention(
        *(x.double() for x in inputs), is_causal=True, enable_gqa=True
    )


def errors(layer: list[Any], format: str, options: Any, v_options: Any, kernel: Any) -> list[float]:
    """Of q, k and v; of the output with 8-bit k and v, and with all three; and the kernel's own."""
    q, k, v = (x.double() for x in layer)
    want = attend_exactly(q, k, v)
    narrow = [rapt.quantize(x, format, **options) for x in (q, k)]
    narrow.append(rapt.quantize(v, format, **options, **v_options))
    outs = [
        rapt.attention(queries, *narrow[1:], causal=True, out_dtype="float32", kernel=kernel)
        for queries in (layer[0], narrow[0])
    ]
    stored = [each.dequantize() for each in narrow]
    wants = q, k, v, want, want, attend_exactly(*stored)
    return list(map(percent_off, [*stored, *outs, outs[1]], wants))


def span(values: tuple[float, ...]) -> str:
    digits = 1 if max(values) >= 1 else 2
    low, high = f"{min(values):.{digits}f}", f"{max(values):.{digits}f}"
    return low if low == high else f"{low} to {high}"


def main(path: str, device: str, kernel: str | None) -> None:
    layers = torch.load(path, map_location=device).values()
    print("| Format | Q | K | V | Output, 8-bit K and V | Output, all 8-bit | The kernel's own |")
    print("|---" * 7 + "|")
    for name, form in FORMATS.items():
        columns = zip(*(errors(layer, *form, kernel) for layer in layers), strict=True)
        print(f"| {name} |", " | ".join(map(span, columns)), "|")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--kernel", help="in place of the default")
    main(**vars(parser.parse_args()))
