"""The kernels hold nothing that only this processor has."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("numba")
pytestmark = pytest.mark.slow  # each compiles afresh

FOR_ARM = """
import llvmlite.binding as llvm
import minidl
from minidl.backend.numba import jit
from tests.compiler.networks import RandomNetwork

for seed in range(30):
    model = minidl.compile(RandomNetwork(seed))
    sum(y.sum() for y in model(minidl.randn(model.input_shape, requires_grad=True))).backward()
    minidl.optim.Adam(model.parameters() or [minidl.nn.Parameter(1.0)]).step()

llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()
arm = llvm.Target.from_triple("aarch64-unknown-linux-gnu").create_target_machine()
for kernel in jit._compiled.values():
    module = llvm.parse_assembly(kernel.inspect_llvm())
    module.triple, module.data_layout = arm.triple, str(arm.target_data)
    print(arm.emit_assembly(module))
"""


def test_they_compile_to_the_vector_instructions_of_64_bit_arm(tmp_path):
    settings = {"NUMBA_CACHE_DIR": str(tmp_path), "NUMBA_CPU_NAME": "generic"}
    environment = os.environ | settings | {"MINIDL_BACKEND": "numba"}
    root = Path(__file__).parents[2]
    command = [sys.executable, "-c", FOR_ARM]
    assembly = subprocess.check_output(command, env=environment, cwd=root, text=True)
    assert "fmla\tv" in assembly  # a multiply-add of vectors
