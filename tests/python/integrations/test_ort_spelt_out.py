"""Attention that is spelt out: what is fused, and the near misses that are left alone."""

import random

import numpy as np
import onnx
import pytest
import torch
from harness.onnx_reference import attend
from harness.sessions import (
    Profiled,
    assert_close,
    attention64,
    logged_kernels,
    normal,
    on_routes,
    run,
    without_rapt,
)
from harness.spelt_out import CONSTANTS, FEEDS, FUSED, LOWEST, PLAIN, model_of

import rapt.ort

GROUPS, CASES_IN_GROUP = 10, 52


class Case:
    """Each step of the pattern, in one of the forms that exporters have."""

    def __init__(self, seed):
        self.choices = choices = random.Random(seed)
        self.dtype = choices.choice([np.float32, np.float32, np.float16])
        self.lines, self.feeds, self.constants, self.outputs = [], {}, {}, ["y"]
        self.batch, self.kv_heads = choices.choice([1, 3]), choices.choice([1, 2])
        self.repeats, self.dim = choices.choice([1, 1, 3]), choices.choice([8, 32, 64])
        self.heads = self.kv_heads * self.repeats
        self.tokens, self.past = choices.choice([1, 5, 70]), choices.choice([None, None, 0, 33])
        self.new_keys = choices.choice([self.tokens, 19])
        self.keys = self.new_keys + (self.past or 0)
        self.kv_batch = 1 if self.chance(0.15) else self.batch
        self.broadcasts_heads = self.kv_heads == 1 and self.chance(0.5)
        self.scale, self.softcap, self.presents = 1.0, 0, []
        self.bias = torch.zeros(self.batch, self.heads, self.tokens, self.keys).double()

        q, self.q = self.operand("q", self.batch, self.heads, self.tokens)
        (k, self.k), (v, self.v) = self.cached("k"), self.cached("v")
        k = self.add(f"Transpose<perm = [0, 1, 3, 2]>({k})")
        scores = self.scaled(self.add(f"MatMul({self.scaled(q, 0.8)}, {self.scaled(k, 0.7)})"), 0.3)
        weights = self.softmax(self.masked(self.capped(scores)))
        self.y_axes = choices.choice([(0, 1, 2, 3), (0, 2, 1, 3), (2, 0, 1, 3), (0, 1, 3, 2)])
        product = self.add(f"MatMul({weights}, {v})")
        self.lines.append(f"y = Transpose<perm = {list(self.y_axes)}>({product})")

    def chance(self, probability):
        return self.choices.random() < probability

    def add(self, expression, name=None):
        name = name or f"t{len(self.lines)}"
        self.lines.append(f"{name} = {expression}")
        return name

    def constant(self, value, dtype=None):
        self.constants[name := f"c{len(self.constants)}"] = np.array(value, dtype or self.dtype)
        return name

    def feed(self, name, *shape):
        self.feeds[name] = normal(self.choices.getrandbits(32), self.dtype, *shape)
        return torch.from_numpy(self.feeds[name]).double()

    def operand(self, name, batch, heads, tokens):
        if self.chance(0.5):
            return name, self.feed(name, batch, heads, tokens, self.dim)
        values = self.feed(name, batch, tokens, heads * self.dim)
        split = self.add(f"Reshape({name}, {self.constant([0, 0, -1, self.dim], np.int64)})")
        by_head = values.unflatten(2, (heads, -1)).transpose(1, 2)
        return self.add(f"Transpose<perm = [0, 2, 1, 3]>({split})"), by_head

    def cached(self, side):
        name, values = self.operand(side, self.kv_batch, self.kv_heads, self.new_keys)
        if self.past is not None:
            past = self.feed(f"past_{side}", self.kv_batch, self.kv_heads, self.past, self.dim)
            name = self.add(f"Concat<axis = -2>(past_{side}, {name})", f"present_{side}")
            values = torch.cat([past, values], 2)
            self.outputs.append(name)
            self.presents.append(values.numpy())
        if self.repeats == 1 or self.broadcasts_heads:
            return name, values
        wide = self.add(f"Unsqueeze({name}, {self.constant([2], np.int64)})")
        counts = self.constant([1, 1, self.repeats, 1, 1], np.int64)
        wide = self.add(f"{self.choices.choice(['Expand', 'Tile'])}({wide}, {counts})")
        factors = self.constant([1, self.repeats, 1, 1], np.int64)
        shape = self.add(f"Mul({self.add(f'Shape({name})')}, {factors})")
        return self.add(f"Reshape({wide}, {shape})"), values

    def scaled(self, name, factor):
        if self.chance(0.3):
            return name
        divides = self.chance(0.3)
        number = self.constant(1 / factor if divides else factor)
        self.scale *= float(self.constants[number]) ** (-1 if divides else 1)
        sides = [name, number] if divides or self.chance(0.5) else [number, name]
        return self.add(f"{'Div' if divides else 'Mul'}({', '.join(sides)})")

    def capped(self, scores):
        if self.chance(0.85):
            return scores
        self.softcap, cap = 4.0, self.constant(4)
        ratio = self.add(f"Div({scores}, {cap})")
        return self.add(f"Mul({self.add(f'Tanh({ratio})')}, {cap})")

    def masked(self, scores):
        self.guarded, count = self.chance(0.5), self.choices.choice([0, 1, 1, 2])
        for index in range(count):
            shape = [self.choices.choice([1, n, n]) for n in self.bias.shape]
            values = self.feed(mask := f"mask{index}", *shape[self.choices.randint(0, 3) :])
            if self.chance(0.6):
                self.bias += values
                scores = self.add(f"Add({', '.join(self.choices.sample([scores, mask], 2))})")
                continue
            seen, number = values > -1, np.finfo(self.dtype).min
            if self.guarded or (count > 1 and self.dtype == np.float16):
                self.guarded, number = True, -np.inf
            else:
                seen[..., 0] = True
            keeps, fill = self.chance(0.5), self.constant(number)
            self.feeds[mask] = (seen == keeps).numpy()
            self.bias = self.bias.masked_fill(~seen, -np.inf)
            sides = [scores, fill] if keeps else [fill, scores]
            scores = self.add(f"Where({mask}, {', '.join(sides)})")
        return scores

    def softmax(self, scores):
        widens = self.chance(0.3)
        scores = self.add(f"Cast<to = 1>({scores})") if widens else scores
        weights = self.add(f"Softmax<axis = {self.choices.choice([-1, 3])}>({scores})")
        if widens:
            weights = self.add(f"Cast<to = {1 if self.dtype == np.float32 else 10}>({weights})")
        if self.guarded:
            nan = self.add(f"IsNaN({weights})")
            weights = self.add(f"Where({nan}, {self.constant(0)}, {weights})")
        return self.add(f"Dropout({weights})") if self.chance(0.1) else weights

    def model(self):
        open_axes = self.choices.choice([(), (0,)])
        return model_of(
            "\n".join(self.lines), self.feeds, self.constants, self.outputs, 17, open_axes
        )

    def reference(self):
        k, v = (each.expand(self.batch, -1, -1, -1) for each in (self.k, self.v))
        expected = attend(
            self.q, k, v, lens=[self.keys] * self.batch, offsets=[0] * self.batch, left=None,
            right=None, scale=self.scale, softcap=self.softcap, bias=self.bias,
        )  # fmt: skip
        return [expected.out.permute(self.y_axes).numpy(), *self.presents]


