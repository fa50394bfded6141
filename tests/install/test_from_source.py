"""Installs that build the last commit afresh. `make check-install` runs these."""

import os
import shutil

import pytest
from outside import ROOT, TOOLS, Outside


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    server = Outside(tmp_path_factory.mktemp("repository"))
    server.run("git", "init", "--bare", "--initial-branch=main")
    server.run("git", "fetch", "--update-shallow", ROOT, "HEAD:refs/heads/main")
    return server.folder.as_uri()


def a_gpu_and_no_toolkit(folder):
    """CMake looks for nvcc beyond PATH, unless CUDACXX names one."""
    (folder / "bin").mkdir()
    (folder / "bin/nvidia-smi").write_text("#!/bin/sh\necho 9.0\n")
    (folder / "bin/nvidia-smi").chmod(0o755)
    return {"PATH": f"{folder}/bin:{os.environ['PATH']}", "CUDACXX": f"{folder}/absent/nvcc"}


@pytest.mark.parametrize("toolkit", [True, False], ids=["with_toolkit", "without_toolkit"])
def test_pip_installs_from_a_git_url(url, toolkit, tmp_path):
    if toolkit and not shutil.which("nvcc"):
        pytest.skip("there is no nvcc on PATH")
    user = Outside(tmp_path)
    if not toolkit:
        user.variables |= a_gpu_and_no_toolkit(tmp_path)
    log = user.pip_install("--verbose", f"rapt-attention[ort] @ git+{url}")
    assert ("There is a GPU but no nvcc" in log) != toolkit
    user.check_readme_example()
    user.check_plugin()
    user.check_selftest()


def test_pip_gets_the_headers_of_cudnn_for_a_cuda_build(url, tmp_path):
    """It compiles one source that needs them, and installs no library."""
    if not shutil.which("nvcc"):
        pytest.skip("there is no nvcc on PATH")
    settings = {
        "cmake.define.RAPT_CUDNN_INCLUDE_DIR": tmp_path,  # in place of any that this machine has
        "build.targets": "rapt_cudnn",
        "install.components": "none",
    }
    user = Outside(tmp_path, RAPT_CUDA_ARCHITECTURES="100")
    flags = [f"--config-settings={name}={value}" for name, value in settings.items()]
    log = user.pip_install("--verbose", "--no-deps", *flags, f"git+{url}")
    assert "pip download nvidia-cudnn-cu" in log and "rapt: cudnn kernel, with" in log


def test_fetch_content_and_then_cmake_install(url, tmp_path_factory):
    fetcher = Outside(tmp_path_factory.mktemp("fetcher"))
    for language in ("C", "CXX"):
        fetcher.check_cmake_project("FetchContent", language, f"-DRAPT_URL={url}")

    prefix = tmp_path_factory.mktemp("prefix")
    fetcher.run(TOOLS / "cmake", "--install", "build", "--prefix", prefix)
    shutil.rmtree(fetcher.folder)
    (library,) = prefix.glob("lib*/librapt.so")
    assert os.readlink(library) == "librapt.so.0"
    assert "soname: [librapt.so.0]" in Outside(prefix, LC_ALL="C").run("readelf", "-d", library)
    for language in ("C", "CXX"):
        user = Outside(tmp_path_factory.mktemp("finder"))
        user.check_cmake_project("find_package", language, f"-DCMAKE_PREFIX_PATH={prefix}")
