// Runs a kernel with a fiber for each thread, and watches its memory. Kernels are compiled with
// -fsanitize=thread, which makes each load and store call this file in place of the sanitizer.

#include <ucontext.h>

#include <cmath>
#include <cstring>
#include <string>
#include <vector>

#undef INFINITY
#include "host.h"

namespace {

constexpr int LANES = 32, STACK = 1 << 17, NOBODY = -1, SEVERAL = -2;

struct Buffer {
  const char* name;
  char* start;
  int64_t size, is_output, bytes_read;
};

// One byte of threadgroup memory. Phases are counted in barriers.
struct Use {
  int writer = NOBODY, reader = NOBODY;
  int64_t written_in = -1, read_in = -1;
};

enum State { READY, AT_SIMD_CALL, AT_BARRIER, DONE };

struct Fiber {
  ucontext_t context;
  State state;
  int simd_calls;
  // Two sets, since a lane can reach the next call before the others have read this one.
  float shown[2][4];
};

struct Launch {
  void (*kernel)(void**, uint, uint);
  void** arguments;
  Buffer* buffers;
  int buffer_count;
  // Every buffer lies in the arena, far from the others.
  char *arena, *arena_end, *shared, *shared_end;
};

Launch launch;
std::vector<Fiber> fibers;
std::vector<Use> uses;
std::vector<std::vector<bool>> written;
ucontext_t scheduler;
std::string finding;
int current = NOBODY;
uint group;
int64_t phase;

void pause(State state) {
  fibers[current].state = state;
  swapcontext(&fibers[current].context, &scheduler);
}

// The fiber never runs again, so the faulty access is not made.
void fail(const std::string& what) {
  finding = what + ", in thread " + std::to_string(current) + " of threadgroup " + std::to_string(group);
  pause(DONE);
}

void watch_shared(Use& use, bool writes) {
  if (use.written_in == phase && use.writer != current) fail("a race on threadgroup memory");
  if (writes) {
    if (use.read_in == phase && use.reader != current) fail("a race on threadgroup memory");
    use.writer = current, use.written_in = phase;
  } else {
    if (use.writer == NOBODY) fail("a race on threadgroup memory, which is read before it is written");
    use.reader = use.read_in == phase && use.reader != current ? SEVERAL : current, use.read_in = phase;
  }
}

void watch(char* at, int64_t size, bool writes) {
  if (current == NOBODY) return;
  if (at >= launch.shared && at < launch.shared_end) {
    for (int64_t i = 0; i < size; ++i) watch_shared(uses[at - launch.shared + i], writes);
  }
  if (at < launch.arena || at >= launch.arena_end) return;
  for (int index = 0; index < launch.buffer_count; ++index) {
    Buffer& buffer = launch.buffers[index];
    if (at < buffer.start || at + size > buffer.start + buffer.size) continue;
    if (writes != bool(buffer.is_output))
      fail(std::string(writes ? "a write to " : "a read of ") + buffer.name);
    buffer.bytes_read += writes ? 0 : size;
    for (int64_t i = 0; writes && i < size; ++i) {
      if (written[index][at - buffer.start + i]) fail(std::string("a second write to ") + buffer.name);
      written[index][at - buffer.start + i] = true;
    }
    return;
  }
  fail(writes ? "a write out of bounds" : "a read out of bounds");
}

// Shows up to four values to the SIMD group, waits for it, and returns what finds a lane's.
auto exchange(const void* values, int count) {
  const int set = fibers[current].simd_calls++ % 2, first = current / LANES * LANES;
  memcpy(fibers[current].shown[set], values, count * sizeof(float));
  pause(AT_SIMD_CALL);
  return [=](int lane) { return fibers[first + lane].shown[set]; };
}

template <typename T>
T sum_of_first(T value, int lanes) {
  const auto shown = exchange(&value, 1);
  T sum = 0;
  for (int lane = 0; lane < lanes; ++lane) memcpy(&value, shown(lane), sizeof value), sum += value;
  return sum;
}

// Wakes the threads from `first` on if they all wait in that state.
bool release(int first, int count, State state) {
  for (int i = first; i < first + count; ++i) {
    if (fibers[i].state != state) return false;
  }
  for (int i = first; i < first + count; ++i) fibers[i].state = READY;
  return true;
}

void run_group(int threads, std::vector<char>& stacks) {
  uses.assign(launch.shared_end - launch.shared + 64, Use());
  for (int i = 0; i < threads; ++i) {
    Fiber& fiber = fibers[i];
    getcontext(&fiber.context);
    fiber.context.uc_stack = {&stacks[size_t(i) * STACK], 0, STACK};
    fiber.state = READY, fiber.simd_calls = 0;
    makecontext(&fiber.context, [] { launch.kernel(launch.arguments, group, current), pause(DONE); }, 0);
  }
  do {
    ++phase;
    for (int first = 0; first < threads; first += LANES) {
      do {
        for (current = first; current < first + LANES; ++current) {
          swapcontext(&scheduler, &fibers[current].context);
          if (!finding.empty()) return;
        }
      } while (release(first, LANES, AT_SIMD_CALL));
    }
  } while (release(0, threads, AT_BARRIER));
  if (!release(0, threads, DONE)) finding = "only some threads reach a barrier or a SIMD function";
}

}  // namespace

