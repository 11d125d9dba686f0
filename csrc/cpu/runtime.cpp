#include "runtime.h"

namespace {
ParallelFor host_parallel_for = nullptr;
ThreadCount host_thread_count = nullptr;
}  // namespace

int64_t accel_abi_version() { return kAbiVersion; }

int64_t accel_supports(int64_t backend) {
#ifdef ACCEL_X86_BACKENDS
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (backend == kAvx2) return avx2;
  if (backend == kAvx512) {
    return avx2 && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
           __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni");
  }
#endif
  return backend == kPortable;
}

void accel_use_threads(ParallelFor parallel_for, ThreadCount count) {
  host_parallel_for = parallel_for;
  host_thread_count = count;
}

const Kernels& kernels_of(int64_t backend) {
  require(accel_supports(backend), "this CPU cannot run the requested back end");
#ifdef ACCEL_X86_BACKENDS
  if (backend == kAvx512) return kAvx512Kernels;
  if (backend == kAvx2) return kAvx2Kernels;
#endif
  return kPortableKernels;
}

const char* keep_message(const char* message) {
  thread_local std::string kept;
  kept = message;
  return kept.c_str();
}

int thread_count() {
  uint32_t count = 1;
  if (host_thread_count) host_thread_count(&count);
  return static_cast<int>(count);
}

void run_on_threads(int threads, RangeFunction function, void* context) {
  if (threads <= 1 || !host_parallel_for) return function(0, 1, context);
  require(host_parallel_for(0, threads, 1, function, context) == 0, "torch's thread pool failed");
}

const char* accel_checksum(int64_t backend, Span data, uint32_t* sum) {
  return guarded([&] {
    constexpr int64_t kChunk = 1 << 20;
    const Kernels& kernels = kernels_of(backend);
    require(data.bytes % 256 == 0, "a checksum reads multiples of 256 bytes");
    std::atomic<uint32_t> total{0};
    for_each_task(ceil_div(data.bytes, kChunk), thread_count(), [&](int64_t task, int) {
      const int64_t begin = task * kChunk;
      total += kernels.checksum(static_cast<const uint8_t*>(data.data) + begin,
                                std::min(kChunk, data.bytes - begin));
    });
    *sum = total;
  });
}
