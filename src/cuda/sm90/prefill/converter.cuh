// The Hopper prefill's converter warpgroups, which dequantise 8-bit tiles between the producer and
// the consumers.
#pragma once

#include "cuda/sm90/prefill/requantized.cuh"

namespace rapt::cuda::sm90 {

// Takes a work tile's key tiles through some steps, each of which has begin(), fetch(),
// await_scales() and convert(). A tile's scales are fetched while the one before is converted.
template <class... Steps>
RAPT_DEVICE void convert_tiles(const core::WorkTile& work, uint32_t& at, Steps... steps) {
  const int first_tile = warp_uniform(work.key_tiles.begin);
  int tile = warp_uniform(work.key_tiles.end - 1);
  (steps.begin(work), ...);
  (steps.fetch(work, tile), ...);
  for (; tile >= first_tile; --tile, ++at) {
    (steps.await_scales(), ...);
    (steps.fetch(work, max(tile - 1, first_tile)), ...);
    (steps.convert(work, tile, at), ...);
  }
}

template <class Dequantizer, class From, class To>
struct DequantizeStep {
  const core::Problem& problem;
  From& from;
  To& to;
  Dequantizer dequantizer;

  RAPT_DEVICE void begin(const core::WorkTile& work) { dequantizer.begin(problem, work); }
  RAPT_DEVICE void fetch(const core::WorkTile& work, int tile) {
    dequantizer.fetch(problem, work, tile);
  }
  RAPT_DEVICE void await_scales() { dequantizer.await_scales(); }
  RAPT_DEVICE void convert(const core::WorkTile& work, int tile, uint32_t at) {
    from.consumer_wait(at);
    to.producer_acquire(at);
    dequantizer.dequantize(problem, work, tile, from.tile(at), to.tile(at));
    to.producer_commit(at);
    from.consumer_release_by_lane(at);
    __syncwarp();
  }
};

// The dequantiser of V beside an FP8 QK, where its every instruction delays a softmax. A thread has
// the same chunk of rows that share their swizzle, so all its addresses are constants apart.
template <int Rows, int Dim>
struct ValueWidener {
  static constexpr int kChunks = Dim / 16;
  static constexpr int kRowsAtOnce = 128 / kChunks;
  static_assert(kRowsAtOnce % 8 == 0);

  RAPT_DEVICE void begin(const core::Problem&, const core::WorkTile&) {}
  RAPT_DEVICE void fetch(const core::Problem&, const core::WorkTile&, int) {}
  RAPT_DEVICE void await_scales() {}

  RAPT_DEVICE void dequantize(const core::Problem& problem, const core::WorkTile&, int,
                              SharedTile<Rows, Dim, 1> from, SharedTile<Rows, Dim> to) const {
    if (problem.v.element == kCommonFp8)
      widen<kCommonFp8>(from, to);
    else
      widen<kRareFp8>(from, to);
  }

  template <core::Element Fp8, class From, class To>
  static RAPT_DEVICE void widen(From from, To to) {
    const uint32_t thread = threadIdx.x % 128;
    const uint32_t chunk = thread / 8 % kChunks;
    const int row = static_cast<int>(thread % 8 + thread / (8 * kChunks) * 8);
    const uint32_t source = from.address + From{0}.chunk(row, chunk);
    const uint32_t low = To{0}.chunk(row, 2 * chunk);
    uint4 next = ptx::load_shared(source);
#pragma unroll
    for (int rows = 0; rows < Rows; rows += kRowsAtOnce) {
      const uint4 now = next;
      if (rows + kRowsAtOnce < Rows)
        next = ptx::load_shared(source + (rows + kRowsAtOnce) * From::kSpan);
      const auto store = [&](uint32_t place, uint32_t first, uint32_t second) {
        ptx::store_shared(to.address + place + rows * To::kSpan,
                          detail::dequantize_eight<core::Element::f16, Fp8>(first, second, {}));
      };
      store(low, now.x, now.y);
      store(low ^ 16, now.z, now.w);
    }
  }
};

template <core::Element E, KernelTraits Traits>
class Converter {
 public:
  RAPT_DEVICE Converter(const Arguments& arguments, SharedStorage<Traits>& shared)
      : arguments_(arguments), problem_(arguments.job.problem), shared_(shared) {}

