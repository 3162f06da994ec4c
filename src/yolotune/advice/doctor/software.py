"""Rules about Python, torch, the driver, OpenCV, Ultralytics and mixed precision."""

import re

from yolotune.advice.doctor.case import Case, Diagnosis

_WHEELS = "https://download.pytorch.org/whl"


def _version(text: str | None) -> tuple[int, ...]:
    return tuple(int(part) for part in re.findall(r"\d+", text or "")[:2])


def _reinstall(case: Case) -> str:
    """Return the pip command for a CUDA build of torch. A build needs a driver of its major version or later."""
    build = {11: "cu118", 12: "cu126"}.get((case.machine.driver_cuda or (13,))[0], "cu130")
    return f"{case.pip} install --force-reinstall torch torchvision --index-url {_WHEELS}/{build}"


def torch_broken(case: Case) -> Diagnosis:
    if error := case.software.import_errors.get("torch"):
        return "error", f"torch does not import: {error}", f"{case.pip} install --force-reinstall torch torchvision"
    return None


def torch_cpu_build(case: Case) -> Diagnosis:
    if case.machine.driver and case.software.torch_cuda == "":
        message = (
            f"There is an NVIDIA driver ({case.machine.driver}), "
            f"but torch {case.software.torch} was built without CUDA."
        )
        return "error", message, _reinstall(case)
    return None


def driver_too_old(case: Case) -> Diagnosis:
    built, driver = _version(case.software.torch_cuda), case.machine.driver_cuda
    if built and driver and driver[0] < built[0]:
        message = f"torch needs CUDA {case.software.torch_cuda}, and the driver stops at {driver[0]}.{driver[1]}."
        return "error", message, _reinstall(case)
    return None


def cuda_unusable(case: Case) -> Diagnosis:
    software = case.software
    if case.absent_device and not case.machine.driver:
        return (
            "error",
            f"The job asks for the GPU {case.absent_device}, and there is no NVIDIA driver.",
            case.fix("nvidia-smi", "in Docker, add --gpus all"),
        )
    wanted = case.machine.gpus or case.absent_device or "torch cannot" in case.machine.gpu_source
    if wanted and software.torch_cuda and software.cuda_available is False and not driver_too_old(case):
        message = f"torch {software.torch} has CUDA and the driver is {case.machine.driver}, but torch finds no GPU."
        on_windows, elsewhere = "nvidia-smi & set CUDA_VISIBLE_DEVICES", 'nvidia-smi; echo "$CUDA_VISIBLE_DEVICES"'
        return "error", message, on_windows if case.machine.shell.is_cmd else elsewhere
    return None


def torchvision_mismatch(case: Case) -> Diagnosis:
    software = case.software
    error = software.import_errors.get("torchvision")
    if "torch" in software.import_errors or not (error or software.torchvision_needs):
        return None
    fix = f"{case.pip} install --upgrade torchvision {case.machine.shell.command([f'torch=={software.torch}'])}"
    needs = f" It asks for {software.torchvision_needs}." * bool(software.torchvision_needs)
    if error:
        return "error", f"torchvision {software.torchvision} fails beside torch {software.torch}: {error}{needs}", fix
    return (
        "warning",
        f"torchvision {software.torchvision} loads, but was not made for torch {software.torch}.{needs}",
        fix,
    )


def other_interpreter(case: Case) -> Diagnosis:
    active, software = case.software.active_environment, case.software
    if active and active != software.prefix:
        message = f"The active environment is {active}, but yolotune runs in {software.prefix}, with that one's torch."
        shell = case.machine.shell  # on Windows, Python's path depends on the tool that made the environment
        python = "python" if shell.is_cmd else shell.path(active, "bin", "python")
        return (
            "warning",
            message,
            case.fix(shell.command([python, "-m", "yolotune", "doctor"]), "install it there first"),
        )
    return None


def opencv_broken(case: Case) -> Diagnosis:
    if error := case.software.import_errors.get("cv2"):
        headless = "libGL" in error or "libglib" in error or "libxcb" in error
        fix = f"{case.pip} uninstall -y opencv-python && {case.pip} install opencv-python-headless"
        return (
            "error",
            f"OpenCV does not import: {error}",
            fix if headless else f"{case.pip} install --force-reinstall opencv-python",
        )
    return None


def bf16_unused(case: Case) -> Diagnosis:
    if case.settings.kind == "cpu" and case.machine.cpu.bf16 and not case.trials:
        return "info", "This CPU has bf16 instructions, which plain Ultralytics never uses.", case.command("sweep")
    return None


def bf16_unsupported(case: Case) -> Diagnosis:
    if case.job.arg("amp") == "bf16" and not (
        case.cards and all(g.bf16 for g in case.cards) and "bf16" in case.software.features
    ):
        return (
            "error",
            "amp=bf16 needs a GPU of compute capability 8.0 and a recent Ultralytics.",
            "yolo train amp=True ...",
        )
    return None


def fp16_faulty(case: Case) -> Diagnosis:
    if card := next((gpu for gpu in case.cards if not gpu.fp16), None):
        return (
            "info",
            f"fp16 gives NaN losses on the {card.name}, so it trains in fp32, with more memory.",
            "yolo train amp=False ...",
        )
    return None


def ultralytics_old(case: Case) -> Diagnosis:
    on_a_gpu = case.settings.kind == "cuda"
    gains = {
        "channels_last": ("trains in the channels-last layout, which suits tensor cores", on_a_gpu),
        "separate_pixels": ("lets yolotune augment on the GPU", on_a_gpu and case.job.has_boxes),
        "shares_ram_cache": (
            "shares one RAM cache among spawned workers",
            on_a_gpu and case.spawns_workers and case.settings.cache == "ram",
        ),
    }
    missed = [gain for feature, (gain, counts) in gains.items() if counts and feature not in case.software.features]
    if missed:
        message = (
            f"A newer Ultralytics than {case.software.ultralytics} should be faster here: it {', and '.join(missed)}."
        )
        return "info", message, f"{case.pip} install --upgrade {case.machine.shell.command(['ultralytics<8.5'])}"
    return None
