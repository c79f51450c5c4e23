// The stand-in for NVIDIA's driver. It includes the real cuda.h, so that the compiler vouches for
// every signature and constant, and it refuses what the real driver would.
#pragma GCC visibility push(default)
#include <cuda.h>
#pragma GCC visibility pop

#include <dlfcn.h>
#include <link.h>

#include <deque>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "checker.h"
#include "fault.h"
#include "runtime.h"
#include "scheduler.h"

using emulator::Span;

// A device and its primary context.
struct CUctx_st {
  int capability, multiprocessors;
};

struct CUmod_st {
  CUcontext context;
  void* library;
  uintptr_t load_address;
  Span constants, shared;
};

struct CUfunc_st {
  CUmodule module;
  const emulator::Entry* entry;
};

namespace {

constexpr size_t kMaxSharedBytes = 48 << 10, kSectionPadding = 64;
constexpr unsigned kMaxBlocks = 0x7fffffff;

std::mutex driver_mutex;  // also makes launches take turns
bool initialised = false;
std::deque<CUctx_st> devices;
std::deque<CUmod_st> modules;
std::deque<CUfunc_st> functions;

thread_local std::vector<CUcontext> context_stack;
thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
thread_local std::vector<emulator::Tensor> next_tensors;
thread_local uint64_t next_seed;
thread_local std::string last_reason;
thread_local uintptr_t last_offset;

CUresult refuse(CUresult status, std::string reason, uintptr_t offset = 0) {
  last_reason = std::move(reason);
  last_offset = offset;
  return status;
}

CUcontext current_context() { return context_stack.empty() ? nullptr : context_stack.back(); }

CUresult check_context(CUcontext wanted) {
  if (!current_context()) return refuse(CUDA_ERROR_INVALID_CONTEXT, "this thread has no context");
  if (current_context() == wanted) return CUDA_SUCCESS;
  return refuse(CUDA_ERROR_INVALID_HANDLE, "wrong context: the function is another device's");
}

CUresult find_device(CUdevice ordinal, CUcontext* device) {
  const std::lock_guard lock(driver_mutex);
  if (!initialised) return CUDA_ERROR_NOT_INITIALIZED;
  if (size_t(ordinal) >= devices.size()) return CUDA_ERROR_INVALID_DEVICE;
  *device = &devices[ordinal];
  return CUDA_SUCCESS;
}

// Has high bits set, so that a handle cut to 32 bits is refused.
CUstream stream_of(CUcontext context) {
  return reinterpret_cast<CUstream>(uintptr_t(context) | uintptr_t(0x5a) << 56);
}

int find_segments(dl_phdr_info* info, size_t, void* data) {
  CUmod_st& module = *static_cast<CUmodule>(data);
  if (info->dlpi_addr != module.load_address) return 0;
  for (int i = 0; i < info->dlpi_phnum; ++i) {
    const auto& segment = info->dlpi_phdr[i];
    if (segment.p_type != PT_LOAD) continue;
    const uintptr_t begin = info->dlpi_addr + segment.p_vaddr;
    // Segments ascend, and the last one ends in .bss, which has no bytes in the file.
    module.shared = {begin + segment.p_filesz, begin + segment.p_memsz};
    module.constants = {module.load_address, module.shared.begin};
  }
  return 1;
}

CUresult run(const CUfunc_st& function, unsigned blocks, unsigned threads, const void* params) {
  using namespace emulator;
  const CUmod_st& module = *function.module;
  const std::lock_guard lock(driver_mutex);
  checker.begin_launch(std::exchange(next_tensors, {}), module.shared, module.constants);
  const bool finished = catch_faults(
      [&] { scheduler.run({function.entry, params, blocks, threads, module.shared, next_seed}); });
  checker.end_launch();
  if (finished) return CUDA_SUCCESS;
  // One byte back from a return address is inside the call.
  const uintptr_t offset =
      fault.instruction ? uintptr_t(fault.instruction) - module.load_address - 1 : 0;
  return refuse(fault.status, fault.text, offset);
}

}  // namespace

