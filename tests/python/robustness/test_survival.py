"""After running out of memory the next call works; and threads, streams and forks do no harm."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from harness.kernels import on_kernels
from harness.memory import is_poison, poison, same_bits
from harness.processes import run_python
from harness.routes import DIRECT_ROUTES, on_routes
from harness.simple import normal

import rapt

SHORT_OF_MEMORY = """
    import contextlib, resource
    from harness.processes import status_bytes

    @contextlib.contextmanager
    def room_for(megabytes):
        limits = resource.getrlimit(resource.RLIMIT_AS)
        most = status_bytes("VmSize") + (megabytes << 20)
        resource.setrlimit(resource.RLIMIT_AS, (most, limits[1]))
        try:
            yield
        except Exception as error:
            print(type(error).__name__)
        finally:
            resource.setrlimit(resource.RLIMIT_AS, limits)
"""


def test_a_cpu_call_works_after_one_that_ran_out_of_memory():
    printed = run_python(
        SHORT_OF_MEMORY,
        """
        rapt.set_num_threads(2)
        q, k = np.zeros((1, 8, 512, 8), np.float32), np.ones((1, 1, 2048, 8), np.float32)
        v, out = np.ones((1, 1, 2048, 512), np.float32), np.full((1, 8, 512, 512), -7, np.float32)
        many = [np.broadcast_to(x, (64, *x.shape[1:])) for x in (q, k, v)]
        for call in (
            lambda: rapt.attention(*many),  # no room for the result
            lambda: rapt.attention(q, k, v, num_splits=16, out=out),  # nor for the parts
            lambda: rapt.onnx_attention(*many[:2], many[1], num_outputs=4),  # nor for the scores
        ):
            with room_for(32):
                call()
            assert (out == -7).all()
            assert np.allclose(rapt.attention(q[:, :, :9], k, v, num_splits=16), 1)
        """,
    )
    assert printed.split() == ["MemoryError"] * 3


def test_a_cpu_call_makes_do_with_the_threads_that_can_start():
    printed = run_python(
        SHORT_OF_MEMORY,
        """
        rapt.set_num_threads(64)
        q = np.random.default_rng(0).standard_normal((1, 64, 256, 16), np.float32)
        with room_for(24):
            short = rapt.attention(q, q, q)
        print(np.array_equal(short, rapt.attention(q, q, q)))
        """,
    )
    assert printed == "True"


@contextlib.contextmanager
def no_more_gpu_memory():
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(1e-9)
    try:
        hoard = []  # of cached blocks that lie beside live tensors
        with contextlib.suppress(torch.OutOfMemoryError):
            while True:
                hoard.append(torch.empty(2**27, dtype=torch.uint8, device="cuda"))
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@on_kernels("cuda")
def test_a_gpu_call_works_after_one_that_ran_out_of_memory(kernel):
    q, k = normal("cuda", 1, 8, 4096, 128), normal("cuda", 1, 1, 4096, 128, seed=1)
    v, out = torch.ones_like(k), poison(torch.empty_like(q))
    options = {"kernel": kernel.name, "num_splits": 32}
    assert rapt.explain(q, k, v, **options).workspace_bytes > 2**28
    many = [x.expand(64, -1, -1, -1) for x in (q, k, v)]
    for operands, given in [((q, k, v), out), (many, None)]:
        with no_more_gpu_memory(), pytest.raises(torch.OutOfMemoryError):
            rapt.attention(*operands, **options, out=given)
    assert is_poison(out).all()
    assert (rapt.attention(q, k, v, **options, out=out) - 1).abs().max() < 2e-3


@on_routes(DIRECT_ROUTES)
def test_many_threads_on_their_own_streams(route):
    device = route.device
    calls = [
        [normal(device, 1, 2, n, 64, seed=seed + n) for n in (1 + 40 * (seed % 2), 700, 700)]
        for seed in range(8)
    ]
    wants = [route.check(*operands)[0] for operands in calls]

    def is_steady(operands, want):
        with (
            torch.cuda.stream(torch.cuda.Stream()) if device == "cuda" else contextlib.nullcontext()
        ):
            outs = [route.attend(*operands)[0] for _ in range(5)]
            return all(same_bits(out, want) for out in outs)

    with ThreadPoolExecutor(len(calls)) as pool:
        assert all(pool.map(is_steady, calls, wants))


def test_forks_while_other_threads_are_inside_calls():
    printed = run_python("""
        import os, signal, warnings
        warnings.simplefilter("ignore")  # that forking beside threads is a risk
        rapt.set_num_threads(3)
        q = np.random.default_rng(0).standard_normal((1, 8, 128, 32), np.float32)
        want, done = rapt.attention(q, q, q), threading.Event()

        def keep_calling():
            while not done.is_set():
                rapt.attention(q, q, q)

        threads = [threading.Thread(target=keep_calling) for _ in range(2)]
        for thread in threads:
            thread.start()
        statuses = set()
        for _ in range(30):
            if (child := os.fork()) == 0:
                signal.alarm(60)
                os._exit(0 if np.array_equal(rapt.attention(q, q, q), want) else 1)
            statuses.add(os.waitpid(child, 0)[1])
        done.set()
        print(statuses)
    """)
    assert printed == "{0}"


def test_an_exit_while_other_threads_allocate_their_results():
    printed = run_python("""
        import time

        class Slow:
            float32 = np.float32

            def __init__(self, array):
                self.array, self.shape, self.dtype, self.device = array, array.shape, array.dtype, 0

            @classmethod
            def empty(cls, shape, *, dtype, device):
                time.sleep(0.0005)
                return cls(np.empty(shape, dtype))

            def __array_namespace__(self):
                return Slow

            def __dlpack_device__(self):
                return self.array.__dlpack_device__()

            def __dlpack__(self, **options):
                return self.array.__dlpack__(**options)

        def call_for_ever():
            while True:
                rapt.attention(q, q, q)

        q = Slow(np.ones((1, 1, 4, 8), np.float32))
        print(rapt.attention(q, q, q).array.mean())
        for _ in range(2):
            threading.Thread(target=call_for_ever, daemon=True).start()
        time.sleep(0.05)
    """)
    assert printed == "1.0"


@pytest.mark.gpu
def test_a_fork_and_an_exit_beside_gpu_calls():
    """CUDA does not work in a forked child, where a GPU call must raise rather than hang."""
    printed = run_python("""
        import os, signal, warnings
        from rapt._core.nvidia import find_gpus
        from rapt._selftest.gpu_array import GpuArray
        warnings.simplefilter("ignore")
        x, gpu = np.ones((1, 4, 256, 64), np.float32), find_gpus()[0]
        gpu.free = lambda address: None  # or the exit would free the arrays under the calls
        q, *outs = (GpuArray.asarray(x, device=gpu) for _ in range(5))
        rapt.attention(q, q, q, out=outs[0])
        if (child := os.fork()) == 0:
            signal.alarm(30)
            assert np.allclose(rapt.attention(x, x, x), 1)
            try:
                rapt.attention(q, q, q, out=outs[0])
            except (RuntimeError, OSError):
                os._exit(0)
            os._exit(1)
        print(os.waitpid(child, 0)[1])
        started = threading.Barrier(5)

        def call_for_ever(out):
            rapt.attention(q, q, q, out=out)
            started.wait()
            while True:
                rapt.attention(q, q, q, out=out)

        for out in outs:
            threading.Thread(target=call_for_ever, args=[out], daemon=True).start()
        started.wait()
    """)
    assert printed == "0"
