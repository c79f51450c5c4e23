// Serves kernel calls on standard input and output, for tests/simd/programs.py.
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

// A list of values, each of which is sent both as a number and as a tensor.
Argument receive_argument(const std::vector<Buffer>& buffers) {
  Argument argument;
  for (i64 values = receive(); values; --values) {
    argument.integer = receive();
    argument.reals.push_back(argument.real = receive<double>());
    const i64 buffer = receive(), dtype = receive();
    void* data = buffer < 0 ? nullptr : buffers.at(buffer).data();
    argument.arrays.push_back(argument.array = {data, Dtype(dtype), argument.integer});
  }
  return argument;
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
  std::vector<Argument> arguments(receive());
  for (Argument& argument : arguments) argument = receive_argument(buffers);

  const i64 result = find_kernel(name).call(team, arguments.data());
  std::fwrite(&result, sizeof result, 1, stdout);
  for (const Buffer& buffer : buffers) std::fwrite(buffer.data(), 1, buffer.size, stdout);
  std::fflush(stdout);
}

}  // namespace

int main() {
  while (std::ungetc(std::getchar(), stdin) != EOF) serve();
}
