// Lets pybind11 pass tensors and the team to a kernel. A tensor is read through its Python
// methods, which unlike torch's C++ interface are the same in every version.
#pragma once

// A tag of our own keeps pybind11's shared state apart from that of the copy inside torch.
#define PYBIND11_COMPILER_TYPE "_halfstep"
#include <pybind11/pybind11.h>

#include <utility>
#include <vector>

#include "common/simd/array.h"
#include "common/simd/team.h"

namespace halfstep {

struct TorchNames {
  static pybind11::handle interned(const char* name) { return PyUnicode_InternFromString(name); }
  static pybind11::handle from_torch(const char* name) {
    return pybind11::object(pybind11::module_::import("torch").attr(name)).release();
  }

  pybind11::handle data_ptr = interned("data_ptr"), numel = interned("numel");
  pybind11::handle dtype = interned("dtype"), is_cpu = interned("is_cpu");
  std::pair<pybind11::handle, Dtype> dtypes[4] = {{from_torch("float16"), Dtype::kHalf},
                                                  {from_torch("bfloat16"), Dtype::kBfloat16},
                                                  {from_torch("float32"), Dtype::kFloat},
                                                  {from_torch("int64"), Dtype::kInt64}};
};

// Set while the module is imported, and never freed: the interpreter may be gone by then.
inline const TorchNames* torch_names = nullptr;

inline Array array_of(pybind11::handle tensor) {
  if (tensor.is_none()) return {};
  const TorchNames& names = *torch_names;
  const pybind11::object dtype = tensor.attr(names.dtype);
  for (const auto& [known, code] : names.dtypes) {
    if (!dtype.is(known) || !tensor.attr(names.is_cpu).cast<bool>()) continue;
    const auto address = tensor.attr(names.data_ptr)().cast<std::uintptr_t>();
    const auto size = tensor.attr(names.numel)().cast<i64>();
    if (!address && size) throw pybind11::value_error("a tensor's storage has been freed");
    return {reinterpret_cast<void*>(address), code, size};
  }
  throw pybind11::type_error("the SIMD kernels take CPU tensors of fp16, bf16, fp32 or int64");
}

// Adds a kernel that runs without the GIL.
template <class Kernel>
void define(pybind11::module_& module, const char* name, Kernel* kernel) {
  if (!torch_names) torch_names = new TorchNames;
  module.def(name, kernel, pybind11::call_guard<pybind11::gil_scoped_release>());
}

}  // namespace halfstep

namespace pybind11::detail {

template <>
struct type_caster<halfstep::Array> {
  PYBIND11_TYPE_CASTER(halfstep::Array, const_name("Tensor | None"));

  bool load(handle tensor, bool) {
    value = halfstep::array_of(tensor);
    return true;
  }
};

template <>
struct type_caster<std::vector<halfstep::Array>> {
  PYBIND11_TYPE_CASTER(std::vector<halfstep::Array>, const_name("Sequence[Tensor]"));

  bool load(handle tensors, bool) {
    for (handle tensor : tensors) value.push_back(halfstep::array_of(tensor));
    return true;
  }
};

template <>
struct type_caster<halfstep::Team> {
  PYBIND11_TYPE_CASTER(halfstep::Team, const_name("tuple[int, int]"));

  bool load(handle team, bool) {
    const auto [threads, gomp_parallel] = team.cast<std::pair<int, std::uintptr_t>>();
    value = halfstep::Team(threads, gomp_parallel);
    return true;
  }
};

}  // namespace pybind11::detail
