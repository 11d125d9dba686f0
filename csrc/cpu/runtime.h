// What the operators share: errors, the choice of back end, threads and scratch memory.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstring>
#include <stdexcept>
#include <string>
#include <vector>

#include "kernels.h"

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

// The data of a span that must hold exactly `count` elements.
template <class T>
T* elements(Span span, int64_t count, const char* name) {
  if (span.bytes != count * int64_t{sizeof(T)} || (count && !span.data)) {
    throw std::invalid_argument(std::string(name) + " has " + std::to_string(span.bytes) +
                                " bytes where its shape needs " +
                                std::to_string(count * int64_t{sizeof(T)}));
  }
  return static_cast<T*>(span.data);
}

template <class T>
T* optional_elements(Span span, int64_t count, const char* name) {
  return span.bytes ? elements<T>(span, count, name) : nullptr;
}

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// A sort key for `find_cut`, in the same order as the float.
inline uint32_t rank_of(float value) {
  uint32_t bits;
  std::memcpy(&bits, &value, sizeof bits);
  return bits >> 31 ? ~bits : bits | 1u << 31;
}

const Kernels& kernels_of(int64_t backend);
const char* keep_message(const char* message);
int thread_count();
void run_on_threads(int threads, RangeFunction function, void* context);

// Turns an exception into the C interface's result.
template <class Body>
const char* guarded(Body body) {
  try {
    body();
    return nullptr;
  } catch (const std::exception& error) {
    return keep_message(error.what());
  }
}

// Calls work(thread) on up to `threads` threads, of which 0 is always one.
template <class Work>
void on_threads(int64_t threads, Work work) {
  run_on_threads(
      static_cast<int>(threads),
      [](int64_t begin, int64_t, void* context) {
        (*static_cast<Work*>(context))(static_cast<int>(begin));
      },
      &work);
}

// Calls work(task, thread) for each task. Threads draw tasks as they go, so a core that is
// slowed by a neighbour holds up nobody.
template <class Work>
void for_each_task(int64_t tasks, int threads, Work work) {
  std::atomic<int64_t> next{0};
  on_threads(std::min<int64_t>(threads, tasks), [&](int thread) {
    for (int64_t task; (task = next.fetch_add(1, std::memory_order_relaxed)) < tasks;) {
      work(task, thread);
    }
  });
}

// `count` cache-aligned elements, valid until this thread next asks for the same type.
template <class T>
T* scratch(int64_t count) {
  struct alignas(64) Line {
    char bytes[64];
  };
  thread_local std::vector<Line> lines;
  const size_t needed = ceil_div(count * int64_t{sizeof(T)}, sizeof(Line));
  if (lines.size() < needed) lines.resize(needed);
  return reinterpret_cast<T*>(lines.data());
}

// Calls work(task) for each task. A thread goes through a share of its own in order, so what it
// prefetches past one task is its next. Then it helps with the others' shares.
template <class Work>
void for_each_task_in_order(int64_t tasks, int threads, Work work) {
  struct alignas(64) Share {
    std::atomic<int64_t> next;
    int64_t end;
  };
  const int64_t count = std::min<int64_t>(threads, tasks);
  Share* shares = scratch<Share>(count);
  for (int64_t i = 0; i < count; ++i)
    new (shares + i) Share{{tasks * i / count}, tasks * (i + 1) / count};
  on_threads(count, [&](int thread) {
    for (int64_t i = 0; i < count; ++i) {
      Share& share = shares[(thread + i) % count];
      for (int64_t task; (task = share.next.fetch_add(1, std::memory_order_relaxed)) < share.end;)
        work(task);
    }
  });
}
