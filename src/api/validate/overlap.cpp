#include "api/validate/overlap.hpp"

#include <algorithm>
#include <cstdlib>
#include <numeric>

namespace rapt::api {
namespace {

// The sums of step * count, where each term's count runs from 0 to its limit.
class Sums {
 public:
  void add(int64_t step, int64_t limit) {
    if (step == 0 || limit <= 0) return;
    int32_t place = 0;
    while (place < size_ && terms_[place].step > step) ++place;
    if (place < size_ && terms_[place].step == step) {
      terms_[place].limit += limit;
      return;
    }
    for (int32_t index = size_; index > place; --index) terms_[index] = terms_[index - 1];
    terms_[place] = {step, limit};
    ++size_;
  }

  bool include(int64_t target) {
    int64_t reach = 0;
    int64_t divisor = 0;
    for (int32_t index = size_ - 1; index >= 0; --index) {
      Term& term = terms_[index];
      term.reach_of_rest = reach;
      reach += term.step * term.limit;
      term.divisor = divisor = std::gcd(divisor, term.step);
    }
    return target >= 0 && search(0, target);
  }

 private:
  struct Term {
    int64_t step = 0;
    int64_t limit = 0;
    int64_t reach_of_rest = 0;  // the largest sum of the later terms
    int64_t divisor = 0;        // of this step and all later ones
  };

  // With the largest step first, nested strides leave one or two counts to try for each term.
  bool search(int32_t index, int64_t target) {
    if (index == size_) return target == 0;
    const Term& term = terms_[index];
    if (target % term.divisor != 0) return false;
    const int64_t most = std::min(term.limit, target / term.step);
    for (int64_t count = core::ceil_div(target - term.reach_of_rest, term.step);
         count <= most && tries_left_ > 0; ++count) {
      --tries_left_;
      if (search(index + 1, target - count * term.step)) return true;
    }
    return false;
  }

  std::array<Term, 2 * kMaxRank + 1> terms_;
  int32_t size_ = 0;
  int32_t tries_left_ = 1 << 14;
};

// Whether each axis steps over all that the axes before it in `order` reach.
bool nested(const Tensor& tensor, const std::array<int32_t, kMaxRank>& order) {
  int64_t reach = 0;
  for (const int32_t axis : order) {
    if (axis >= tensor.rank() || tensor.extent(axis) == 1) continue;
    const int64_t step = std::abs(tensor.stride(axis));
    if (step <= reach) return false;
    reach += step * (tensor.extent(axis) - 1);
  }
  return true;
}

}  // namespace

bool elements_overlap(const Tensor& a, const Tensor& b) {
  // A shared byte is some way up from a's first byte, and the rest of the way down from b's last.
  Sums sums;
  for (const Tensor* tensor : {&a, &b}) {
    sums.add(1, tensor->element_bytes() - 1);
    for (int32_t axis = 0; axis < tensor->rank(); ++axis)
      sums.add(std::abs(tensor->stride(axis)) * tensor->element_bytes(), tensor->extent(axis) - 1);
  }
  return sums.include(static_cast<int64_t>(b.high() - 1 - a.low()));
}

bool overlaps_itself(const Tensor& tensor) {
  if (tensor.empty() || nested(tensor, {3, 2, 1, 0}) || nested(tensor, {3, 1, 2, 0})) return false;
  // Two elements meet if their indices first differ along some axis, by 1 or more, and differences
  // of either sign along the later axes make up for it.
  for (int32_t first = 0; first < tensor.rank(); ++first) {
    if (tensor.extent(first) == 1) continue;
    Sums sums;
    sums.add(std::abs(tensor.stride(first)), tensor.extent(first) - 2);
    int64_t target = -std::abs(tensor.stride(first));
    for (int32_t axis = first + 1; axis < tensor.rank(); ++axis) {
      const int64_t step = std::abs(tensor.stride(axis));
      sums.add(step, 2 * (tensor.extent(axis) - 1));
      target += step * (tensor.extent(axis) - 1);
    }
    if (sums.include(target)) return true;
  }
  return false;
}

}  // namespace rapt::api