@on_routes
@pytest.mark.parametrize("group", range(GROUPS))
def test_random_forms(target, group, capfd):
    if target == "mock" and group > 0:
        pytest.skip("the mock runs the CPU's kernels")
    for seed in range(group * CASES_IN_GROUP, (group + 1) * CASES_IN_GROUP):
        case = Case(seed)
        model, note = case.model(), f"|| seed {seed}: {case.lines}"
        with Profiled(model, target, log_kernels=1) as ours:
            got = ours.run(case.feeds)
        assert ours.on_rapt().count(FUSED) == 1, note
        needless = {"MatMul", "Softmax", "Expand", "Tile", "Concat"}
        assert not needless & {name for name, _ in ours.placed}, note
        for pair in zip(got, case.reference(), strict=True):
            assert_close(*pair, note)
        if case.dtype == np.float32:
            assert_close(got[0], run(without_rapt(model), case.feeds)[0], note)
    kernels = logged_kernels(capfd)
    assert len(kernels) == CASES_IN_GROUP
    assert all(name.startswith("cpu_") == (target in ("cpu", "mock")) for name in kernels)


def changed(*pairs):
    body = PLAIN
    for old, new in zip(pairs[::2], pairs[1::2], strict=True):
        assert old in body
        body = body.replace(old, new)
    return body


def same_as_unfused(model, feeds=FEEDS, target="cpu"):
    """Gives the operators that ran."""
    with Profiled(model, target) as ours:
        for pair in zip(ours.run(feeds), run(without_rapt(model), feeds), strict=True):
            assert_close(*pair)
    return [name for name, _ in ours.placed]


def shaped(**shapes):
    return FEEDS | {name: normal(len(name), np.float32, *shape) for name, shape in shapes.items()}