  // With Values, it converts those too.
  template <bool Values>
  RAPT_DEVICE void convert_keys() {
    for_each_attending([&](const core::WorkTile& work) {
      const auto run = [&](auto step) {
        if constexpr (Values)
          convert_tiles(work, at_, step, values<ValueDequantizer<E, Traits.keys, Traits.v_dim>>());
        else
          convert_tiles(work, at_, step);
      };
      if (Values) dequantize_queries(work);
      run(DequantizeStep<RowDequantizer<E, true, Traits.keys, Traits.qk_dim>,
                         typename SharedStorage<Traits>::KeyBytes,
                         typename SharedStorage<Traits>::Keys>{problem_, shared_.key_bytes,
                                                               shared_.keys});
    });
  }

  // Each kind of V has a loop of its own, since a branch costs a lone warp some 50 cycles.
  RAPT_DEVICE void convert_values() {
    for_each_attending([&](const core::WorkTile& work) {
      if constexpr (Traits.path == InputPath::dequantized)
        dequantize_queries(work);
      else if (arguments_.key_scales != nullptr)
        requantize_queries(arguments_, shared_, work, query_at_++);
      if constexpr (E == core::Element::bf16) {
        if (problem_.v.scaling == core::Scaling::blocks_of_tokens) {
          using Branchless = ColumnDequantizer<Traits.keys, Traits.v_dim, true>;
          return Branchless::can_be_branchless(problem_, work)
                     ? convert_tiles(work, at_, values<Branchless>())
                     : convert_tiles(work, at_,
                                     values<ColumnDequantizer<Traits.keys, Traits.v_dim>>());
        }
      }
      using Dequantizer =
          std::conditional_t<Traits.fp8_qk(), ValueWidener<Traits.keys, Traits.v_dim>,
                             RowDequantizer<E, false, Traits.keys, Traits.v_dim>>;
      convert_tiles(work, at_, values<Dequantizer>());
    });
  }

 private:
  template <class Convert>
  RAPT_DEVICE void for_each_attending(Convert convert) {
    shared_.for_each_work_tile([&](const core::WorkTile& work, bool attends) {
      if (attends) convert(work);
    });
  }

  template <class Dequantizer>
  RAPT_DEVICE auto values() {
    return DequantizeStep<Dequantizer, typename SharedStorage<Traits>::ValueBytes,
                          typename SharedStorage<Traits>::Values>{problem_, shared_.value_bytes,
                                                                  shared_.values};
  }

  RAPT_DEVICE void dequantize_queries(const core::WorkTile& work) {
    if (!shared_.dequantizes_queries(problem_)) return;
    const uint32_t at = query_at_++;
    shared_.queries.producer_acquire(at);
    cuda::dequantize_queries<E, Traits.rows(), 128>(arguments_.job, work, 0,
                                                    shared_.queries.tile(at));
    shared_.queries.producer_commit(at);
  }

  const Arguments& arguments_;
  const core::Problem& problem_;
  SharedStorage<Traits>& shared_;
  uint32_t at_ = 0;
  uint32_t query_at_ = 0;
};

template <core::Element E, KernelTraits Traits>
RAPT_DEVICE void convert(const Arguments& arguments, SharedStorage<Traits>& shared, int which) {
  Converter<E, Traits> converter(arguments, shared);
  if constexpr (Traits.path == InputPath::fp8_qk)
    converter.convert_values();
  else if constexpr (Traits.converters == 1)
    converter.template convert_keys<true>();
  else
    which == 0 ? converter.template convert_keys<false>() : converter.convert_values();
}

}  // namespace rapt::cuda::sm90
