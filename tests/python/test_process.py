"""rapt as a guest in a Python process: imports, the GIL, threads and exit."""

import os
import time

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


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="a second thread must be running")
@pytest.mark.skipif(time.thread_time_ns() == time.thread_time_ns(), reason="CPU clocks are coarse")
def test_pytorchs_threads_are_borrowed_while_they_spin_and_not_once_they_sleep():
    script = """
        import os, time
        os.environ["OMP_WAIT_POLICY"] = "{}"
        import torch
        torch.set_num_threads(2)
        rapt.set_num_threads(2)
        q = torch.randn(1, 8, 512, 64).exp().log()
        first = rapt.attention(q, q, q)
        before = set(os.listdir("/proc/self/task"))
        rapt.attention(*[q.numpy()] * 3)
        (helper,) = set(os.listdir("/proc/self/task")) - before
        # Or else this thread could wake on the CPU of the spinning one, and stop it.
        mine, theirs, *_ = os.sched_getaffinity(0)
        for thread in map(int, before):
            os.sched_setaffinity(thread, [mine if thread == os.getpid() else theirs])

        def helper_state():
            time.sleep(0.05)
            return [line for line in open(f"/proc/self/task/{{helper}}/status") if "ctxt" in line]

        def call_wakes_the_helper():
            asleep = helper_state()
            assert torch.equal(first, rapt.attention(q, q, q))
            return helper_state() != asleep

        # A busy machine may take the CPU from a spinning thread, or be slow to run a woken one.
        print(any(call_wakes_the_helper() == {} for _ in range(100)))
    """
    assert run_python(script.format("passive", True)) == "True"
    assert run_python(script.format("active", False)) == "True"