void threadgroup_barrier(metal::mem_flags) { pause(AT_BARRIER); }

namespace metal {

float exp(float x) { return std::exp(x); }
float sqrt(float x) { return std::sqrt(x); }
float fabs(float x) { return std::fabs(x); }
float round(float x) { return std::round(x); }
float rint(float x) { return std::rint(x); }
float floor(float x) { return std::floor(x); }
float fma(float a, float b, float c) { return std::fma(a, b, c); }
float precise::exp(float x) { return std::exp(x); }
float precise::log(float x) { return std::log(x); }
float precise::tanh(float x) { return std::tanh(x); }
float fmax(float a, float b) { return std::fmax(a, b); }
float fmin(float a, float b) { return std::fmin(a, b); }

float simd_sum(float value) { return sum_of_first(value, LANES); }
uint simd_sum(uint value) { return sum_of_first(value, LANES); }
float simd_prefix_exclusive_sum(float value) { return sum_of_first(value, current % LANES); }
uint simd_prefix_exclusive_sum(uint value) { return sum_of_first(value, current % LANES); }
float simd_shuffle_xor(float value, int bits) { return *exchange(&value, 1)(current % LANES ^ bits); }

int simd_shuffle_xor(int value, int bits) {
  memcpy(&value, exchange(&value, 1)(current % LANES ^ bits), sizeof value);
  return value;
}

float simd_max(float value) {
  const auto shown = exchange(&value, 1);
  for (int lane = 0; lane < LANES; ++lane) value = fmax(value, *shown(lane));
  return value;
}

void simdgroup_multiply_accumulate(simdgroup_float8x8& result, simdgroup_float8x8 a, simdgroup_float8x8 b,
                                   simdgroup_float8x8 sum) {
  // Apple's layout: four quarters of 4 x 4, each held by eight lanes, two neighbours to a lane.
  const auto holder = [](int row, int column) {
    return row / 4 * 16 + column / 4 * 8 + row % 4 * 2 + column % 4 / 2;
  };
  const int lane = current % LANES, row = lane / 16 * 4 + lane % 8 / 2,
            column = lane / 8 % 2 * 4 + lane % 2 * 2;
  const float own[4] = {a.own[0], a.own[1], b.own[0], b.own[1]};
  const auto shown = exchange(own, 4);
  for (int k = 0; k < 8; ++k) {
    for (int i = 0; i < 2; ++i) sum.own[i] += shown(holder(row, k))[k % 2] * shown(holder(k, column))[2 + i];
  }
  result = sum;
}

}  // namespace metal

// Returns the first finding, or an empty string.
extern "C" const char* run(const Launch* given, uint groups, int threads) {
  static std::vector<char> stacks;
  launch = *given, finding.clear(), fibers.resize(threads), stacks.resize(size_t(threads) * STACK),
  written.clear();
  for (int i = 0; i < launch.buffer_count; ++i)
    written.emplace_back(launch.buffers[i].is_output ? launch.buffers[i].size : 0);
  for (group = 0; group < groups && finding.empty(); ++group) run_group(threads, stacks);
  current = NOBODY;
  for (int i = 0; i < launch.buffer_count && finding.empty(); ++i) {
    for (bool byte : written[i]) {
      if (!byte) finding = std::string("a part of ") + launch.buffers[i].name + " is never written";
    }
  }
  return finding.c_str();
}

#define WATCH(NAME, SIZE)                                                         \
  extern "C" void __tsan_##NAME##read##SIZE(char* at) { watch(at, SIZE, false); } \
  extern "C" void __tsan_##NAME##write##SIZE(char* at) { watch(at, SIZE, true); }

WATCH(, 1)
WATCH(, 2) WATCH(, 4) WATCH(, 8) WATCH(, 16) WATCH(unaligned_, 2) WATCH(unaligned_, 4) WATCH(unaligned_, 8)
    WATCH(unaligned_, 16)

        extern "C" void __tsan_read_range(char* at, size_t size) {
  watch(at, size, false);
}
extern "C" void __tsan_write_range(char* at, size_t size) { watch(at, size, true); }
extern "C" void __tsan_func_entry(void*) {}
extern "C" void __tsan_func_exit() {}
extern "C" void __tsan_init() {}
