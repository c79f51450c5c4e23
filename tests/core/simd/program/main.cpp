// Serves kernel calls on standard input and output, for tests/core/simd/programs.py.
//
//   request   name, threads, buffers (misalignment, size, bytes), arguments (lists of values)
//   reply     the kernel's result, then the bytes of every buffer
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <string>

#include "common/simd/kernel.h"

using namespace halfstep;

namespace {

void receive(void* data, i64 size) {
  if (i64(std::fread(data, 1, size, stdin)) != size) std::abort();
}

template <class T = i64>
T receive() {
  T value;
  receive(&value, sizeof value);
  return value;
}

// Ends where the tensor ends, so that AddressSanitizer sees a step past it.
struct Buffer {
  i64 misalignment = receive(), size = receive();
  std::unique_ptr<char[]> memory{new char[misalignment + size]};

  Buffer() { receive(data(), size); }
  char* data() const { return memory.get() + misalignment; }
};

// Each argument is sent as a list of values, and each value both as a number and as a tensor.
void receive_argument(const std::vector<Buffer>& buffers, Argument& argument) {
  for (i64 values = receive(); values; --values) {
    const i64 integer = receive();
    const double real = receive<double>();
    const i64 buffer = receive(), dtype = receive();
    const Array array = {buffer < 0 ? nullptr : buffers.at(buffer).data(), Dtype(dtype), integer};
    if (auto* held = std::get_if<i64>(&argument)) *held = integer;
    if (auto* held = std::get_if<double>(&argument)) *held = real;
    if (auto* held = std::get_if<Array>(&argument)) *held = array;
    if (auto* held = std::get_if<Arrays>(&argument)) held->push_back(array);
    if (auto* held = std::get_if<Reals>(&argument)) held->push_back(real);
  }
}

const Kernel& find_kernel(const std::string& name) {
  for (const Kernel& kernel : kernels()) {
    if (name == std::string(kernel.package) + "." + kernel.name) return kernel;
  }
  std::abort();
}

void serve() {
  std::string name(receive(), ' ');
  receive(name.data(), name.size());
  const Team team(receive(), 0);
  const std::vector<Buffer> buffers(receive());
  const Kernel& kernel = find_kernel(name);
  std::vector<Argument> arguments = kernel.blank;
  if (receive() != i64(arguments.size())) std::abort();
  for (Argument& argument : arguments) receive_argument(buffers, argument);

  const i64 result = kernel.call(team, arguments.data());
  std::fwrite(&result, sizeof result, 1, stdout);
  for (const Buffer& buffer : buffers) std::fwrite(buffer.data(), 1, buffer.size, stdout);
  std::fflush(stdout);
}

}  // namespace

int main() {
  while (std::ungetc(std::getchar(), stdin) != EOF) serve();
}
