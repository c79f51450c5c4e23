"""Compiles kernels with the real NVRTC, and reads what it made. Needs no GPU.

python -m tools.machine_code [--nvrtc 13] [--arch 90] [--all] [TEXT IN THE VARIANT ...]
"""

import argparse
import functools
import re
import shutil
import struct
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from halfstep.core.cuda._kernel import Variant
from halfstep.core.cuda._nvrtc import load_nvrtc

# Pairs of NVRTC's major version and an architecture.
TARGETS = [*((12, arch) for arch in (70, 75, 80, 90)), *((13, arch) for arch in (75, 80, 90, 120))]

# What one multiprocessor holds, by architecture: threads, blocks and KB of shared memory.
_LIMITS = {
    70: (2048, 32, 96),
    75: (1024, 16, 64),
    80: (2048, 32, 164),
    90: (2048, 32, 228),
    120: (1536, 24, 100),
}
_REGISTERS_PER_QUARTER = 16384  # a multiprocessor's warps are dealt to four register files

# From sm_70 on, an instruction is 16 bytes, with its opcode in bits 0-8 and the size of its access
# in bits 73-75. nvdisasm refuses sm_70 and is slow to start; the tests hold this reading to it.
_OPCODES = {0x181: "load", 0x186: "store"}
_ACCESS_BITS = (8, 8, 16, 16, 32, 64, 128, 256)


class MachineCode(NamedTuple):
    cubin: bytes
    registers: int
    local_bytes: int  # the stack frame, which spills go to, and local arrays
    shared_bytes: int
    occupancy: float  # the share of a multiprocessor's threads that can be resident
    accesses: Counter[tuple[str, int]]  # global memory instructions, such as ("load", 128)


def inspect(variant: Variant, nvrtc_major: int, architecture: int) -> MachineCode:
    cubin = _nvrtc(nvrtc_major).compile(variant, f"sm_{architecture}")
    report = run_tool("cuobjdump", "--dump-resource-usage", cubin=cubin)
    of_kernel = report.partition(f"Function {variant.kernel.name}:")[2].splitlines()[1]
    usage = {name: int(size) for name, size in re.findall(r"(\w+):(\d+)", of_kernel)}
    registers, shared = usage["REG"], usage["SHARED"]
    return MachineCode(
        cubin,
        registers,
        usage["STACK"] + usage["LOCAL"],
        shared,
        _occupancy(architecture, variant.threads, registers, shared),
        Counter(_global_accesses(cubin)),
    )


def run_tool(name: str, *options: str, cubin: bytes) -> str:
    """The output of cuobjdump or nvdisasm, from NVIDIA's wheels or from the PATH."""
    in_wheels = (Path(entry, "nvidia/cu13/bin", name) for entry in sys.path)
    tool = next(filter(Path.is_file, in_wheels), None) or shutil.which(name)
    if tool is None:
        raise FileNotFoundError(f"{name} is missing; pip install nvidia-cuda-{name}")
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(cubin)
        command = [str(tool), *options, file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


_nvrtc = functools.cache(load_nvrtc)


def _global_accesses(cubin: bytes) -> Iterator[tuple[str, int]]:
    """Read every executable section of the ELF file."""
    table, entry_bytes, count = struct.unpack_from("<40xQ10xHH", cubin)
    for entry in range(table, table + count * entry_bytes, entry_bytes):
        flags, start, size = struct.unpack_from("<8xQ8xQQ", cubin, entry)
        if flags & 4:  # SHF_EXECINSTR
            for low, high in struct.iter_unpack("<QQ", cubin[start : start + size]):
                if kind := _OPCODES.get(low & 0x1FF):
                    yield kind, _ACCESS_BITS[high >> 9 & 7]


def _occupancy(architecture: int, threads: int, registers: int, shared_bytes: int) -> float:
    most_threads, most_blocks, shared_kb = _LIMITS[architecture]
    warp_registers = 32 * -(-registers // 8) * 8
    blocks = min(
        most_blocks,
        most_threads // threads,
        4 * (_REGISTERS_PER_QUARTER // warp_registers) // -(-threads // 32),
        shared_kb * 1024 // max(1, shared_bytes),
    )
    return blocks * threads / most_threads


def main() -> int:
    from tools.planned_variants import heaviest, sweep

    parser = argparse.ArgumentParser(description="Print what NVRTC makes of each kernel variant.")
    parser.add_argument("text", nargs="*", help="only variants with all of these, as kWidth=768")
    parser.add_argument("--nvrtc", type=int, choices=(12, 13), default=13)
    parser.add_argument("--arch", type=int, choices=sorted(_LIMITS), default=90)
    parser.add_argument("--all", action="store_true", help="not only the likeliest to spill")
    arguments = parser.parse_args()

    variants = [v for v in sweep() if all(text in repr(v) for text in arguments.text)]
    if not (arguments.all or arguments.text):
        variants = heaviest(variants)
    print("registers  local  shared  occupancy  128-bit loads  128-bit stores  variant")
    spilled = 0
    for variant in sorted(variants, key=lambda variant: variant.kernel.path):
        code = inspect(variant, arguments.nvrtc, arguments.arch)
        spilled += code.local_bytes > 0
        loads, stores = (_wide_share(code, kind) for kind in ("load", "store"))
        print(
            f"{code.registers:9}  {code.local_bytes:5}  {code.shared_bytes:6}  "
            f"{code.occupancy:9.0%}  {loads:>13}  {stores:>14}  {variant}".replace("torch.", ""),
            flush=True,
        )
    print(f"{spilled} of {len(variants)} variants use local memory")
    return int(spilled > 0)


def _wide_share(code: MachineCode, kind: str) -> str:
    total = sum(count for (other, _), count in code.accesses.items() if other == kind)
    return f"{code.accesses[kind, 128]} of {total}"


if __name__ == "__main__":
    sys.exit(main())
