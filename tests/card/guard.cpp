// Torch's CPU build has neither a device guard nor hooks for CUDA, which indexing and autograd need.
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/FakeGuardImpl.h>

namespace {

struct Hooks : at::CUDAHooksInterface {
  bool isBuilt() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  void init() const override {}
};

c10::impl::FakeGuardImpl<c10::kCUDA> guard;

}  // namespace

extern "C" void pretend(bool is_on) {
  c10::impl::device_guard_impl_registry[static_cast<int>(c10::kCUDA)] = is_on ? &guard : nullptr;
  void* hooks = const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks());
  is_on ? new (hooks) Hooks : new (hooks) at::CUDAHooksInterface;
}