extern "C" {

// Calls that the real driver lacks.

EMULATOR_EXPORT int emulator_add_device(int capability, int multiprocessors) {
  const std::lock_guard lock(driver_mutex);
  devices.push_back({capability, multiprocessors});
  return devices.size() - 1;
}

EMULATOR_EXPORT CUstream emulator_stream(CUcontext context) { return stream_of(context); }

// The memory that this thread's next launch may touch, and the seed of its schedule.
EMULATOR_EXPORT void emulator_prepare_launch(const emulator::Tensor* tensors, size_t count,
                                             uint64_t seed) {
  next_tensors.assign(tensors, tensors + count);
  next_seed = seed;
}

// Why this thread's last call was refused, and where in the kernel's library (0 if unknown).
EMULATOR_EXPORT const char* emulator_last_reason() { return last_reason.c_str(); }
EMULATOR_EXPORT uintptr_t emulator_last_offset() { return last_offset; }

// The driver API.

CUresult cuInit(unsigned flags) {
  if (flags) return CUDA_ERROR_INVALID_VALUE;
  const std::lock_guard lock(driver_mutex);
  initialised = true;
  return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int* version) {
  *version = CUDA_VERSION;
  return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult status, const char** name) {
#define NAME(status) \
  case status:       \
    *name = #status; \
    return CUDA_SUCCESS
  switch (status) {
    NAME(CUDA_ERROR_ILLEGAL_ADDRESS);
    NAME(CUDA_ERROR_INVALID_ADDRESS_SPACE);
    NAME(CUDA_ERROR_INVALID_CONTEXT);
    NAME(CUDA_ERROR_INVALID_DEVICE);
    NAME(CUDA_ERROR_INVALID_HANDLE);
    NAME(CUDA_ERROR_INVALID_IMAGE);
    NAME(CUDA_ERROR_INVALID_VALUE);
    NAME(CUDA_ERROR_LAUNCH_FAILED);
    NAME(CUDA_ERROR_MISALIGNED_ADDRESS);
    NAME(CUDA_ERROR_NOT_FOUND);
    NAME(CUDA_ERROR_NOT_INITIALIZED);
    NAME(CUDA_ERROR_NOT_SUPPORTED);
    NAME(CUDA_ERROR_OUT_OF_MEMORY);
    NAME(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    default:
      *name = nullptr;
      return CUDA_ERROR_INVALID_VALUE;
  }
#undef NAME
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  CUcontext context;
  *device = ordinal;
  return find_device(ordinal, &context);
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice ordinal) {
  CUcontext device;
  if (CUresult status = find_device(ordinal, &device)) return status;
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT:
      *value = device->multiprocessors;
      return CUDA_SUCCESS;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
      *value = device->capability / 10;
      return CUDA_SUCCESS;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR:
      *value = device->capability % 10;
      return CUDA_SUCCESS;
    default:
      return CUDA_ERROR_INVALID_VALUE;
  }
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice ordinal) {
  return find_device(ordinal, context);
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = current_context();
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  const std::lock_guard lock(driver_mutex);
  for (CUctx_st& device : devices) {
    if (&device != context) continue;
    context_stack.push_back(context);
    return CUDA_SUCCESS;
  }
  return CUDA_ERROR_INVALID_CONTEXT;
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  if (context_stack.empty()) return CUDA_ERROR_INVALID_CONTEXT;
  if (context) *context = context_stack.back();
  context_stack.pop_back();
  return CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  std::swap(*mode, capture_mode);
  return CUDA_SUCCESS;
}

// The image is the path of a variant's library.
CUresult cuModuleLoadData(CUmodule* loaded, const void* image) {
  if (CUresult status = check_context(current_context())) return status;
  // Any load might fall inside a graph capture, so every one is held to that rule.
  if (capture_mode != CU_STREAM_CAPTURE_MODE_RELAXED) {
    return refuse(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "the capture mode is not relaxed");
  }
  void* library = dlopen(static_cast<const char*>(image), RTLD_NOW | RTLD_LOCAL);
  if (!library) return refuse(CUDA_ERROR_INVALID_IMAGE, dlerror());
  link_map* map;
  dlinfo(library, RTLD_DI_LINKMAP, &map);
  CUmod_st module = {current_context(), library, map->l_addr, {}, {}};
  dl_iterate_phdr(find_segments, &module);
  if (module.shared.end - module.shared.begin > kMaxSharedBytes + kSectionPadding) {
    return refuse(CUDA_ERROR_INVALID_IMAGE, "more than 48 KB of static shared memory");
  }
  const std::lock_guard lock(driver_mutex);
  *loaded = &modules.emplace_back(module);
  return CUDA_SUCCESS;
}

// The library stays open: another module may have the same one.
CUresult cuModuleUnload(CUmodule module) { return check_context(module->context); }

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  if (CUresult status = check_context(module->context)) return status;
  const void* entry = dlsym(module->library, (std::string("emulated_") + name).c_str());
  if (!entry) return CUDA_ERROR_NOT_FOUND;
  const std::lock_guard lock(driver_mutex);
  *function =
      &functions.emplace_back(CUfunc_st{module, static_cast<const emulator::Entry*>(entry)});
  return CUDA_SUCCESS;
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, CUfunction function, int threads,
                                                     size_t) {
  if (CUresult status = check_context(function->module->context)) return status;
  // Few, so that small inputs already make the blocks of a resident grid loop.
  *blocks = threads > 512 ? 1 : 2;
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z,
                        unsigned dynamic_shared_bytes, CUstream stream, void** params,
                        void** extra) try {
  if (!function) return refuse(CUDA_ERROR_INVALID_HANDLE, "no function");
  const CUcontext context = function->module->context;
  if (CUresult status = check_context(context)) return status;
  if (stream && stream != stream_of(context)) {
    return refuse(CUDA_ERROR_INVALID_HANDLE, "the stream is not one of this device's");
  }
  if (grid_x == 0 || grid_x > kMaxBlocks) {
    return refuse(CUDA_ERROR_INVALID_VALUE, "the grid is empty or too large");
  }
  if (block_x == 0 || block_x > std::min(function->entry->threads, emulator::kMaxThreads)) {
    return refuse(CUDA_ERROR_INVALID_VALUE, "the block is empty or too large");
  }
  if (!params || !params[0] || extra) return refuse(CUDA_ERROR_INVALID_VALUE, "no Params");
  if (grid_y != 1 || grid_z != 1 || block_y != 1 || block_z != 1 || dynamic_shared_bytes) {
    return refuse(CUDA_ERROR_NOT_SUPPORTED, "only 1-D launches with static shared memory");
  }
  return run(*function, grid_x, block_x, params[0]);
} catch (const std::bad_alloc&) {
  return refuse(CUDA_ERROR_OUT_OF_MEMORY, "no memory for the stacks or the access history");
}

}  // extern "C"
