// Stands in for csrc/common/simd/binding.h. Each package's module.cpp then adds its kernels to a
// program that needs no Python, and so can run under qemu or a sanitizer.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "common/simd/team.h"

namespace halfstep {

// A number or a tensor. The kernel's signature says which.
struct Value {
  i64 integer;
  double real;
  Array array;
};
using Argument = std::vector<Value>;  // one value, unless it is a list of tensors
using Kernel = std::function<i64(Team, const std::vector<Argument>&)>;

inline std::map<std::string, Kernel> kernels;  // by names such as "halfstep_amp.scaled_norms"

template <class T>
T convert(const Argument& argument) {
  if constexpr (std::is_integral_v<T>) {
    return argument.at(0).integer;
  } else if constexpr (std::is_floating_point_v<T>) {
    return argument.at(0).real;
  } else if constexpr (std::is_same_v<T, Array>) {
    return argument.at(0).array;
  } else {
    T arrays;
    for (const Value& value : argument) arrays.push_back(value.array);
    return arrays;
  }
}

template <class Result, class... Params, std::size_t... Index>
i64 call(Result (*kernel)(Team, Params...), Team team, const std::vector<Argument>& arguments,
         std::index_sequence<Index...>) {
  const auto run = [&] {
    return kernel(team, convert<std::decay_t<Params>>(arguments.at(Index))...);
  };
  if constexpr (std::is_void_v<Result>) {
    return run(), 0;
  } else {
    return run();
  }
}

template <class Result, class... Params>
void define(const std::string& module, const char* name, Result (*kernel)(Team, Params...)) {
  kernels[module + "." + name] = [kernel](Team team, const std::vector<Argument>& arguments) {
    return call(kernel, team, arguments, std::index_sequence_for<Params...>());
  };
}

}  // namespace halfstep

#define PYBIND11_MODULE(name, module)                                            \
  static void fill_##name(const std::string& module);                            \
  [[maybe_unused]] static const bool filled_##name = (fill_##name(#name), true); \
  static void fill_##name(const std::string& module)
