#include <array>

#include "cpu/ops/steps.hpp"
#include "cpu/threads/pool.hpp"

namespace rapt::cpu {
namespace {

constexpr int32_t kLanes = 16;

// Some queries of one head, side by side, so that each element of a key is read once for them all.
template <class Real>
class QueryBlock {
 public:
  QueryBlock(const core::ScoreMatrix& matrix, int32_t sequence, int32_t head, int32_t first)
      : matrix_(matrix),
        problem_(matrix.problem),
        sequence_(core::find_sequence(problem_, sequence, {})),
        head_(head),
        first_(first),
        count_(core::lesser(kLanes, sequence_.rows - first)),
        seen_(sequence_.seen_by_any({first, first + count_})) {
    const core::View& q = problem_.q;
    for (int32_t dim = 0; dim < problem_.qk_dim; ++dim) queries_[dim] = {};
    for (int32_t lane = 0; lane < count_; ++lane) {
      scorers_[lane] = {problem_, sequence_, head, first + lane};
      const int64_t row = core::query_offset(q, sequence_, head, first + lane);
      for (int32_t dim = 0; dim < problem_.qk_dim; ++dim)
        queries_[dim][lane] = core::load_real<Real>(q.data, q.element, row + dim * q.dim_stride);
    }
  }

  // Scores are made twice for a softmax, since the matrix's type may be too narrow to hold them.
  void store() const {
    std::array<core::SoftmaxState<Real>, kLanes> states{};
    for (int32_t key = seen_.begin; matrix_.softmax && key < seen_.end; ++key) {
      const Lanes scores = score(key);
      for (int32_t lane = 0; lane < count_; ++lane)
        states[lane] = core::with_score(states[lane], scores[lane]);
    }
    for (int32_t key = 0; key < problem_.keys.capacity; ++key) {
      const Lanes scores = score(key);
      for (int32_t lane = 0; lane < count_; ++lane)
        core::store_score(matrix_, core::query_offset(matrix_.to, sequence_, head_, first_ + lane),
                          key, scores[lane], states[lane]);
    }
  }

 private:
  using Lanes = std::array<Real, kLanes>;

  [[nodiscard]] Lanes score(int32_t key) const {
    const core::View& k = problem_.k;
    const int64_t row = k.offset(sequence_.index, head_ / problem_.group(), key);
    Lanes dots{};
    const int32_t dims = seen_.contains(key) ? problem_.qk_dim : 0;
    for (int32_t dim = 0; dim < dims; ++dim) {
      const Real value = core::load_real<Real>(k.data, k.element, row + dim * k.dim_stride);
      for (int32_t lane = 0; lane < kLanes; ++lane) dots[lane] += queries_[dim][lane] * value;
    }
    Lanes scores{};
    for (int32_t lane = 0; lane < count_; ++lane)
      scores[lane] = scorers_[lane].score(problem_, dots[lane], key);
    return scores;
  }

  const core::ScoreMatrix& matrix_;
  const core::Problem& problem_;
  core::Sequence sequence_;
  int32_t head_, first_, count_;
  core::Range seen_;
  std::array<core::RowScorer<Real>, kLanes> scorers_;
  std::array<Lanes, core::kMaxHeadSize> queries_;
};

template <class Real>
void store_blocks(const core::ScoreMatrix& matrix, const core::Launch& launch) {
  const core::Problem& problem = matrix.problem;
  const auto blocks = core::ceil_div<int64_t>(problem.queries.capacity, kLanes);
  parallel_for(launch.threads, blocks * problem.q_heads * problem.batch, [&](int64_t task) {
    QueryBlock<Real>(matrix, static_cast<int32_t>(task / blocks / problem.q_heads),
                     static_cast<int32_t>(task / blocks % problem.q_heads),
                     static_cast<int32_t>(task % blocks * kLanes))
        .store();
  });
}

}  // namespace

void store_scores(const core::ScoreMatrix& matrix, const core::Launch& launch) {
  const bool wide = matrix.problem.q.element == core::Element::f64;
  (wide ? store_blocks<double> : store_blocks<float>)(matrix, launch);
}

}  // namespace rapt::cpu
