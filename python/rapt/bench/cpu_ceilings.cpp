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
constexpr int kTries = 20;
constexpr std::chrono::milliseconds kRest{100};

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
double seconds_on(int threads, const Task& task) {
  const auto start = std::chrono::steady_clock::now();
  std::vector<std::thread> pool;
  pool.reserve(threads);
  for (int index = 0; index < threads; ++index)
    pool.emplace_back([&task, index] {
      pin_to_cpu(index);
      task(index);
    });
  for (std::thread& thread : pool) thread.join();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

template <class Step>
double arithmetic_rate(int threads, int flops_a_lane, const Step& step) {
  const double seconds = seconds_on(threads, [&](int /*index*/) {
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

double fma_rate(int threads) {
  return arithmetic_rate(threads, 2, [](Vector sum, Vector x) { return sum * x + x; });
}

double dot_rate([[maybe_unused]] int threads) {
#ifdef __AVX512BF16__
  return arithmetic_rate(threads, 4, [](Vector sum, Vector x) -> Vector {
    return _mm512_dpbf16_ps(sum, reinterpret_cast<__m512bh>(x), reinterpret_cast<__m512bh>(x));
  });
#else
  return 0;
#endif
}

double read_rate(int threads, const std::vector<Vector>& data) {
  constexpr size_t kStreams = 4;  // one stream leaves the memory system idle part of the time
  const size_t run = data.size() / threads / kStreams;
  const double seconds = seconds_on(threads, [&](int index) {
    std::array<Vector, kStreams> sums{};
    for (size_t at = 0; at < run; ++at)
      for (size_t stream = 0; stream < kStreams; ++stream)
        sums[stream] += data[(index * kStreams + stream) * run + at];
    const Vector total = sums[0] + sums[1] + sums[2] + sums[3];
    for (int lane = 0; lane < kLanes; ++lane) opaque = total[lane];
  });
  return static_cast<double>(run * kStreams * threads * sizeof(Vector)) / seconds;
}

}  // namespace

int main(int argc, char** argv) {
  const int threads = argc > 1 ? std::stoi(argv[1]) : 1;
  const std::vector<Vector> data(kReadBytes / sizeof(Vector), Vector{} + opaque);
  double fma = 0;
  double dot = 0;
  double reads = 0;
  // A shared host can halve a rate for a second or so. In turns, each rate's tries outlast that.
  for (int turn = 0; turn < kTries; ++turn) {
    std::this_thread::sleep_for(kRest);
    fma = std::max(fma, fma_rate(threads));
    dot = std::max(dot, dot_rate(threads));
    reads = std::max(reads, read_rate(threads, data));
  }
  std::printf("%g %g %g\n", fma, dot, reads);
}
