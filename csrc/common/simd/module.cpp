// The Python module of a package: a function for each of its kernels. A tensor is read through its
// Python methods, which unlike torch's C++ interface are the same in every version.

// A tag of our own keeps pybind11's shared state apart from that of the copy inside torch.
#define PYBIND11_COMPILER_TYPE "_halfstep"
#include <pybind11/pybind11.h>

#include <utility>
#include <vector>

#include "common/simd/kernel.h"

namespace halfstep {
namespace {

struct TorchNames {
  static pybind11::handle interned(const char* name) { return PyUnicode_InternFromString(name); }
  static pybind11::handle from_torch(const char* name) {
    return pybind11::object(pybind11::module_::import("torch").attr(name)).release();
  }

  pybind11::handle data_ptr = interned("data_ptr"), numel = interned("numel");
  pybind11::handle dtype = interned("dtype"), is_cpu = interned("is_cpu");
  std::pair<pybind11::handle, Dtype> dtypes[7] = {
      {from_torch("float16"), Dtype::kHalf},  {from_torch("bfloat16"), Dtype::kBfloat16},
      {from_torch("float32"), Dtype::kFloat}, {from_torch("int64"), Dtype::kInt64},
      {from_torch("int16"), Dtype::kInt16},   {from_torch("int8"), Dtype::kByte},
      {from_torch("uint8"), Dtype::kByte}};
};

// Set while the module is imported, and never freed: the interpreter may be gone by then.
const TorchNames* torch_names = nullptr;

template <class Result>
Result call_method(pybind11::handle object, pybind11::handle name) {
  // pybind11's own way builds a bound method and a tuple first.
  PyObject* result = PyObject_CallMethodNoArgs(object.ptr(), name.ptr());
  if (!result) throw pybind11::error_already_set();
  return pybind11::reinterpret_steal<pybind11::object>(result).cast<Result>();
}

Array array_of(pybind11::handle tensor) {
  if (tensor.is_none()) return {};
  const TorchNames& names = *torch_names;
  const pybind11::object dtype = tensor.attr(names.dtype);
  for (const auto& [known, code] : names.dtypes) {
    if (!dtype.is(known) || !tensor.attr(names.is_cpu).cast<bool>()) continue;
    const auto address = call_method<std::uintptr_t>(tensor, names.data_ptr);
    const auto size = call_method<i64>(tensor, names.numel);
    if (!address && size) throw pybind11::value_error("a tensor's storage has been freed");
    return {reinterpret_cast<void*>(address), code, size};
  }
  throw pybind11::type_error("the SIMD kernels take CPU tensors of fp16, bf16, fp32 or integers");
}

void fill(i64& integer, pybind11::handle value) { integer = value.cast<i64>(); }
void fill(double& real, pybind11::handle value) { real = value.cast<double>(); }
void fill(Array& array, pybind11::handle value) { array = array_of(value); }

template <class T>
void fill(std::vector<T>& list, pybind11::handle values) {
  for (pybind11::handle value : values) fill(list.emplace_back(), value);
}

// The first value is the team, and the others are the kernel's own arguments.
i64 call(const Kernel& kernel, const pybind11::args& values) {
  std::vector<Argument> arguments = kernel.blank;
  if (values.size() != 1 + arguments.size()) {
    throw pybind11::type_error("the kernel takes another number of arguments");
  }
  const auto [threads, gomp_parallel] = values[0].cast<std::pair<int, std::uintptr_t>>();
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    std::visit([&](auto& held) { fill(held, PyTuple_GET_ITEM(values.ptr(), 1 + i)); },
               arguments[i]);
  }
  const pybind11::gil_scoped_release without_gil;
  return kernel.call(Team(threads, gomp_parallel), arguments.data());
}

}  // namespace
}  // namespace halfstep

PYBIND11_MODULE(HALFSTEP_MODULE, module) {
  using namespace halfstep;
  torch_names = new TorchNames;
  for (const Kernel& kernel : kernels()) {
    module.def(kernel.name,
               [&kernel](const pybind11::args& values) { return call(kernel, values); });
  }
}
