import subprocess
import sys

SCRIPT = """
import os, torch
from dcs_fscil.core.devices import prepare_process
torch.set_num_threads(2)
os.cpu_count = lambda: 16
os.environ.pop("OMP_WAIT_POLICY", None)
prepare_process()
"""


def test_a_program_may_end_right_after_its_idle_threads_start():
    ended = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, check=False)
    assert ended.returncode == 0, ended.stderr


def test_a_command_that_loads_the_compiler_ends_quietly():
    script = "import torch._dynamo; from dcs_fscil.cli import main; main()"
    ended = subprocess.run([sys.executable, "-c", script, "info", "absent"], capture_output=True, text=True)
    assert ended.stderr.startswith("dcs-fscil: ") and len(ended.stderr.splitlines()) == 1, ended.stderr
