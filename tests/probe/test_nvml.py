"""NVML is faked at the pynvml boundary, with its documented errors."""

from pathlib import Path
from types import SimpleNamespace

import pynvml
import pytest

from tests.support import card, healthy
from yolotune.domain.errors import InputError
from yolotune.domain.machine import Gpu
from yolotune.domain.placement import choose_device
from yolotune.domain.settings import Settings
from yolotune.domain.units import GIB
from yolotune.probe import nvml
from yolotune.probe.gpu import in_cuda_order, probe_gpus
from yolotune.probe.telemetry import Sampler
from yolotune.tuning.predict import footprint

MEMORY = healthy().machine.memory


def device(uuid, free=10, **answers):
    pool = SimpleNamespace(total=24 * GIB, free=free * GIB, used=(24 - free) * GIB)
    known = {
        "UUID": uuid,
        "Name": b"RTX",
        "MemoryInfo": pool,
        "CudaComputeCapability": (8, 6),
        "ComputeRunningProcesses": [],
    }
    return known | {"UtilizationRates": SimpleNamespace(gpu=0)} | answers


@pytest.fixture
def driver(monkeypatch):
    def install(*devices, started=None):
        def answer(value):
            if value is None or isinstance(value, Exception):
                raise value or pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
            return value

        for name in (name for name in dir(pynvml) if name.startswith("nvmlDeviceGet")):
            monkeypatch.setattr(pynvml, name, lambda handle, *args, key=name[13:]: answer(handle.get(key)))
        whole = {
            "nvmlInit": lambda: answer(started or True),
            "nvmlShutdown": lambda: None,
            "nvmlSystemGetDriverVersion": lambda: "550.54",
            "nvmlSystemGetCudaDriverVersion": lambda: 12040,
            "nvmlDeviceGetCount": lambda: len(devices),
            "nvmlDeviceGetHandleByIndex": lambda index: answer(devices[index]),
            "nvmlDeviceGetHandleByUUID": lambda uuid: answer(next((d for d in devices if d["UUID"] == uuid), None)),
            "nvmlDeviceGetMigDeviceHandleByIndex": lambda handle, slot: answer(handle["slots"][slot]),
        }
        for name, function in whole.items():
            monkeypatch.setattr(pynvml, name, function)

    return install


def found(**env):
    return probe_gpus(MEMORY, env, Path("/nowhere"))


@pytest.mark.parametrize("code", [pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED])
def test_no_driver_is_no_gpu(driver, code):
    driver(started=pynvml.NVMLError(code))
    assert (found().gpus, found().driver) == ((), None)


@pytest.mark.parametrize(
    ("visible", "uuids"),
    [("2,0", "ca"), ("GPU-b", "b"), ("1,7,0", "b"), ("", ""), ("-1", ""), ("NoDevFiles", ""), ("0,0", "a")],
)
def test_cuda_visible_devices(driver, visible, uuids):
    driver(device("GPU-aaaa"), device("GPU-bbbb"), device("GPU-cccc"))
    assert [(g.index, g.uuid[-1]) for g in found(CUDA_VISIBLE_DEVICES=visible).gpus] == list(enumerate(uuids))


