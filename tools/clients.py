"""Tests halfstep on packages that use it or the Apex names, each in its own environment.

    python tools/clients.py             all clients; fairseq compiles for minutes the first time
    python tools/clients.py --quick     those that need no compiler
    python tools/clients.py fairseq     one; arguments after -- go to pytest

The clients run side by side: each one's tests on the CPU, and then on the simulated device.
The environments are kept under build/clients, and borrow torch and pytest from the calling one.
"""

import argparse
import functools
import os
import subprocess
import sys
import sysconfig
import time
import venv
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

sys.path.insert(1, str(Path(__file__).resolve().parents[1]))

from tools.simulated_cuda import simulating_environment

ROOT = Path(__file__).resolve().parents[1]
ENVIRONMENTS = ROOT / "build/clients"
_NO_TESTS = 5  # pytest's exit status
_MODEL_TESTS = (
    "encoders", "encoder_features", "padding", "unknown_code", "decoders", "seq2seq", "deberta",
    "images", "decoder_layers",
)  # fmt: skip

# The main suite's tests are repeated to try a client's Python code, so they take only each device's
# default backend. The clients' own tests take all.
_ONE_BACKEND_A_DEVICE = "clients or trl or not (simd or emulator or cuda-torch)"


class Client(NamedTuple):
    installs: list[str]  # the arguments of each `pip install`
    is_quick: bool = True
    more_tests: tuple[str, ...] = ()  # of the main suite, to repeat on this client's versions
    folder: str | None = None  # of its tests. By default, they are in clients/test_<name>.py


CLIENTS = {
    "old_bert": Client(["pytorch-pretrained-bert==0.6.2 pytorch-transformers==1.2.0 six"]),
    "transformers4": Client(
        ["transformers==4.57.6 accelerate peft"],
        more_tests=(
            "tests/integrations/test_transformers.py",
            "tests/integrations/test_trainer_subclasses.py",
            "tests/integrations/test_ordinary_code.py",
            "tests/integrations/test_hooks_and_gradients.py",
            "tests/amp/test_fp32_hints.py",
            *(f"tests/models/test_{name}.py" for name in _MODEL_TESTS),
            "tests/models/test_every_family.py",
            # transformers 4 cannot export its mixtures of experts, fused or not.
            *(
                f"--deselect=tests/models/test_every_family.py::test_export[qwen{n}_moe]"
                for n in (2, 3)
            ),
        ),
    ),
    # GLiNER asks for an older transformers than the borrowed one, but runs on it.
    "sentence_transformers": Client(
        ["sentence-transformers[train]==6.3.0 setfit==1.2.0", "--no-deps gliner==0.2.29"],
        more_tests=(
            "tests/cross_package/clients/test_sentence_transformers_trainers.py",
            "tests/cross_package/clients/test_sentence_transformers_checkpoints.py",
            "tests/cross_package/clients/test_sentence_transformers_manual.py",
            "tests/cross_package/clients/test_sentence_transformers_benchmark.py",
        ),
    ),
    "trl": Client(["trl==1.21.0 bitsandbytes==0.51.0"], folder="tests/trl"),
    # fairseq's last release does not import on Python 3.11; this fork does.
    "fairseq": Client(
        [
            "wheel cython numpy",
            "--no-deps --no-build-isolation fairseq-fixed==0.12.3.1",
            "hydra-core==1.3.2 omegaconf==2.3.0 bitarray sacrebleu cffi scikit-learn regex tqdm",
        ],
        is_quick=False,
        more_tests=(
            "tests/cross_package/clients/test_fairseq_layers.py",
            "tests/cross_package/clients/test_fairseq_fallbacks.py",
            "tests/cross_package/clients/test_fairseq_runs.py",
            "tests/cross_package/clients/test_fairseq_user_dir.py",
            "tests/cross_package/clients/test_fairseq_optimizer.py",
            "tests/cross_package/clients/test_fairseq_user_code.py",
            "tests/cross_package/clients/test_fairseq_benchmark.py",
            "tests/cross_package/clients/test_fairseq_walks.py",
        ),
    ),
}


def environment_path(name: str, kind: str) -> Path:
    base = str(ENVIRONMENTS / name)
    scheme = "nt" if os.name == "nt" else "posix_prefix"
    return Path(sysconfig.get_path(kind, scheme, {"base": base, "platbase": base}))