INTEGERS = {"two": [2], "one": [1], "twice": [1, 1, 2, 1, 1], "joined": [2, 4, 9, 16]}
MORE = CONSTANTS | {name: np.int64(each) for name, each in INTEGERS.items()}
MORE |= {"yes": np.array(True), "five": np.float32(-5), "by_key": np.arange(9, dtype="f")}
GUARD = "nan = IsNaN(weights) kept = Where(nan, zero, weights) y = MatMul(kept, v)"
SECOND = "y = MatMul(weights, v)"
NEAR_MISSES = {
    "weights as an output": (PLAIN, {"outputs": ("y", "weights")}, "uses its scores or weights"),
    "scores as an output": (PLAIN, {"outputs": ("y", "scaled")}, "uses its scores or weights"),
    "weights used twice": (
        changed(SECOND, "a = MatMul(weights, v) b = MatMul(weights, k) y = Add(a, b)"), {},
        "uses its scores or weights",
    ),
    "a mask made of the scores": (
        changed("scores = Add(scaled, mask)", "m = Relu(scaled) scores = Add(scaled, m)"), {},
        "uses its scores or weights",
    ),
    "weights used in a branch": (
        PLAIN + """z = If(yes) <then_branch = t () => (float[2,4,9,9] a) { a = Neg(weights) },
                               else_branch = e () => (float[2,4,9,9] b) { b = Abs(weights) }>""",
        {"outputs": ("y", "z")}, "uses its scores or weights",
    ),
    "a softmax along the queries": (changed("axis = -1", "axis = 2"), {}, "not along the keys"),
    "an old softmax over heads too": (changed("<axis = -1>", ""), {"opset": 11}, "not along"),
    "a scale for each key": (changed("quarter", "by_key"), {}, "its scores are not"),
    "a scale after the mask": (
        changed("scores = Add(scaled, mask)", "s = Add(scaled, mask) scores = Mul(s, quarter)"),
        {}, "its scores are not",
    ),
    "a reciprocal": (changed("Mul(products, quarter)", "Div(quarter, products)"), {}, "are not"),
    "a head mask": (
        changed(SECOND, "kept = Mul(weights, mask) y = MatMul(kept, v)"), {}, "straight into"
    ),
    "weights on the right": (
        changed(SECOND, "vt = Transpose<perm = [0, 1, 3, 2]>(v) y = MatMul(vt, weights)"), {},
        "straight into",
    ),
    "a guard that gives no zeros": (changed(SECOND, GUARD.replace("zero", "five")), {}, "straight"),
    "a fill that hides nothing": (
        changed("scores = Add(scaled, mask)", "m = Less(mask, zero) scores = Where(m,five,scaled)"),
        {}, "fills scores with -5",
    ),
    "rounded weights": (
        changed(SECOND, "a = Cast<to = 10>(weights) b = Cast<to = 1>(a) y = MatMul(b, v)"), {},
        "rounds its scores",
    ),
    "a mask of five axes": (PLAIN, {"feeds": shaped(mask=(3, 1, 1, 9, 9))}, "scores' rank"),
    "a huge head": (PLAIN, {"feeds": shaped(v=(2, 4, 9, 1032))}, "at most 1024"),
    "a head size that is open": (PLAIN, {"open_axes": (3,)}, "at most 1024"),
}  # fmt: skip


@pytest.mark.parametrize(("body", "options", "reason"), NEAR_MISSES.values(), ids=NEAR_MISSES)
def test_a_near_miss_is_left_alone(body, options, reason):
    model = model_of(body, constants=MORE, **options)
    [found] = rapt.ort.explain(model.SerializeToString())
    assert found.kernel is None and reason in found.reason
    with pytest.warns(UserWarning, match=f"rapt takes no node.*{reason}"):
        assert "Softmax" in same_as_unfused(model, options.get("feeds", FEEDS))


def test_dropout_in_training_is_left_alone():
    body = changed(SECOND, "kept = Dropout(weights, quarter, yes) y = MatMul(kept, v)")
    [found] = rapt.ort.explain(model_of(body, constants=MORE).SerializeToString())
    assert "straight into" in found.reason


def test_a_scale_that_a_run_may_replace_is_left_alone():
    model = model_of(PLAIN, FEEDS | {"quarter": np.array(0.5, "f")})
    with pytest.warns(UserWarning, match="its scores are not"):
        same_as_unfused(model, FEEDS | {"quarter": np.array(0.5, "f")})


