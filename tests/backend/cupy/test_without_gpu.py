"""What a machine without a GPU is told, and what NVRTC can confirm on it."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import minidl
from minidl.backend.cupy import CupyBackend, launch
from minidl.cli import main

CHECK = Path(__file__).parents[3] / "examples/benchmarks/gpu_check.py"
PROGRAMS = [(file, dtype) for file, dtypes in launch.FILES.items() for dtype in dtypes]
without_gpu = pytest.mark.skipif("cupy" in minidl.available_backends(), reason="there is a GPU")


@pytest.mark.parametrize("is_narrow", [True, False])
@pytest.mark.parametrize(("file", "dtype"), PROGRAMS)
def test_nvrtc_compiles_every_kernel_without_a_warning(file, dtype, is_narrow):
    nvrtc, source = pytest.importorskip("cupy").cuda.nvrtc, launch.source(file, dtype, is_narrow)
    program = nvrtc.createProgram(source, f"{file}.cu", [], [])
    try:  # with the options that CuPy adds, down to a GPU's machine code
        nvrtc.compileProgram(program, ["-arch=sm_90", "--std=c++17", "-ftz=true"])
    except nvrtc.NVRTCError:
        pytest.fail(nvrtc.getProgramLog(program))
    log, machine_code = nvrtc.getProgramLog(program), nvrtc.getCUBIN(program)
    nvrtc.destroyProgram(program)
    assert not log.strip("\0 \n")
    names = re.findall(r"^KERNEL (\w+)", source, re.MULTILINE)
    assert names and all(f".text.{name}\0".encode() in machine_code for name in names)


@without_gpu
def test_the_backend_says_that_there_is_no_gpu():
    pytest.importorskip("cupy")
    with pytest.raises(RuntimeError, match=r"no NVIDIA driver|too old|no GPU"):
        CupyBackend()


def test_without_cupy_the_message_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(RuntimeError, match=r'needs cupy.*pip install "\.\[cuda12\]"'):
        CupyBackend()


def test_info_says_why_a_backend_is_not_usable(capsys):
    assert main(["info"]) == 0
    rows = dict(
        line.split(None, 1) for line in capsys.readouterr().out.splitlines() if "  " in line
    )
    assert rows["minidl"] == minidl.__version__
    assert rows["threads"] == str(minidl.get_num_threads())
    assert rows["blas"]
    for name in ("numpy", "numba", "cupy", "reference"):
        state, reason = rows[name].split(": ", 1)
        assert state == ("usable" if name in minidl.available_backends() else "not usable")
        assert reason


@pytest.mark.slow
def test_the_gpu_check_goes_on_after_a_failure_and_a_hang(tmp_path, monkeypatch, capsys):
    script = runpy.run_path(str(CHECK))
    stages = {
        "fails": (["-c", "print('broken'); 1 / 0"], 20),
        "hangs": (["-c", "while 1: pass"], 1),
    }
    stages["works"] = ["-c", "import minidl; print('fine')"], 20
    monkeypatch.chdir(tmp_path)
    assert not script["run_stages"](stages, tmp_path / "results.txt")
    text = (tmp_path / "results.txt").read_text()
    assert text == capsys.readouterr().out
    assert all(
        x in text for x in ("broken", "fails: FAILED", "hangs: STOPPED", "fine", "works: passed")
    )


def test_the_gpu_check_begins_with_the_gpus_own_tests():
    arguments, _ = runpy.run_path(str(CHECK))["all_stages"]("sample")["tests"]
    files, here = [Path(x) for x in arguments if x.endswith(".py")], Path(__file__).parent
    assert files[0].parent == here and sorted(files) == sorted(here.parents[1].rglob("test_*.py"))


@pytest.mark.parametrize("library", ["libtorch_cpu.so", "libtorch_cuda.so", "torch_cuda.dll"])
def test_the_gpu_check_races_only_a_cuda_build_of_pytorch(library, tmp_path, monkeypatch):
    (tmp_path / "torch/lib").mkdir(parents=True)
    (tmp_path / "torch/__init__.py").touch()
    (tmp_path / "torch/lib" / library).touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "torch", raising=False)
    stages = runpy.run_path(str(CHECK))["all_stages"]("sample")
    assert ("steps at 64" in stages) == ("cuda" in library)


@without_gpu
def test_the_gpu_check_says_at_once_that_there_is_no_gpu(tmp_path):
    result = subprocess.run([sys.executable, CHECK], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 1 and "no GPU" in result.stderr and not list(tmp_path.iterdir())