def test_cudas_order_is_matched_by_uuid(driver):
    driver(device("GPU-aaaa", free=1), device("GPU-bbbb", free=20))
    merged = in_cuda_order((Gpu(0, "bbbb"), Gpu(1, "aaaa")), found().gpus, MEMORY)
    assert [(gpu.index, gpu.free_bytes // GIB) for gpu in merged] == [(0, 20), (1, 1)]
    assert (found().driver, found().cuda, merged[0].name) == ("550.54", (12, 4), "RTX")


def test_mig_instances_have_their_own_memory_and_no_utilisation(driver):
    slots = [
        device("MIG-1111", free=4, UtilizationRates=None),
        pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND),
        device("MIG-2222", free=5, UtilizationRates=None),
    ]
    driver(device("GPU-aaaa", MigMode=[1, 1], MaxMigDeviceCount=3, slots=slots))
    (gpu,) = found(CUDA_VISIBLE_DEVICES="MIG-2222").gpus
    assert (gpu.mig, gpu.free_bytes, gpu.utilisation) == (True, 5 * GIB, None)


def test_wsl_and_a_lost_gpu(driver):
    driver(
        pynvml.NVMLError(pynvml.NVML_ERROR_GPU_IS_LOST),
        device("GPU-bbbb", UtilizationRates=None, ComputeRunningProcesses=None),
    )
    (gpu,) = found().gpus
    assert (gpu.uuid, gpu.utilisation, gpu.other_processes, gpu.free_bytes) == ("GPU-bbbb", None, None, 10 * GIB)


def test_unified_memory_is_one_pool(driver):
    driver(device("GPU-aaaa", Name="NVIDIA GB10", MemoryInfo=None))
    (gpu,) = found().gpus
    assert gpu.unified and gpu.free_bytes == MEMORY.available_bytes
    apart, shared = (footprint.project(healthy(machine__gpus=(g,)), Settings(device="0")) for g in (card(), gpu))
    assert shared.ram_bytes == pytest.approx(apart.ram_bytes + apart.gpu_bytes)


def test_the_freest_gpu_is_picked_when_none_is_named():
    machine = healthy(machine__gpus=(card(0, free_bytes=GIB), card(1), card(2, free_bytes=9 * GIB))).machine
    assert [choose_device(machine, named) for named in (None, "-1,-1", "1,-1", "0", "cpu")] == [
        "1",
        "1,2",
        "1,2",
        "0",
        "cpu",
    ]
    with pytest.raises(InputError, match="does not exist"):
        choose_device(machine, "3")


def test_telemetry_covers_only_the_window_and_may_be_unknown(driver):
    driver(gpu := device("GPU-aaaa", CurrPcieLinkWidth=16))
    now = 0
    sampler = Sampler([Gpu(0, "GPU-aaaa")], lambda: now)
    for now in range(10):
        busy = 3 <= now <= 7
        gpu |= {"UtilizationRates": SimpleNamespace(gpu=90 * busy), "TotalEnergyConsumption": 200_000 * now}
        gpu["CurrentClocksEventReasons"] = 0x4 | 0x40 * busy | 0x80 * (now == 5)
        sampler.sample()
    seen = sampler.during(3, 7)
    assert (seen.utilisation, seen.watts, seen.joules, seen.pcie_width) == (90, 200, 800, 16)
    assert (seen.throttle, seen.celsius, sampler.during(20, 30)) == (("thermal (hardware)",), None, None)


def test_a_name_that_is_no_text_as_under_wsl(driver):
    driver(device("GPU-aaaa", Name=UnicodeDecodeError("utf-8", b"\xf8", 0, 1, "invalid start byte")))
    assert [(gpu.name, gpu.free_bytes) for gpu in found().gpus] == [(None, 10 * GIB)]


def test_desktop_programs_are_no_compute_jobs(driver):
    desktop, job = [SimpleNamespace(pid=pid) for pid in (4, 8)], SimpleNamespace(pid=12)
    driver(
        *(
            device(f"GPU-{len(jobs)}", ComputeRunningProcesses=desktop + jobs, GraphicsRunningProcesses=desktop)
            for jobs in ([], [job])
        )
    )
    assert [gpu.other_processes for gpu in found().gpus] == [0, 1]


def test_a_function_that_an_old_driver_lacks_is_unknown(monkeypatch):
    def lacking(handle):
        raise pynvml.NVMLLibraryMismatchError("Unversioned function called and the pyNVML version does not match")

    monkeypatch.setattr(pynvml, "nvmlDeviceGetComputeRunningProcesses", lacking)
    assert nvml.query("nvmlDeviceGetComputeRunningProcesses", None) is None
