// Prints this CPU's peak rates on argv[1] threads: float32 FMA and bfloat16 dot products in FLOP/s
// (0 without the instruction), then reads in bytes a second. Build it with -march=native.
#include <algorithm>
#include <array>
#include <chrono>
#include <cstdio>
#include <string>
#include <thread>
#include <vector>

#ifdef __linux__
#include <sched.h>
#endif
#ifdef __AVX512BF16__
#include <immintrin.h>
#endif

namespace {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif
using Vector = float __attribute__((vector_size(kLanes * sizeof(float))));

constexpr int kChains = 12;  // enough independent sums to hide an instruction's latency
constexpr int kSteps = 10'000'000;
constexpr size_t kReadBytes = size_t{1} << 29;

// Volatile, so that the compiler can neither know the operands nor drop the results.
thread_local volatile float opaque = 0.5F;

// New threads often share one core for a while, which halves the rates.
void pin_to_cpu([[maybe_unused]] int index) {
#ifdef __linux__
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) != 0) return;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (!CPU_ISSET(cpu, &allowed) || index-- != 0) continue;
    CPU_ZERO(&allowed);
    CPU_SET(cpu, &allowed);
    sched_setaffinity(0, sizeof allowed, &allowed);
    return;
  }
#endif
}

template <class Task>
double shortest_seconds(int threads, const Task& task) {
  std::chrono::duration<double> shortest = std::chrono::hours(1);
  for (int round = 0; round < 9; ++round) {
    const auto start = std::chrono::steady_clock::now();
    std::vector<std::thread> pool;
    pool.reserve(threads);
    for (int index = 0; index < threads; ++index)
      pool.emplace_back([&task, index] {
        pin_to_cpu(index);
        task(index);
      });
    for (std::thread& thread : pool) thread.join();
    shortest = std::min<decltype(shortest)>(shortest, std::chrono::steady_clock::now() - start);
  }
  return shortest.count();
}

template <class Step>
double arithmetic_rate(int threads, int flops_a_lane, const Step& step) {
  const double seconds = shortest_seconds(threads, [&](int /*index*/) {
    const Vector operand = Vector{} + opaque;
    std::array<Vector, kChains> sums{};
    for (Vector& sum : sums) sum += opaque;
    for (int count = 0; count < kSteps; ++count) {
#pragma GCC unroll 12
      for (Vector& sum : sums) sum = step(sum, operand);
    }
    for (const Vector& sum : sums) opaque = sum[0];
  });
  return 1.0 * threads * kSteps * kChains * kLanes * flops_a_lane / seconds;
}

double read_rate(int threads) {
  constexpr size_t kStreams = 4;  // one stream leaves the memory system idle part of the time
  const size_t run = kReadBytes / sizeof(Vector) / threads / kStreams;
  const std::vector<Vector> data(run * kStreams * threads, Vector{} + opaque);
  const double seconds = shortest_seconds(threads, [&](int index) {
    std::array<Vector, kStreams> sums{};
    for (size_t at = 0; at < run; ++at)
      for (size_t stream = 0; stream < kStreams; ++stream)
        sums[stream] += data[(index * kStreams + stream) * run + at];
    const Vector total = sums[0] + sums[1] + sums[2] + sums[3];
    for (int lane = 0; lane < kLanes; ++lane) opaque = total[lane];
  });
  return static_cast<double>(data.size() * sizeof(Vector)) / seconds;
}

}  // namespace

int main(int argc, char** argv) {
  const int threads = argc > 1 ? std::stoi(argv[1]) : 1;
  const double fma = arithmetic_rate(threads, 2, [](Vector sum, Vector x) { return sum * x + x; });
  double dot = 0;
#ifdef __AVX512BF16__
  dot = arithmetic_rate(threads, 4, [](Vector sum, Vector x) -> Vector {
    return _mm512_dpbf16_ps(sum, reinterpret_cast<__m512bh>(x), reinterpret_cast<__m512bh>(x));
  });
#endif
  std::printf("%g %g %g\n", fma, dot, read_rate(threads));
}
