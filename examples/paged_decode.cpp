// Decoding over a paged cache through the C++ API. With equal scores, each step gives the mean of
// the values so far.
#include <array>
#include <cmath>
#include <iostream>
#include <rapt/rapt.hpp>
#include <vector>

namespace {

constexpr int64_t kPages = 3;
constexpr int64_t kPageSize = 2;
constexpr int64_t kDim = 16;

bool decode() {
  std::vector<float> k_pool(kPages * kPageSize * kDim);
  std::vector<float> v_pool(k_pool.size());
  const rapt::Tensor k_cache(k_pool.data(), {kPages, 1, kPageSize, kDim});
  const rapt::Tensor v_cache(v_pool.data(), {kPages, 1, kPageSize, kDim});
  const std::array<int32_t, kPages> pages{2, 0, 1};
  const rapt::Tensor page_table(pages.data(), {1, kPages});
  int32_t length = 0;
  const rapt::Tensor kv_lens(&length, {1});

  using Row = std::array<float, kDim>;
  Row q{}, k{}, v{}, out{};
  const auto token = [](Row& row) { return rapt::Tensor(row.data(), {1, 1, 1, kDim}); };

  bool right = true;
  for (int step = 0; step < kPages * kPageSize; ++step) {
    v.fill(static_cast<float>(step));
    rapt::append(k_cache, v_cache, token(k), token(v), kv_lens, {.page_table = page_table});
    ++length;
    rapt::attention(token(q), k_cache, v_cache, token(out),
                    {.causal = true, .kv_lens = kv_lens, .page_table = page_table});
    std::cout << "step " << step << ": " << out[0] << '\n';
    right = right && std::abs(out[0] - step / 2.0) < 1e-5;
  }
  return right;
}

}  // namespace

int main() {
  try {
    return decode() ? 0 : 1;
  } catch (const rapt::Error& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
