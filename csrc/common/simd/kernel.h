// HALFSTEP_KERNEL(package, function), after a function, lets Python call it by its name.
//
// The function takes a Team, and then any of: integers, bools, floats, Array (a tensor or None),
// Arrays and Reals (lists). It returns nothing, or an integer or bool. Only module.cpp includes
// pybind11, which takes seconds to compile.
#pragma once

#include <type_traits>
#include <utility>
#include <vector>

#include "common/simd/team.h"
#include "common/simd/tiles.h"

namespace halfstep {

using Reals = std::vector<double>;

enum class Kind { kInteger, kReal, kArray, kArrays, kReals };

// Only the member that the parameter's Kind names is set.
struct Argument {
  i64 integer = 0;
  double real = 0;
  Array array;
  Arrays arrays;
  Reals reals;
};

struct Kernel {
  const char *package, *name;
  std::vector<Kind> kinds;
  i64 (*call)(Team, const Argument*);
};

inline std::vector<Kernel>& kernels() {
  static std::vector<Kernel> all;
  return all;
}

template <class T>
constexpr Kind kKindOf = std::is_integral_v<T>         ? Kind::kInteger
                         : std::is_floating_point_v<T> ? Kind::kReal
                         : std::is_same_v<T, Array>    ? Kind::kArray
                         : std::is_same_v<T, Arrays>   ? Kind::kArrays
                                                       : Kind::kReals;

template <Kind kKind>
const auto& value_of(const Argument& argument) {
  if constexpr (kKind == Kind::kInteger) return argument.integer;
  if constexpr (kKind == Kind::kReal) return argument.real;
  if constexpr (kKind == Kind::kArray) return argument.array;
  if constexpr (kKind == Kind::kArrays) return argument.arrays;
  if constexpr (kKind == Kind::kReals) return argument.reals;
}

template <auto kFunction, Kind... kKinds, std::size_t... kIndices>
i64 call_with(Team team, const Argument* arguments, std::index_sequence<kIndices...>) {
  const auto run = [&] { return kFunction(team, value_of<kKinds>(arguments[kIndices])...); };
  if constexpr (std::is_void_v<decltype(run())>) {
    return run(), 0;
  } else {
    return run();
  }
}

template <auto kFunction, class Result, class... Params>
bool add_kernel(const char* package, const char* name, Result (*)(Team, Params...)) {
  const auto call = [](Team team, const Argument* arguments) {
    return call_with<kFunction, kKindOf<std::decay_t<Params>>...>(
        team, arguments, std::index_sequence_for<Params...>());
  };
  kernels().push_back({package, name, {kKindOf<std::decay_t<Params>>...}, call});
  return true;
}

}  // namespace halfstep

#define HALFSTEP_NAMED_KERNEL(package, name, function) \
  [[maybe_unused]] static const bool added_##name =    \
      halfstep::add_kernel<function>(#package, #name, function)
#define HALFSTEP_KERNEL(package, function) HALFSTEP_NAMED_KERNEL(package, function, function)
