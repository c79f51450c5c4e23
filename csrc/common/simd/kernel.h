// HALFSTEP_KERNEL(package, function), after a function, lets Python call it by its name.
//
// The function takes a Team, and then any of: integers, bools, floats, Array (a tensor or None),
// Arrays and Reals (lists). It returns nothing, or an integer or bool. Only module.cpp includes
// pybind11, which takes seconds to compile.
#pragma once

#include <tuple>
#include <type_traits>
#include <variant>
#include <vector>

#include "common/simd/team.h"
#include "common/simd/tiles.h"

namespace halfstep {

using Reals = std::vector<double>;
using Argument = std::variant<i64, double, Array, Arrays, Reals>;

// The type in which an Argument holds a parameter of type T.
template <class T>
using Held =
    std::conditional_t<std::is_integral_v<T>, i64,
                       std::conditional_t<std::is_floating_point_v<T>, double, std::decay_t<T>>>;

struct Kernel {
  const char *package, *name;
  std::vector<Argument> blank;  // one for each parameter, of its type, for the caller to fill
  i64 (*call)(Team, const Argument*);
};

inline std::vector<Kernel>& kernels() {
  static std::vector<Kernel> all;
  return all;
}

template <auto kFunction, class Result, class... Params>
bool add_kernel(const char* package, const char* name, Result (*)(Team, Params...)) {
  const auto call = [](Team team, const Argument* next) -> i64 {
    // Within braces, the arguments are taken in order.
    const std::tuple<Team, const Held<Params>&...> values{team, std::get<Held<Params>>(*next++)...};
    if constexpr (std::is_void_v<Result>) {
      return std::apply(kFunction, values), 0;
    } else {
      return std::apply(kFunction, values);
    }
  };
  kernels().push_back({package, name, {Held<Params>{}...}, call});
  return true;
}

}  // namespace halfstep

#define HALFSTEP_NAMED_KERNEL(package, name, function) \
  [[maybe_unused]] static const bool added_##name =    \
      halfstep::add_kernel<function>(#package, #name, function)
#define HALFSTEP_KERNEL(package, function) HALFSTEP_NAMED_KERNEL(package, function, function)