def test_a_classifier_is_no_attention():
    body = "logits = MatMul(q, table) y = Softmax(logits)"
    model = model_of(body, constants={"table": normal(0, np.float32, 16, 5)})
    assert rapt.ort.explain(model.SerializeToString()) == []


def repeated(name, axis):
    return f"""{name}1 = Unsqueeze({name}0, {axis}) {name}2 = Expand({name}1, {name}_counts)
               {name} = Reshape({name}2, joined)"""


@pytest.mark.parametrize(("k_axis", "v_axis"), [("one", "one"), ("two", "one"), ("one", "two")])
def test_heads_that_are_tiled_are_not_taken_for_groups(k_axis, v_axis):
    feeds = {name: FEEDS[name] for name in ("q", "mask")}
    feeds |= {f"{name}0": FEEDS[name][:, :2] for name in "kv"}
    counts = {"one": np.int64([1, 2, 1, 1, 1]), "two": MORE["twice"]}
    constants = MORE | {"k_counts": counts[k_axis], "v_counts": counts[v_axis]}
    body = f"{repeated('k', k_axis)} {repeated('v', v_axis)} {PLAIN}"
    operators = same_as_unfused(model_of(body, feeds, constants), feeds)
    assert operators.count("Expand") == 2 and FUSED in operators


def test_a_reshape_is_not_taken_for_a_transpose():
    body = changed("Transpose<perm = [0, 1, 3, 2]>(k)", "Reshape(k, swapped)")
    assert FUSED in same_as_unfused(
        model_of(body, constants=MORE | {"swapped": np.int64([2, 4, 16, 9])})
    )


@on_routes
@pytest.mark.parametrize(
    "shapes",
    [
        {"q": (1, 1, 1, 16)},
        {"q": (1, 4, 9, 16), "k": (1, 4, 9, 16), "v": (1, 4, 9, 16)},
        {"k": (2, 1, 9, 16)},
        {"k": (2, 4, 1, 16)},
        {"v": (1, 1, 9, 24)},
        {"mask": (2, 4, 9, 1)},
        {"mask": ()},
    ],
    ids=str,
)
def test_it_broadcasts_as_the_graph_does(shapes, target):
    feeds = shaped(**shapes)
    assert FUSED in same_as_unfused(model_of(PLAIN, feeds, open_axes=(0, 1, 2)), feeds, target)


@on_routes
@pytest.mark.parametrize(("outer", "perm"), [((), "[1, 0]"), ((6,), "[0, 2, 1]")])
def test_fewer_axes(outer, perm, target):
    feeds = shaped(q=(*outer, 5, 16), k=(*outer, 9, 16), v=(*outer, 9, 8), mask=(5, 9))
    assert FUSED in same_as_unfused(model_of(changed("[0, 1, 3, 2]", perm), feeds), feeds, target)


@on_routes
def test_a_row_that_is_all_padding_averages_v(target):
    mask = np.where(np.arange(9)[:, None] < 4, LOWEST, FEEDS["mask"])
    assert FUSED in same_as_unfused(model_of(PLAIN), FEEDS | {"mask": mask}, target)


def test_a_scale_and_a_mask_that_come_from_shapes():
    """As Optimum writes DistilBERT, and SDPA with its default scale."""
    body = """
        shape = Shape(q)  last = Gather(shape, three)  size = Cast<to = 1>(last)  root = Sqrt(size)
        kt = Transpose<perm = [0, 1, 3, 2]>(k)  products = MatMul(q, kt)
        scaled = Div(products, root)
        padding = Less(mask, zero)  all = Shape(scaled)  wide = Expand(padding, all)
        scores = Where(wide, lowest, scaled)  weights = Softmax(scores)  y = MatMul(weights, v)
    """
    model = model_of(body, constants=CONSTANTS | {"three": np.int64(3)}, open_axes=(0, 2))
    assert sorted(same_as_unfused(model)) == ["Less", FUSED, "Where"]


def test_a_mask_that_is_cut_to_the_length_of_the_present():
    body = f"""
        k = Concat<axis = 2>(past, k0)  v = Concat<axis = 2>(past, v0)
        length = Shape<start = 2, end = 3>(k)  mask = Slice(long, none, length, last)  {PLAIN}
    """
    feeds = shaped(past=(2, 4, 6, 16), k0=(2, 4, 3, 16), v0=(2, 4, 3, 16), long=(2, 1, 9, 30))
    feeds = {name: array for name, array in feeds.items() if name not in ("k", "v", "mask")}
    constants = CONSTANTS | {"none": np.int64([0]), "last": np.int64([3])}
    model = model_of(body, feeds, constants, ("y", "k", "v"), open_axes=(2,))
    assert "Concat" not in same_as_unfused(model, feeds)


