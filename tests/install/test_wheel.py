"""The wheel, in clean environments. `make check-wheel` runs these."""

import platform
import zipfile
from pathlib import Path

import pytest
from outside import ROOT, Outside


@pytest.fixture(scope="module")
def plain(wheel, tmp_path_factory):
    user = Outside(tmp_path_factory.mktemp("plain"))
    user.pip_install(wheel)
    return user


def test_it_holds_the_libraries_headers_and_types(wheel):
    headers = [f"include/rapt/{path.name}" for path in (ROOT / "include/rapt").iterdir()]
    wanted = ["librapt.so", "librapt_ort.so", "py.typed", "_native.pyi", *headers]
    held = zipfile.ZipFile(wheel).namelist()
    assert {f"rapt/{name}" for name in wanted} <= set(held)
    assert [name for name in held if "librapt.so" in name] == ["rapt/librapt.so"]


def test_it_is_a_manylinux_wheel_with_no_library_grafted_in(wheel):
    assert Path(wheel).stem.endswith(f"-manylinux_2_28_{platform.machine()}")
    assert not [name for name in zipfile.ZipFile(wheel).namelist() if ".libs/" in name]


def test_it_brings_only_numpy_and_ml_dtypes(plain):
    listing = "import importlib.metadata as m; print(*(each.name for each in m.distributions()))"
    installed = plain.run(plain.python, "-c", listing).replace("-", "_").split()
    assert sorted(installed) == ["ml_dtypes", "numpy", "rapt_attention"]


def test_vllm_finds_its_entry_points(plain):
    program = """if True:
        from importlib.metadata import entry_points
        for group in ("vllm.general_plugins", "vllm.platform_plugins"):
            print(entry_points(group=group)["rapt"].load().__name__)
    """
    assert plain.run(plain.python, "-c", program).split() == ["register", "choose_platform"]


def test_the_readme_example_runs(plain):
    plain.check_readme_example()


def test_the_selftest_passes(plain):
    plain.check_selftest()


@pytest.mark.parametrize("language", ["C", "CXX"])
def test_cmake_finds_it(plain, language, tmp_path):
    folder = plain.run(plain.rapt, "info", "--cmake-dir").strip()
    Outside(tmp_path).check_cmake_project("find_package", language, f"-Drapt_DIR={folder}")


def test_the_plugin_runs(wheel, tmp_path):
    user = Outside(tmp_path)
    user.pip_install(f"{wheel}[ort]")
    user.check_plugin()
