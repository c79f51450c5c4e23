// Puts the simulated device behind torch's CUDA dispatch key. _library.py calls these functions.
#include "host_call.h"
#include "runtime.h"

using namespace simulated;

namespace {

template <DispatchKey kForm>
void run_composite(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  op.callBoxedForDispatchKey(kForm, *stack);
}

template <void (*kKernel)(const c10::OperatorHandle&, torch::jit::Stack*)>
void set_kernel(const c10::OperatorName& name, DispatchKey key) {
  // Never freed, which would undo the registration.
  new c10::RegistrationHandleRAII(c10::Dispatcher::singleton().registerImpl(
      name, key, c10::KernelFunction::makeFromBoxedFunction<kKernel>(), std::nullopt, nullptr,
      "the simulated cuda device"));
}

// Sends to the host every op that has a kernel there, and these `others`. A CUDA build's own
// kernels would ask for a driver, so the rest take the form that a CPU build gives them.
void forward_ops(DispatchKey host, DispatchKey device, const std::set<std::string>& others) {
  constexpr auto kExplicit = DispatchKey::CompositeExplicitAutograd;
  constexpr auto kImplicit = DispatchKey::CompositeImplicitAutograd;
  for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
    const auto op = c10::Dispatcher::singleton().findSchema(name);
    if (!op || (name.getNamespace() != "aten" && name.getNamespace() != "c10d")) continue;
    const auto has = [&](DispatchKey key) { return op->hasKernelForDispatchKey(key); };
    if (has(host) || others.count(c10::toString(name))) {
      set_kernel<run_on_host>(name, device);
    } else if (has(device) && has(kExplicit)) {
      set_kernel<run_composite<kExplicit>>(name, device);
    } else if (has(device) && has(kImplicit)) {
      set_kernel<run_composite<kImplicit>>(name, device);
      set_kernel<run_composite<kImplicit>>(name, DispatchKey::AutogradCUDA);
    }
  }
}

}  // namespace

extern "C" {

// torch looks its hooks up once, while it is being imported.
void simulated_before_import() {
  const auto make = [](at::CUDAHooksArgs) { return std::make_unique<Hooks>(); };
  at::CUDAHooksRegistry()->Register("CUDAHooks", make, c10::REGISTRY_PREFERRED);
}

void simulated_after_import() {
  c10::WarningHandler* const handler = c10::WarningUtils::get_warning_handler();
  struct Silent : c10::WarningHandler {
    void process(const c10::Warning&) override {}
  } silent;  // replacing kernels is the purpose
  c10::WarningUtils::set_warning_handler(&silent);
  c10::impl::DeviceGuardImplRegistrar(c10::kCUDA, new Guard);
  c10::SetAllocator(c10::kCUDA, &allocator, /*priority=*/1);
  const auto make_timer = [](Device) { return std::make_unique<Timer>(); };
  c10d::TimerRegistry()->Register(c10::kCUDA, make_timer, c10::REGISTRY_PREFERRED);
  // These few are shared by all devices, and choose the device's code themselves.
  forward_ops(DispatchKey::CPU, DispatchKey::CUDA,
              {"aten::copy_", "aten::convolution", "aten::convolution_backward"});
  forward_ops(DispatchKey::SparseCPU, DispatchKey::SparseCUDA, {});
  c10::WarningUtils::set_warning_handler(handler);
}

int simulated_sync_debug_mode() { return sync_debug_mode; }
void simulated_set_sync_debug_mode(int mode) { sync_debug_mode = mode; }

int64_t simulated_allocated_bytes() { return allocated_bytes; }
int64_t simulated_peak_bytes() { return peak_bytes; }
void simulated_reset_peak() { peak_bytes = allocated_bytes.load(); }

}  // extern "C"
