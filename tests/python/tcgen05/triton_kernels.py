"""Small products, which Triton compiles for sm_100a with no GPU. Their inputs are small multiples
of powers of two, so that float32 sums are exact."""

import functools
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from harness import tcgen05
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
NAMES = {
    torch.float16: "fp16", torch.bfloat16: "bf16", torch.float32: "fp32", torch.uint8: "u8",
    E4M3: "fp8e4nv", E5M2: "fp8e5",
}  # fmt: skip


@triton.jit
def tile(start, rows: tl.constexpr, columns: tl.constexpr):
    return start + tl.arange(0, rows)[:, None] * columns + tl.arange(0, columns)[None, :]


@triton.jit
def two_products(q, k, v, out, dim: tl.constexpr, v_dim: tl.constexpr, transposed: tl.constexpr):
    a = tl.load(tile(q, dim, 128)).T if transposed else tl.load(tile(q, 128, dim))
    p = tl.dot(a, tl.load(tile(k, 128, dim)).T).to(v.dtype.element_ty)
    tl.store(tile(out, 128, v_dim), tl.dot(p, tl.load(tile(v, 128, v_dim))))


@triton.jit
def two_scaled_products(q, k, v, q_scales, k_scales, p_scales, v_scales, out):
    s = tl.dot_scaled(
        tl.load(tile(q, 128, 256)), tl.load(tile(q_scales, 128, 8)), "e4m3",
        tl.load(tile(k, 128, 256)).T, tl.load(tile(k_scales, 128, 8)), "e5m2",
    )  # fmt: skip
    o = tl.dot_scaled(
        s.to(tl.float8e4nv), tl.load(tile(p_scales, 128, 4)), "e4m3",
        tl.load(tile(v, 128, 128)), tl.load(tile(v_scales, 128, 4)), "e4m3",
    )  # fmt: skip
    tl.store(tile(out, 128, 128), o)


@triton.jit
def untiled(scales):
    return scales.reshape(1, 1, 32, 4, 4).trans(0, 3, 2, 1, 4).reshape(128, 4)


@triton.jit
def pipelined_product(a, b, a_scales, b_scales, out, steps):
    """With TMA, tcgen05.cp, a ring of stages, and warps that have roles."""
    total = tl.zeros((128, 128), tl.float32)
    for i in tl.range(steps, num_stages=3, warp_specialize=True):
        x, y = untiled(a_scales.load([0, 0, i, 0, 0])), untiled(b_scales.load([0, 0, i, 0, 0]))
        total = tl.dot_scaled(
            a.load([0, i * 128]), x, "e4m3", b.load([0, i * 128]).T, y, "e4m3", total
        )
    out.store([0, 0], total)


@dataclass
class Described:
    tensor: torch.Tensor
    block: tuple


def type_of(argument):
    if isinstance(argument, Described):
        return f"tensordesc<{NAMES[argument.tensor.dtype]}{list(argument.block)}>"
    return f"*{NAMES[argument.dtype]}" if torch.is_tensor(argument) else "i32"


class Product:
    """A compiled kernel with its arguments, and the result in float64."""

    def __init__(self, function, arguments, out, want, **constants):
        types = [*map(type_of, arguments), *["constexpr"] * len(constants)]
        aligned = {(i,): [["tt.divisibility", 16]] for i, each in enumerate(types) if "*" in each}
        signature = dict(zip(function.arg_names, types, strict=True))
        source = ASTSource(function, signature, constants, aligned)
        options = {"num_warps": 4, "enable_fp_fusion": False}
        self.compiled = triton.compile(source, target=GPUTarget("cuda", 100, 32), options=options)
        self.ptx, self.arguments, self.out, self.want = (
            self.compiled.asm["ptx"], arguments, out, want,
        )  # fmt: skip

    def run(self, **settings):
        metadata, flat = self.compiled.metadata, []
        boxes = iter(metadata.tensordesc_meta)
        for each in self.arguments:
            if isinstance(each, Described):
                box, tensor = next(boxes), each.tensor
                span = box["swizzle"] and 16 << box["swizzle"]
                flat += [tcgen05.tensor_map(tensor, box["block_size"], span)]
                flat += [*tensor.shape, *tensor.stride()]
            else:
                flat.append(each)
        self.out.fill_(torch.nan)
        sizes = {"threads": 32 * metadata.num_warps, "shared_bytes": metadata.shared}
        # The last two are scratch memory, which these kernels do not use.
        tcgen05.run(self.ptx, [*flat, 0, 0], **sizes, **settings)
        return self.out.double()


def draw(seed, dtype, *shape, most=3):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(-most, most + 1, shape, generator=generator).to(dtype)


def draw_scales(seed, *shape):
    return (draw(seed, torch.int32, *shape, most=1) + 126).to(torch.uint8)


def scaled(values, scales):
    return values.double() * (2.0 ** (scales.double() - 127)).repeat_interleave(32, -1)


def plain(types, dim, v_dim, transposed=False):
    q, k, v = (draw(i, types[i], 128, size) for i, size in enumerate((dim, dim, v_dim)))
    want = (q.double() @ k.double().T).to(types[2]).double() @ v.double()
    out = torch.empty(128, v_dim)
    arguments = [q.T.contiguous() if transposed else q, k, v, out]
    return Product(two_products, arguments, out, want, dim=dim, v_dim=v_dim, transposed=transposed)


def block_scaled():
    q, k, v = draw(0, E4M3, 128, 256), draw(1, E5M2, 128, 256), draw(2, E4M3, 128, 128)
    scales = [draw_scales(3 + i, 128, blocks) for i, blocks in enumerate((8, 8, 4, 4))]
    p = (scaled(q, scales[0]) @ scaled(k, scales[1]).T).to(E4M3)
    want, out = scaled(p, scales[2]) @ scaled(v.T, scales[3]).T, torch.empty(128, 128)
    return Product(two_scaled_products, [q, k, v, *scales, out], out, want)


def pipelined(steps=8):
    # The last box reaches past the tensors, and out has fewer rows than its box.
    a, b = (draw(i, E4M3, 128, 128 * steps - 32) for i in range(2))
    scales = [draw_scales(2 + i, 128, 4 * steps) for i in range(2)]
    want = scaled(a, scales[0][:, :-1]) @ scaled(b, scales[1][:, :-1]).T
    tiled = [each.view(4, 32, steps, 4).permute(2, 1, 0, 3).contiguous() for each in scales]
    out = torch.empty(100, 128)
    arguments = [
        *(Described(each, (128, 128)) for each in (a, b)),
        *(Described(each.view(1, 1, steps, 2, 256), (1, 1, 1, 2, 256)) for each in tiled),
        Described(out, (128, 128)), steps,
    ]  # fmt: skip
    return Product(pipelined_product, arguments, out, want[:100])


BUILDERS = {
    "bfloat16": lambda: plain([torch.bfloat16] * 3, 128, 128),
    "narrow float16": lambda: plain([torch.float16] * 3, 32, 16, transposed=True),
    "fp8": lambda: plain([E5M2, E4M3, E4M3], 64, 64),
    "mxfp8": block_scaled,
    "pipelined": pipelined,
}


@functools.cache
def product(name):
    return BUILDERS[name]()
