"""`vllm serve` on loopback, with a request of OpenAI's kind."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import httpx
import transformers
from engines import SETTINGS, SMOLLM, reference_model

MESSAGES = [{"role": "user", "content": "What is the capital of France?"}]


def flags():
    for name, value in SETTINGS.items():
        yield "--" + name.replace("_", "-")
        if value is not True:
            yield value if isinstance(value, str) else json.dumps(value)


@contextlib.contextmanager
def server(log):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [Path(sys.executable).with_name("vllm"), "serve", SMOLLM, *flags()]
    command += ["--host", "127.0.0.1", "--port", str(port)]
    environment = os.environ | {"RAPT_LOG": "1"}
    with (
        log.open("w") as file,
        subprocess.Popen(
            command, env=environment, stdout=file, stderr=file, process_group=0
        ) as run,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=120) as client,
    ):
        try:
            deadline = time.monotonic() + 900
            while "Application startup complete" not in log.read_text():
                assert run.poll() is None and time.monotonic() < deadline, log.read_text()[-5000:]
                time.sleep(0.5)
            yield client
        finally:
            run.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                run.wait(30)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(run.pid, signal.SIGKILL)


def test_a_chat_completion(tmp_path):
    request = {"model": SMOLLM, "messages": MESSAGES, "temperature": 0, "max_tokens": 7}
    with server(log := tmp_path / "log") as client:
        reply = client.post("/v1/chat/completions", json=request).raise_for_status().json()
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM)
    prompt = tokenizer.apply_chat_template(
        MESSAGES, add_generation_prompt=True, return_tensors="pt"
    )
    tokens = reference_model(SMOLLM).generate(**prompt, max_new_tokens=7, do_sample=False)
    assert reply["choices"][0]["message"]["content"] == tokenizer.decode(tokens[0, -7:])
    assert "rapt: cpu_" in log.read_text()
