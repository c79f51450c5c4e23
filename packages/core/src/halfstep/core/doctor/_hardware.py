"""Checks what the kernels need: a driver, NVRTC and a supported GPU, or a C++ compiler."""

import shlex
from collections.abc import Iterator
from importlib.util import find_spec

import torch

from halfstep.core import _backend_mode
from halfstep.core._errors import KernelsUnavailableError
from halfstep.core.cuda import _gpu
from halfstep.core.cuda._driver import Driver
from halfstep.core.cuda._nvrtc import nvrtc_package, torch_nvrtc
from halfstep.core.doctor import _commands
from halfstep.core.doctor._report import Finding, Status, describe
from halfstep.core.simd._toolchain import find_compiler, vector_width

REINSTALL_DRIVER = "reboot; if nvidia-smi still fails, reinstall the NVIDIA driver"

_NO_DEVICE = 100  # CUDA_ERROR_NO_DEVICE
_CUDA_FOR_OLD_GPUS = "cu126"  # the last that torch builds for Maxwell and Pascal


def find_devices() -> list[torch.device]:
    devices = [torch.device("cpu")]
    if accelerator := torch.accelerator.current_accelerator(check_available=True):
        count = torch.accelerator.device_count()
        devices += [torch.device(accelerator.type, index) for index in range(count)]
    return devices


def check_driver() -> Iterator[Finding]:
    if torch.version.hip:
        yield Finding("driver", "ok", "NVIDIA's is not needed by a ROCm build")
        return
    try:
        driver = Driver()
    except KernelsUnavailableError as error:
        if torch.version.cuda is None:
            yield Finding("driver", "ok", "none, and a CPU build needs none")
        elif isinstance(error.__cause__, OSError):
            detail = f"none ({error.__cause__}); that is fine unless there is an NVIDIA GPU"
            yield Finding("driver", "note", detail)
        else:
            detail = f"too old to have the calls that halfstep makes ({error.__cause__})"
            yield Finding("driver", "problem", detail, "update the NVIDIA driver")
        return

    major, remainder = divmod(driver.integer("cuDriverGetVersion"), 1000)
    version = f"{major}.{remainder // 10}"
    status, remark, fix = _judge_driver(driver, major)
    yield Finding("driver", status, f"supports CUDA {version}{remark}", fix, {"cuda": version})


def _judge_driver(driver: Driver, major: int) -> tuple[Status, str, str | None]:
    started = driver.library.cuInit(0)
    if started == _NO_DEVICE:
        return "note", ", and sees no GPU; check CUDA_VISIBLE_DEVICES if there is one", None
    if torch.version.cuda is None:
        return "note", ", which this CPU build of torch cannot use", _commands.torch_for()
    # Within a major release, any driver runs any build.
    if major < int(torch.version.cuda.partition(".")[0]):
        remark = f", too old for torch's CUDA {torch.version.cuda}; update it, or change torch"
        return "problem", remark, _commands.torch_for()
    if started:
        return "problem", f", but {driver.error('cuInit', started)}", REINSTALL_DRIVER
    return "ok", "", None


def check_nvrtc() -> Iterator[Finding]:
    if torch.version.cuda is None:
        yield Finding("nvrtc", "ok", "not needed without a CUDA build of torch")
        return
    try:
        nvrtc = torch_nvrtc()
    except KernelsUnavailableError as error:
        package = nvrtc_package(int(torch.version.cuda.partition(".")[0]))
        fix = _commands.pip("install", "--force-reinstall", package)
        status = _severity() if torch.cuda.is_available() else "note"
        yield Finding("nvrtc", status, split_fix(error)[0], fix)
        return
    version = "{}.{}".format(*nvrtc.version)
    detail = f"{version}, compiles for sm_{', '.join(map(str, nvrtc.architectures))}"
    facts = {"version": version, "architectures": nvrtc.architectures}
    yield Finding("nvrtc", "ok", detail, facts=facts)


def check_device(device: torch.device) -> Iterator[Finding]:
    topic = str(device)
    if device.type == "cpu":
        capability = torch.backends.cpu.get_cpu_capability()
        yield Finding(topic, "ok", f"{capability}, threads: {torch.get_num_threads()}")
        return
    try:
        name = getattr(torch.get_device_module(device), "get_device_name", str)(device)
    except RuntimeError as error:
        yield Finding(topic, "problem", describe(error), _commands.torch_for())
        return
    if device.type != "cuda" or torch.version.cuda is None:
        yield Finding(topic, "ok", f"{name}; the kernels are for NVIDIA GPUs", facts={"name": name})
    else:
        yield _check_nvidia_gpu(device, name)


def _check_nvidia_gpu(device: torch.device, name: str) -> Finding:
    capability = int("{}{}".format(*torch.cuda.get_device_capability(device)))
    topic, detail = str(device), f"{name}, sm_{capability}"
    facts = {"name": name, "capability": capability}
    try:
        oldest = min(torch_nvrtc().architectures)
    except KernelsUnavailableError:
        return Finding(topic, "note", f"{detail}; its kernels need NVRTC", facts=facts)
    try:
        gpu = _gpu.gpus.find(device)
    except KernelsUnavailableError as error:
        fix = _commands.torch_for(_CUDA_FOR_OLD_GPUS) if capability < oldest else REINSTALL_DRIVER
        return Finding(topic, _severity(), f"{detail}; {split_fix(error)[0]}", fix, facts)
    assert gpu is not None
    facts["target"] = gpu.target
    if gpu.target.startswith("sm_"):
        return Finding(topic, "ok", f"{detail}; kernels are built for {gpu.target}", facts=facts)
    detail += f"; NVRTC does not know it, so the driver translates PTX for {gpu.target}"
    return Finding(topic, "note", detail, _commands.torch_for(), facts)


def check_simd() -> Iterator[Finding]:
    """Check the build tools. A missing one is only a note, since cached kernels need none."""
    purpose = "the optional CPU kernels"
    if missing := [name for name in ("ninja", "pybind11") if find_spec(name) is None]:
        detail = f"{purpose} need {' and '.join(missing)}"
        yield Finding("simd", "note", detail, _commands.install_extras(["simd"]))
        return
    try:
        compiler = shlex.join(find_compiler().command)
    except KernelsUnavailableError as error:
        cause, fix = split_fix(error)
        yield Finding("simd", "note", f"{purpose} cannot be built: {cause}", fix)
        return
    yield Finding("simd", "ok", f"{compiler} can build {purpose}, for {vector_width()}")


def split_fix(error: BaseException) -> tuple[str, str | None]:
    """Split an error from core, which reads "cause (details); fix", into the cause and the fix."""
    message, depth = str(error), 0
    for index, character in enumerate(message.partition("\n")[0]):
        depth += (character == "(") - (character == ")")
        if depth == 0 and message.startswith("; ", index):
            return message[:index], message[index + 2 :]
    return message, None


def _severity() -> Status:
    """The status for kernels that cannot run: only a note if the user has turned them off."""
    return "note" if _backend_mode.mode == "torch" else "problem"
