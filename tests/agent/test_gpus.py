import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest

from rankpulse.agent import torch_hooks
from rankpulse.agent.witness.nvml import Nvml
from rankpulse.diagnosis.readings import Gpu
from tests.support.processes import wait_for


@pytest.fixture
def library(tmp_path):
    if not shutil.which("cc"):
        pytest.skip("there is no C compiler")
    built, source = tmp_path / "libnvidia-ml.so.1", Path(__file__).with_name("nvml_stand_in.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", built, source], check=True)
    return built


def test_a_healthy_gpu_at_its_power_cap_with_old_errors_shows_no_trouble(library):
    nvml = Nvml(str(library))

    assert msgspec.convert(nvml.sample("GPU-good"), Gpu) == Gpu(2, 97, 70 << 30, 80 << 30, 60)
    assert nvml.sample("GPU-elsewhere") is None


def test_the_witness_reports_a_failing_gpu_for_the_rank_that_uses_it(library, server, start_rank):
    code = """
    from rankpulse.agent import boot
    boot.rank._device = "cuda:0", ["GPU-good", "GPU-bad"][int(os.environ["RANK"])]
    until("never")
    """
    for rank in range(2):
        start_rank(server.url, code, rank, 2, env={"LD_LIBRARY_PATH": library.parent})

    wait_for(lambda: "Xid 79" in str(server.incidents()), server.incidents)
    incident = server.wait_for_incident(kind="hardware", culprits=[1])
    assert all(words in incident["summary"] for words in ("GPU 5", "ECC", "heat"))


def test_a_rank_names_its_gpu_by_uuid_under_cuda_visible_devices(monkeypatch):
    cuda = SimpleNamespace(
        is_initialized=lambda: True,
        current_device=lambda: 1,
        get_device_properties=lambda index: SimpleNamespace(uuid=f"ab-{index}"),
    )
    monkeypatch.setitem(sys.modules, "torch.cuda", cuda)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6")

    assert torch_hooks.current_device() == ("cuda:1 (GPU 6)", "GPU-ab-1")
