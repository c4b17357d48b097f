// Prints the bytes and the operations (on floats, and on bytes) that the cores reach in a second.
// Usage: limits THREADS BYTES. It shares no code with the kernels that are measured against it.
#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <vector>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#if defined(__AVX512F__)
constexpr int kBytes = 64;
#elif defined(__AVX2__)
constexpr int kBytes = 32;
#else
constexpr int kBytes = 16;
#endif

using Floats = float __attribute__((vector_size(kBytes)));
constexpr int kChains = 12, kRounds = 5;
constexpr long kSteps = 20'000'000, kHugePage = 2 << 20;
volatile float one = 1, sink;
int threads;

template <typename Work>
double least_seconds(Work work) {
  double least = 1e9;
  for (int round = 0; round < kRounds; ++round) {
    const auto start = std::chrono::steady_clock::now();
    std::vector<std::thread> team;
    for (int thread = 0; thread < threads; ++thread) team.emplace_back(work, thread);
    for (std::thread& each : team) each.join();
    least = std::min(least, std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  return least;
}

template <typename Step>
double steps_per_second(Step step) {
  return threads * kSteps * kChains / least_seconds([&](int) {
    Floats sums[kChains], factor = one + Floats{};
    for (Floats& sum : sums) sum = one + Floats{};
    for (long count = 0; count < kSteps; ++count) {
#pragma GCC unroll 16
      for (Floats& sum : sums) sum = step(sum, factor);
    }
    for (const Floats& sum : sums) sink = sum[0];
  });
}

double flops_per_second() {
  double best = 2 * kBytes / 4 * steps_per_second([](Floats sum, Floats x) { return sum * x + x; });
#ifdef __AVX512BF16__
  const auto dot = [](Floats sum, Floats x) { return Floats(_mm512_dpbf16_ps(sum, __m512bh(x), __m512bh(x))); };
  best = std::max(best, 2 * kBytes / 2 * steps_per_second(dot));
#endif
  return best;
}

// AVX2 takes a product and an addition for 32 weights.
double integer_operations_per_second() {
#if defined(__AVX2__) && !defined(__AVX512F__)
  return 2 * 32 * steps_per_second([](Floats sum, Floats x) {
    asm volatile("vpmaddubsw %1, %1, %%ymm15; vpaddw %%ymm15, %0, %0" : "+x"(sum) : "x"(x) : "xmm15");
    return sum;
  });
#else
  return 0;  // Other instruction sets are not measured.
#endif
}

// A core reads several streams faster than one.
template <int kStreams>
double bytes_per_second(const Floats* memory, long bytes) {
  constexpr int kLine = 64 / kBytes, kAhead = 8 * kLine;
  const long length = bytes / 64 / threads / kStreams * kLine;
  return bytes / least_seconds([&](int thread) {
    Floats sums[kStreams] = {};
    const Floats* first = memory + thread * kStreams * length;
    for (const Floats* line = first; line < first + length; line += kLine) {
#pragma GCC unroll 16
      for (int stream = 0; stream < kStreams; ++stream) {
        __builtin_prefetch(line + stream * length + kAhead);
        sums[stream] += line[stream * length];
      }
    }
    for (const Floats& sum : sums) sink = sum[0];
  });
}

int main(int, char** arguments) {
  threads = std::atoi(arguments[1]);
  const long bytes = std::atol(arguments[2]), room = (bytes / kHugePage + 2) * kHugePage;
  auto* memory = static_cast<Floats*>(std::aligned_alloc(kHugePage, room));
  madvise(memory, room, MADV_HUGEPAGE);
  std::memset(memory, 0x3f, room);
  const double reading = std::max({bytes_per_second<1>(memory, bytes), bytes_per_second<3>(memory, bytes),
                                   bytes_per_second<6>(memory, bytes)});
  std::printf("%f %f %f\n", reading, flops_per_second(), integer_operations_per_second());
}
