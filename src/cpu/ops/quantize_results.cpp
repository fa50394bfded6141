#include "cpu/ops/quantize_results.hpp"

#include <algorithm>
#include <vector>

#include "cpu/ops/rows.hpp"

namespace rapt::cpu {
namespace {

// The sequence of each packed token, or -1.
std::vector<int32_t> find_owners(const core::Problem& problem) {
  std::vector<int32_t> owners(static_cast<size_t>(problem.queries.capacity), -1);
  core::TokensBefore before;
  for (int32_t index = 0; index < problem.batch; ++index) {
    const core::Span span =
        core::find_span(problem.queries, index, index + 1 == problem.batch, before.queries);
    std::fill_n(owners.begin() + span.first_row, span.length, index);
    before = core::step_past(problem, index, before);
  }
  return owners;
}

}  // namespace

void quantize_row(const core::View& wide, const core::Operand& out, core::RowPlace place,
                  int32_t dim) {
  core::quantize_row(wide, 0, out, place, dim);
}

void quantize_results(const core::QuantizeResults& step, const core::Launch& launch) {
  const core::Problem& problem = step.problem;
  const bool packed = problem.queries.storage == core::Storage::packed;
  const std::vector<int32_t> owners = packed ? find_owners(problem) : std::vector<int32_t>{};
  const int64_t row_bytes = int64_t{problem.v_dim} * core::bytes_of(step.results.element);
  for_each_row(launch.threads, step.rows(), row_bytes, [&](int64_t row) {
    const int64_t query = row / problem.q_heads;
    step.run(packed ? owners[query] : query / problem.queries.capacity, row % problem.q_heads,
             query % problem.queries.capacity);
  });
}

}  // namespace rapt::cpu
