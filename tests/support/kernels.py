"""Kernels whose source is in a test, or is shipped source with an edit."""

from halfstep.core.cuda._kernel import Kernel, Variant


class EditedVariant(Variant):
    """A variant with some files under csrc/ added or replaced."""

    def __init__(self, kernel, threads, constants, files):
        super().__init__(kernel, threads, constants)
        self.files = files

    def includes(self):
        return super().includes() | {path: text.encode() for path, text in self.files.items()}


def inline_kernel(body, *fields, threads=64, **constants):
    """A variant that runs `body`, in which `thread` is the index within the grid."""
    source = f"""#include "common/reduce.cuh"
#include "common/vector.cuh"
extern "C" __global__ void __launch_bounds__(kThreads)
    inline_kernel(const GRID_CONSTANT Params params) {{
  [[maybe_unused]] const i64 thread = i64(blockIdx.x) * kThreads + threadIdx.x;
{body}
}}
"""
    kernel = Kernel("common/inline.cu", "inline_kernel", *fields)
    return EditedVariant(kernel, threads, constants, {kernel.path: source})


def edit(variant, path, old, new):
    """`variant`, with the first `old` in one of its files replaced."""
    text = variant.includes()[path].decode()
    assert old in text, f"{path} no longer has {old!r}"
    files = {path: text.replace(old, new, 1)}
    return EditedVariant(variant.kernel, variant.threads, variant.constants, files)


# output = input + amount, for one element per thread.
ADD = inline_kernel(
    "params.output[thread] = params.input[thread] + params.amount;",
    "const float* input",
    "float* output",
    "float amount",
)