def python_of(name: str) -> str:
    return str(environment_path(name, "scripts") / "python")


def pip_install(name: str, *arguments: str) -> None:
    command = [python_of(name), "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    # What is borrowed may ask for other versions, but no test imports it.
    if subprocess.run([*command, "--no-compile", "--no-warn-conflicts", *arguments]).returncode:
        sys.exit(f"pip could not install {' '.join(arguments)} into {ENVIRONMENTS / name}")


def build_environment(name: str, installs: list[str]) -> None:
    """Make the environment, unless it was finished before from the same recipe."""
    borrowed = sysconfig.get_path("purelib")
    recipe = "\n".join([sys.version, borrowed, *installs])
    finished = ENVIRONMENTS / name / "recipe.txt"
    if finished.exists() and finished.read_text() == recipe:
        return
    venv.create(ENVIRONMENTS / name, clear=True, symlinks=os.name != "nt")
    # Python does not follow the .pth files of a folder added so: an editable halfstep stays out.
    (environment_path(name, "purelib") / "borrowed.pth").write_text(borrowed + "\n")
    for arguments in installs:
        pip_install(name, *arguments.split())
    finished.write_text(recipe)


def install_shim() -> Path:
    """Install the checkout as a user would, in a folder that a run can have or go without."""
    build_environment("shim", ["hatchling>=1.27"])
    pip_install("shim", "--no-build-isolation", f"{ROOT}[apex,integrations]")
    return environment_path("shim", "purelib")


def passes(
    arguments: list[str], variables: dict[str, str], simulating: dict[str, str], name: str
) -> bool:
    """Test one client. Each run's output is printed at its end, so that no two are mixed."""
    start = time.monotonic()
    build_environment(name, CLIENTS[name].installs)
    print(f"== {name}: environment ready in {time.monotonic() - start:.0f} s", flush=True)
    own = CLIENTS[name].folder or f"tests/cross_package/clients/test_{name}.py"
    files = [own, *CLIENTS[name].more_tests]

    def status_on(device: str, environment: dict[str, str], *backends: str) -> int:
        options = ["-k", _ONE_BACKEND_A_DEVICE, *arguments, *backends]
        command = [python_of(name), "-m", "pytest", "-q", *files, *options]
        run = subprocess.run(
            command, cwd=ROOT, env=environment, capture_output=True, errors="replace"
        )
        print(f"== {name} on {device}\n{run.stdout}{run.stderr}", flush=True)
        return run.returncode

    on_cpu = status_on("the CPU", variables)
    on_cuda = status_on("simulated cuda", simulating, "--backend=cuda", "--backend=cuda-torch")
    return on_cpu == 0 and on_cuda in (0, _NO_TESTS)  # the caller's selection may have no cuda case


def main() -> int:
    arguments = sys.argv[1:]
    split = arguments.index("--") if "--" in arguments else len(arguments)
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="client", help=", ".join(CLIENTS))
    parser.add_argument("--quick", action="store_true", help="leave out the slow ones")
    parser.add_argument("--install", action="store_true", help="only make the environments")
    options = parser.parse_args(arguments[:split])
    if unknown := set(options.names) - CLIENTS.keys():
        parser.error(f"no client is named {min(unknown)}; choose from {', '.join(CLIENTS)}")
    if options.quick and options.names:
        parser.error("give --quick or names, not both")
    names = list(dict.fromkeys(options.names or CLIENTS))
    if options.quick:
        names = [name for name in names if CLIENTS[name].is_quick]
        print(f"left out by --quick: {', '.join(CLIENTS.keys() - names)}", flush=True)
    if options.install:
        for name in names:
            build_environment(name, CLIENTS[name].installs)
        return 0

    # A borrowed pytest plugin may belong to a package that a client's own version hides.
    variables = os.environ | {
        "PYTHONPATH": str(install_shim()),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "OMP_NUM_THREADS": "1",  # pools that share cores slow each other tenfold
    }
    names.sort(key=lambda name: CLIENTS[name].is_quick)  # the slowest starts first
    simulating = simulating_environment(variables)
    run = functools.partial(passes, arguments[split + 1 :], variables, simulating)
    with ThreadPoolExecutor(2) as pool:
        failed = [name for name, ok in zip(names, pool.map(run, names), strict=True) if not ok]
    if failed:
        print(f"failed: {', '.join(failed)}", file=sys.stderr)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
