#include "cpu/schedule/batch.hpp"

#include "core/formats/scales.hpp"

namespace rapt::cpu {
namespace {

using core::ceil_div;
using core::Problem;
using core::Sequence;

constexpr double kHotPromptBytesPerWorker = 256 << 10;  // of all four tensors

// Vector multiply-adds, some 15 microseconds of them, that make waking another thread worthwhile.
constexpr double kWorkPerWorker = 70'000;

// A sequence without the keys at either end that no query's range reaches, so that splits and
// threads are planned for the others.
Sequence trimmed(const Problem& problem, Sequence sequence) {
  if (!problem.ranges) return sequence;
  core::Range reached{sequence.keys.end, sequence.keys.begin};
  for (int32_t query = 0; query < sequence.queries; ++query) {
    const core::Range seen = core::seen_by(problem, sequence, query);
    if (seen.empty()) continue;
    reached = {std::min(reached.begin, seen.begin), std::max(reached.end, seen.end)};
  }
  sequence.keys = reached.empty() ? core::Range{} : reached;
  return sequence;
}

// Calls visit(sequence, copies) for runs of like sequences that make up the batch.
template <class Visit>
void for_each_shape(const Problem& problem, bool equal_lengths, Visit visit) {
  if (equal_lengths) {
    if (problem.batch > 0) visit(core::find_sequence(problem, 0, {}), problem.batch);
    return;
  }
  core::TokensBefore before;
  for (int32_t index = 0; index < problem.batch; ++index) {
    visit(core::find_sequence(problem, index, before), 1);
    before = core::step_past(problem, index, before);
  }
}

// Up to this many rows for each KV head, the decode code is the faster.
int32_t decode_rows(const Problem& problem, int32_t lanes) {
  // Decode adds up a score's lanes, which costs the more the smaller a head is.
  constexpr int32_t kSmallHead = 64;
  constexpr int32_t kWideHead = 256;
  constexpr int32_t kMostRowsOfSmallHead = 22;
  constexpr int32_t kMostRows = 27;
  constexpr int32_t kMostRowsOfWideHead = 32;
  const int32_t dims = problem.qk_dim + qv_dims(problem);
  // It also dequantises a latent cache for each product, where prefill does so once.
  const bool dequantizes_twice =
      core::is_quantized(problem.v) && (problem.has_qv() || core::has_v_inside_k(problem));
  if (dims <= kSmallHead || dequantizes_twice) return std::min(2 * lanes - 1, kMostRowsOfSmallHead);
  return dims <= kWideHead ? std::min(3 * lanes, kMostRows)
                           : std::min(4 * lanes, kMostRowsOfWideHead);
}

}  // namespace

int32_t decode_queries(const Problem& problem, const Routines& routines, Longest longest) {
  if (problem.q_heads == 0) return 0;
  const int32_t queries = decode_rows(problem, routines.lanes) / problem.group();
  // Much of its lead comes from how it reads memory, and a short prompt's keys are still cached.
  const bool is_short_prompt = longest.queries <= queries && longest.is_prompt() &&
                               !problem.batch_invariant && !problem.lists;
  return is_short_prompt ? routines.lanes * 3 / 4 / problem.group() : queries;
}

bool suits_decode(const Problem& problem, const Routines& routines) {
  Longest longest;
  // Finding the features takes longer than reading one sequence.
  const bool equal_lengths = problem.batch > 1 && core::kEqualLengths.serves(problem);
  for_each_shape(problem, equal_lengths,
                 [&](const Sequence& sequence, int32_t) { longest.include(problem, sequence); });
  return longest.queries <= decode_queries(problem, routines, longest);
}

bool is_tiny(const Problem& problem, Longest longest) {
  constexpr int32_t kMostRows = 7;
  constexpr int32_t kMostPairs = 64;  // since its rows share no loads
  const int64_t rows = int64_t{longest.queries} * problem.group();
  return rows > 0 && rows <= kMostRows && longest.keys <= kTinyKeys &&
         rows * longest.keys <= kMostPairs;
}

Batch find_batch(const Problem& problem, bool equal_lengths) {
  Batch batch;
  const bool all_alike = equal_lengths && problem.ranges.sequence_stride == 0;
  for_each_shape(problem, all_alike, [&](const Sequence& whole, int32_t copies) {
    const Sequence sequence = trimmed(problem, whole);
    if (sequence.rows > 0) batch.runs.push_back({sequence, {}, copies});
    batch.longest.include(problem, sequence);
  });
  return batch;
}

bool is_cached(const Problem& problem, Longest longest, int workers) {
  const double rows = static_cast<double>(problem.q_heads) * longest.queries +
                      static_cast<double>(problem.kv_heads) * longest.keys;
  const double bytes =
      problem.batch * rows * (problem.qk_dim + problem.v_dim) * core::bytes_of(problem.q.element);
  return !problem.lists && longest.is_prompt() && bytes <= workers * kHotPromptBytesPerWorker;
}

int count_workers(const Problem& problem, const Routines& routines, const Batch& batch,
                  int threads) {
  constexpr int32_t kBytesPerRead = 32;
  constexpr int32_t kSoftmaxDims = 32;  // a score's softmax costs as much as this many more dims
  // Reading goes by bytes, so wide vectors of wide elements do not speed it up.
  const int32_t vector_bytes = routines.lanes * core::bytes_of(problem.k.element);
  const int32_t rows_per_read = kRowsPerRead * std::max(vector_bytes / kBytesPerRead, 1);
  double pairs = 0;
  for (const core::Run& run : batch.runs) {
    const Sequence& sequence = run.sequence;
    const double rows = static_cast<double>(sequence.queries) * problem.group();
    const double keys = keys_walked(problem, sequence.keys);
    const int32_t reads = std::max(ceil_div(sequence.queries, queries_per_list(problem)), 1);
    pairs += run.copies * ((rows + static_cast<double>(reads) * rows_per_read) * keys +
                           double{kKeysPerRow} * sequence.rows * problem.group());
  }
  const double work =
      pairs * problem.kv_heads * (pair_dims(problem) + kSoftmaxDims) / routines.lanes;
  return static_cast<int>(std::min<double>(1 + work / kWorkPerWorker, threads));
}

}  // namespace rapt::cpu
