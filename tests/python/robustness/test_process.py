"""rapt as a guest in a Python process: imports, the GIL, threads and exit."""

import numpy as np
import pytest
from harness.processes import run_python

import rapt


def test_a_numpy_user_imports_no_other_framework():
    printed = run_python("""
        q = np.ones((1, 1, 2, 8), np.float32)
        rapt.attention(q, q, q, kv_lens=[1], out_dtype="bfloat16")
        print(sorted({"torch", "jax", "cupy", "transformers"} & sys.modules.keys()))
    """)
    assert printed == "[]"


def test_other_threads_run_during_a_call():
    # With so long a switch interval, the watcher can run only while a call has released the GIL.
    printed = run_python("""
        q = np.ones((1, 4, 512, 64), np.float32)
        out = np.empty_like(q)
        rapt.attention(q, q, q, out=out)
        sys.setswitchinterval(1000)
        go, seen, calling = threading.Event(), [], False
        watcher = threading.Thread(target=lambda: go.wait() and seen.append(calling))
        watcher.start()
        calling = True
        go.set()
        for _ in range(2000):
            if not seen:
                rapt.attention(q, q, q, out=out)
        calling = False
        watcher.join()
        print(seen)
    """)
    assert printed == "[True]"


def test_exit_while_daemon_threads_are_calling():
    printed = run_python("""
        q = np.ones((1, 4, 64, 64), np.float32)
        started = threading.Barrier(5)

        def call_for_ever():
            rapt.attention(q, q, q)
            started.wait()
            while True:
                rapt.attention(q, q, q)

        for _ in range(4):
            threading.Thread(target=call_for_ever, daemon=True).start()
        started.wait()
        print("leaving")
    """)
    assert printed == "leaving"


def test_exit_while_daemon_threads_are_recording():
    printed = run_python("""
        import time
        q = np.ones((1, 1, 4, 8), np.float32)
        started = threading.Barrier(9)

        def record_for_ever():
            with rapt.record() as calls:
                started.wait()
                while True:
                    rapt.attention(q, q, q)
                    calls.clear()

        for _ in range(8):
            threading.Thread(target=record_for_ever, daemon=True).start()
        started.wait()
        time.sleep(0.05)
        print("leaving")
    """)
    assert printed == "leaving"


def test_the_thread_count_can_be_set_and_restored():
    q = np.random.default_rng(0).standard_normal((2, 4, 200, 32), np.float32)
    default = rapt.num_threads()
    results = []
    try:
        for threads in (1, 5):
            rapt.set_num_threads(threads)
            assert rapt.num_threads() == threads
            results.append(rapt.attention(q, q, q, causal=True, batch_invariant=True))
    finally:
        rapt.set_num_threads(0)
    assert rapt.num_threads() == default
    assert np.array_equal(*results)


def test_pytorch_tensors_run_on_pytorchs_threads_where_that_is_safe():
    # Each line says whether a call started threads of rapt's own.
    printed = run_python("""
        import os, signal, warnings, torch
        warnings.simplefilter("ignore")
        torch.set_num_threads(2)
        rapt.set_num_threads(2)
        q = torch.randn(1, 8, 512, 64).exp().log()

        def call():
            before = len(os.listdir("/proc/self/task"))
            out = rapt.attention(q, q, q, batch_invariant=True).numpy()
            print(len(os.listdir("/proc/self/task")) > before, flush=True)
            return out

        def call_in_a_child():
            if (child := os.fork()) == 0:
                signal.alarm(60)
                call()
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0

        call_in_a_child()
        shared = call()
        call_in_a_child()
        rapt.set_num_threads(3)
        assert np.array_equal(shared, call())
    """)
    assert printed.split() == ["True", "False", "True", "True"]


def test_a_lower_thread_count_leaves_pytorchs_threads_alone():
    printed = run_python("""
        import os, torch
        torch.set_num_threads(6)
        rapt.set_num_threads(2)
        q = torch.from_numpy(np.ones((1, 8, 512, 64), np.float32))
        before = len(os.listdir("/proc/self/task"))
        rapt.attention(q, q, q)
        print(len(os.listdir("/proc/self/task")) - before)
    """)
    assert printed == "1"


@pytest.mark.parametrize(
    ("setting", "is_limited"),
    [
        ("", True),
        ("rapt.set_num_threads(3); rapt.set_num_threads(0)", True),
        ("rapt.set_num_threads(3)", False),
        ("os.environ['RAPT_NUM_THREADS'] = '3'", False),
    ],
)
def test_pytorchs_limit_holds_unless_rapt_has_a_setting(setting, is_limited):
    # Each line says whether a call started threads: here, and in a DataLoader's worker.
    printed = run_python(f"""
        import os, torch
        os.environ.pop("RAPT_NUM_THREADS", None)
        {setting}
        q = torch.from_numpy(np.ones((1, 8, 512, 64), np.float32))

        def call(_batch=None):
            before = len(os.listdir("/proc/self/task"))
            assert np.allclose(rapt.attention(q, q, q), 1)
            return len(os.listdir("/proc/self/task")) > before

        print(*torch.utils.data.DataLoader([0], num_workers=1, collate_fn=call))
        torch.set_num_threads(1)
        print(call())
    """)
    assert printed.split() == [str(not is_limited)] * 2


def test_a_child_that_first_imports_rapt_after_its_fork():
    program = """if True:
        import os, signal, torch
        torch.set_num_threads(2)
        q = torch.randn(1, 8, 512, 64).exp().log()  # starts OpenMP's threads, which a fork loses

        if (child := os.fork()) == 0:
            signal.alarm(60)
            import rapt
            rapt.set_num_threads(2)
            rapt.attention(q, q, q)
            os._exit(0)
        print(os.waitpid(child, 0)[1])
    """
    printed = run_python(f"""
        import subprocess
        subprocess.run([sys.executable, "-W", "ignore", "-c", {program!r}])
    """)
    assert printed == "0"
