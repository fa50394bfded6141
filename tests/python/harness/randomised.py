"""Holds a generated problem to float64, with guard bytes round every buffer."""

import contextlib
import dataclasses
import functools

import torch

import rapt
from harness import c_abi, prefix_draws
from harness.checks import assert_right, attend, reported_in_one_line
from harness.draws import draw_plain_case
from harness.inputs import build
from harness.kernels import CUDNN, FLOAT32, KERNELS, SM100, SM120, kernel_named
from harness.memory import copy_with_surroundings, same_bits, storage_of
from harness.quantized import first_columns, precision_of, quantized_operands, quantized_qv
from harness.quantized_out import GuardedQuantized, draw_out_format
from harness.reference import reference
from harness.sparse_draws import draw_sparse_case

DEFAULT = "default"  # in place of a kernel's name: the call forces none
PLAIN = "plain"  # the family of cases with no qv, lists or ranges
FORMATS = "formats"  # that with an 8-bit output, and mostly 8-bit inputs


def rounds_weights_to_8_bits(kernel, case):
    if kernel == SM100:
        return any(case.forms)
    plain = not (case.mask or case.softcap or case.alibi) and (case.scale is None or case.scale > 0)
    whole_blocks = case.page_size % 32 == 0 if case.page_size else case.layout != "thd"
    along_tokens = case.forms[2] == "tokens" and set(case.elements) == {"e4m3"}
    return kernel == SM120 and plain and whole_blocks and along_tokens


def precision_for(kernel, case, q):
    """The type whose bound holds, or None for that of q's values."""
    return (
        torch.float8_e4m3fn if rounds_weights_to_8_bits(kernel, case) else precision_of(kernel, q)
    )


def copy_to(device, value):
    if isinstance(value, rapt.Quantized):
        data, scale = copy_to(device, value.data), copy_to(device, value.scale)
        return dataclasses.replace(value, data=data, scale=scale)
    return copy_with_surroundings(value, device) if torch.is_tensor(value) else value


def is_unchanged(sent, original):
    if isinstance(sent, rapt.Quantized):
        return is_unchanged(sent.data, original.data) and is_unchanged(sent.scale, original.scale)
    if not torch.is_tensor(sent):
        return True
    return same_bits(storage_of(sent).to(original.device), storage_of(original))


@contextlib.contextmanager
def cpu_threads(count):
    rapt.set_num_threads(count)
    try:
        yield
    finally:
        rapt.set_num_threads(0)


class Trial:
    """A case's arguments on `device`, and its reference on `home`, where the checking is done."""

    def __init__(self, case, device, home=None):
        self.case, self.home = case, home or device
        options = build(case, self.home)
        inputs, values = quantized_operands(case, options)
        qv, qv_values = quantized_qv(case, options)
        self.originals = options | dict(zip("qkv", inputs, strict=True)) | qv
        self.values = options | dict(zip("qkv", values, strict=True)) | qv_values
        self.results = reference(**self.values)
        self.call = {name: copy_to(device, value) for name, value in self.originals.items()}
        if case.v_inside_k:
            k = self.call["k"]
            self.call["v"] = first_columns(k, case.v_dim) if case.forms[1] else k[..., : case.v_dim]

    def suits(self, kernel):
        if kernel.name not in rapt.kernels():
            return False
        try:
            return rapt.explain(**self.call, kernel=kernel.name).kernel == kernel.name
        except NotImplementedError:
            return False

    def quantized_out(self):
        case = self.case
        form = case.out_form, case.out_element, case.out_style, case.seed
        return case.out_form and GuardedQuantized(self.call, *form)

    def check(self, kernel):
        """Runs on `kernel`, or by default dispatch if that is None, and gives the one that ran.

        Only the C ABI lets guards lie round the LSE and the workspace, so it makes the call that
        is checked, and `rapt.attention` must give the same bits.
        """
        case, call, home = self.case, self.call, self.home
        styles, forced = (case.out_style, case.lse_style), kernel and kernel.name
        first, second = self.quantized_out(), self.quantized_out()
        name, (out, lse) = c_abi.attend(
            **call, kernel=forced, styles=styles, home=home, guarded=first
        )
        out = first.unrounded(self.results) if first else out
        assert forced in (None, name), f"{name} ran in place of {forced}"
        ran = kernel_named(name)
        precision = precision_for(ran, case, call["q"])
        assert_right(out, lse, **self.values, precision=precision, results=self.results)

        again, lse_again = attend(ran, **call, out_style=case.out_style, guarded=second)
        written = ~lse.isnan()
        same = first.has_bits_of(second) if first else same_bits(again.to(home), out)
        same = same and same_bits(lse_again.to(home)[written], lse[written])
        assert same, f"rapt.attention on {name} gives other bits than the C ABI"
        changed = [name for name in call if not is_unchanged(call[name], self.originals[name])]
        assert not changed, f"wrote to or beside {changed}"
        return ran