def test_two_attentions_that_share_a_cache():
    second = PLAIN.replace("(q,", "(y,").replace("y =", "z =")
    for name in ("kt", "products", "scaled", "scores", "weights"):
        second = second.replace(name, f"{name}2")
    body = f"k = Concat<axis = 2>(a, b)  v = Concat<axis = 2>(b, a) {PLAIN} {second}"
    feeds = {
        "q": FEEDS["q"],
        "mask": FEEDS["mask"],
        "a": FEEDS["k"][:, :, :4],
        "b": FEEDS["v"][:, :, :5],
    }
    assert same_as_unfused(model_of(body, feeds, outputs=("z", "k")), feeds) == [FUSED, FUSED]


@on_routes
def test_in_a_branch_in_a_loop(target):
    shape = "float[2, 4, 9, 16]"
    attention = PLAIN.replace("(q,", "(state,").replace("y =", "attended =")
    body = f"""
        y = Loop(count, , q) <body = step
                (int64 i, bool go, {shape} state) => (bool on, {shape} next) {{
            on = Identity(go)
            next = If(attend) <then_branch = t () => ({shape} attended) {{ {attention} }},
                               else_branch = e () => ({shape} negated) {{ negated = Neg(state) }}>
        }}>
    """
    feeds = FEEDS | {"count": np.array(3), "attend": np.array(True)}
    operators = same_as_unfused(model_of(body, feeds), feeds, target)
    assert operators.count(FUSED) == 3 and "Softmax" not in operators


def test_in_a_function():
    model = model_of("y = local.Layer(q, k, v, mask, quarter)")
    header = '<domain: "local", opset_import: ["": 17]> Layer (q, k, v, mask, quarter) => (y)'
    model.functions.append(onnx.parser.parse_function(f"{header} {{ {PLAIN} }}"))
    model.opset_import.add(domain="local", version=1)
    assert same_as_unfused(model) == [FUSED]


def test_sparse_weights_are_kept():
    model = model_of(PLAIN + "z = Add(y, sparse)", outputs=("z",))
    parts = [np.float32([7]), "sparse"], [np.int64([3])]
    tensors = (onnx.numpy_helper.from_array(*each) for each in parts)
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(*tensors, [16]))
    with Profiled(model, "cpu") as ours:
        (z,) = ours.run(FEEDS)
    want = attention64(*(FEEDS[x] for x in "qkv"), mask=torch.from_numpy(FEEDS["mask"]))
    assert_close(z, want + 7 * (np.arange(16) == 3))
    assert ours.on_rapt() == [FUSED]


def test_einsum():
    first = 'Einsum<equation = "bhid, bhjd -> bhij">(q, k)'
    body = changed("MatMul(q, kt)", first, "MatMul(w", 'Einsum<equation = "...ij,...jd->...id">(w')
    assert FUSED in same_as_unfused(model_of(body))
    with pytest.warns(UserWarning, match="its scores are not"):
        same_as_unfused(model_of(body.replace("-> bhij", "-> bhji")))


# As the hub's older exports of BART, Whisper and CLIP, with BLOOM's bias for each head.
JOINED = """
    q3 = Reshape(q, rows)  k3 = Reshape(k, rows)  v3 = Reshape(v, rows)
    kt = Transpose<perm = [0, 2, 1]>(k3)  products = MatMul(q3, kt)  scaled = Mul(products, quarter)
    sloped = Add(scaled, slopes)  apart = Reshape(sloped, separate)  masked = Add(apart, mask)
    scores = Reshape(masked, together)  weights = Softmax(scores)
    y3 = MatMul(weights, v3)  y = Reshape(y3, joined)
"""


def joined_model(separate, mask):
    shapes = {"rows": [8, -1, 16], "separate": separate, "together": [8, 9, 9]}
    feeds = shaped(slopes=(8, 1, 9), mask=mask)
    return model_of(JOINED, feeds, MORE | {x: np.int64(each) for x, each in shapes.items()}), feeds


@on_routes
def test_a_batch_and_heads_that_are_joined(target):
    assert FUSED in same_as_unfused(*joined_model([2, 4, 9, 9], (2, 1, 9, 9)), target)


@pytest.mark.parametrize("shape", [[4, 2, 9, 9], [2, 9, 4, 9]])
def test_scores_that_are_regrouped_otherwise_are_left_alone(shape):
    with pytest.warns(UserWarning, match="it reshapes its scores"):
        same_as_unfused(*joined_model(shape, (shape[0], 1, *shape[2:])))