def check_case(kernel, case, device, home=None):
    return Trial(case, device, home).check(kernel)


def kernels_for(device, family):
    """Those that a family's cases are drawn for."""
    needed = {"sparse": {"key_ranges"}, "latent": {"qv"}}.get(family, set())
    kernels = [each for each in KERNELS if each.device == device and needed <= set(each.options)]
    paged = family == prefix_draws.FAMILY
    return [each for each in kernels if not (paged and "page_table" in each.lacks)]


def draw_with_formats(device, choice, seed, size):
    """Of a few cases, the first that has 8-bit inputs."""
    families = [PLAIN] * 6 + ["sparse", "latent"] * (choice == DEFAULT)
    for attempt in range(4):
        own_seed = 10**7 + 4 * seed + attempt
        kernel, case = draw_inputs(device, choice, own_seed, size, families[seed % len(families)])
        if any(case.forms):
            break
    return kernel, case


def draw_random_case(device, choice, seed, size, family=PLAIN):
    """The kernel for which a case is drawn, and the case. `choice` names a kernel or is DEFAULT."""
    if family == FORMATS:
        kernel, case = draw_with_formats(device, choice, seed, size)
    else:
        kernel, case = draw_inputs(device, choice, seed, size, family)
    if kernel != CUDNN:  # it gives no float32 results to round
        draw_out_format(case, 1 if family == FORMATS else 0.1)
    return kernel, case


def draw_inputs(device, choice, seed, size, family):
    draws = {PLAIN: draw_plain_case, prefix_draws.FAMILY: prefix_draws.draw_prefix_case}
    draw = draws.get(family) or functools.partial(draw_sparse_case, family)
    if choice != DEFAULT:
        return kernel_named(choice), draw(kernel_named(choice), seed, size)
    kernels = kernels_for(device, family)
    kernel = kernels[seed % len(kernels)]
    return kernel, draw(kernel, -1 - seed, size)


def reproducer(device, choice, seed, size, family=PLAIN):
    flags = f"--device {device} --kernel {choice} --size {size} --first {seed} --count 1"
    return f"python tests/python/long_crosses.py {flags}" + (
        f" --family {family}" * (family != PLAIN)
    )


def check_random_case(device, choice, seed, size="full", family=PLAIN):
    """The kernel that ran and the case, or None if it may decline and did. Fails in one line."""
    kernel, case = draw_random_case(device, choice, seed, size, family)
    # Small problems are checked on the CPU, since many processes would queue for one GPU.
    home = "cpu" if size == "light" else device
    report = reported_in_one_line(f"{case} || {reproducer(device, choice, seed, size, family)}")
    with report, cpu_threads(case.threads):
        try:
            ran = check_case(None if choice == DEFAULT else kernel, case, device, home)
        except NotImplementedError:
            if kernel != CUDNN and (family == PLAIN or not kernel.tensor_cores):
                raise
            return None
        tuned = [each for each in KERNELS if each.tensor_cores and each.device == device]
        if any(each.narrow_loads for each in tuned if each.takes(**case.needs)):
            # The call may be too long for the kernels that have narrow loads.
            tuned = [dataclasses.replace(each, narrow_loads=False) for each in tuned]
            if not any(each.takes(**case.needs) for each in tuned):
                return ran, case
        suits = not (any(case.forms) or case.qv_form) and any(
            each.takes(**case.needs) for each in tuned
        )
        if choice == DEFAULT and (suits or (kernel.tensor_cores and family == PLAIN)):
            assert ran.tensor_cores, f"{ran.name} ran, but a tuned kernel takes this"
        if choice == DEFAULT and case.dtype == torch.float32 and FLOAT32.takes(**case.needs):
            assert any(case.forms) or ran.name != "cuda_general", "a float32 kernel takes this"
        return ran, case
