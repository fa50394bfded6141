// The latent kernel's three loader warps, which fill the boxes that the scheduler asks for. Each
// has the same rows of every box.
#pragma once

#include "cuda/ptx/convert.cuh"
#include "cuda/ptx/gather.cuh"
#include "cuda/sm90/latent/shared_storage.cuh"
#include "cuda/variant.hpp"

namespace rapt::cuda::sm90::latent {

static __device__ const float kOne = 1;

template <class C>
class Loader {
 public:
  RAPT_DEVICE Loader(const Arguments& arguments, SharedStorage<C>& shared, int warp)
      : arguments_(arguments), shared_(shared), warp_(warp) {}

  RAPT_DEVICE void run() {
    Position in_pipeline;
    uint32_t q_phase = 0;
    for (uint32_t at = 0;; ++at) {
      shared_.loads.consumer_wait(at);
      const Load& load = shared_.loads[at];
      const Load::Header header = load.header;
      const auto kind = static_cast<Load::Kind>(warp_uniform(static_cast<int>(header.kind)));
      if (kind == Load::Kind::end) return;
      core::WorkTile& work = shared_.works[header.work].work;
      if (kind == Load::Kind::keys_by_tma) {
        copy_by_tma(work, header.key_tile, in_pipeline);
        in_pipeline = in_pipeline + (arguments_.layout.key_boxes + C::kVBoxes);
      } else {
        // TMA let each warp skip the others' stages. One that ran two laps ahead of them would
        // mistake a barrier's phase.
        if (arguments_.box_keys > 0) ptx::named_sync(kLoadersAlone, 32 * kLoaderWarps);
        const bool stays = kind == Load::Kind::shared_queries;
        at_ = stays ? Position{C::kStages, q_phase} : in_pipeline;
        fill(kind, work,
             kind == Load::Kind::keys ? find_key_row(work, load) : find_query_row(work));
        stays ? void(q_phase ^= 1) : void(in_pipeline = at_);
      }
      shared_.loads.consumer_release_by_lane(at);
      __syncwarp();
    }
  }

 private:
  using Position = typename SharedStorage<C>::Position;
  static constexpr int kWarpRows = 24;  // the last warp has 16

  // Lane i finds the warp's row i. One that is not `present` is zeros, and its place is just legal.
  struct OwnRow {
    int outer, head, token;
    bool present;
  };

  // Some consecutive boxes of one input.
  struct Part {
    const core::Operand& operand;
    int column;
    int dim;
    int boxes;
  };

  static RAPT_DEVICE int own_lane() { return hint::no_hoist_thread() % 32; }
  RAPT_DEVICE int own_row() const {
    return min(kWarpRows * warp_ + min(own_lane(), kWarpRows - 1), kBoxSize - 1);
  }

  RAPT_DEVICE bool has_row(int in_warp) const {
    return in_warp < kBoxSize - 2 * kWarpRows || warp_ < 2;
  }

  RAPT_DEVICE OwnRow find_query_row(const core::WorkTile& work) const {
    const Row row = find_row(arguments_.job, work, arguments_.first_row() + own_row());
    return {work.sequence.index, row.head,
            static_cast<int>(work.sequence.first_query_row) + row.query,
            row.exists && row.query < work.sequence.queries};
  }

  RAPT_DEVICE OwnRow find_key_row(core::WorkTile& work, const Load& load) const {
    const int key = arguments_.job.scattered ? load.keys[own_row()]
                                             : load.header.key_tile * kBoxSize + own_row();
    const bool present = work.sequence.keys.contains(key);
    const core::KeyPlace place = find_key(work, present ? key : work.sequence.keys.begin, present);
    return {place.outer, work.kv_head, static_cast<int>(place.token), present};
  }

  // With no planning kernel, this is where a bad entry of the page table poisons the work tile.
  RAPT_DEVICE core::KeyPlace find_key(core::WorkTile& work, int key, bool counts) const {
    const core::Problem& problem = arguments_.job.problem;
    const core::KeyPlace place = core::find_key(problem, work.sequence, key);
    if (problem.keys.storage == core::Storage::paged && counts &&
        !core::is_in_pool(problem.pages,
                          core::page_entry(problem.pages, work.sequence.index,
                                           uint32_t(key) / uint32_t(problem.pages.page_size))))
        [[unlikely]]
      atomicExch(&work.sequence.poison, NAN);
    __syncwarp();
    return place;
  }

  RAPT_DEVICE void fill(Load::Kind kind, const core::WorkTile& work, OwnRow row) {
    const BoxLayout& layout = arguments_.layout;
    if (kind == Load::Kind::keys && arguments_.is_usual_cache) {
      if constexpr (!C::kScales) return gather_latent(row);
      if constexpr (C::kScaleBoxes == 2) return gather_records(row);
    }
    const Sources& sources = kind == Load::Kind::keys ? layout.keys : layout.queries;
    const int begin = kind == Load::Kind::shared_queries ? C::kRegisterQBoxes : 0;
    const int end = kind == Load::Kind::keys               ? layout.key_boxes + C::kVBoxes
                    : kind == Load::Kind::register_queries ? C::kRegisterQBoxes
                                                           : C::kQkBoxes;
#pragma unroll 1
    for (int first = begin; first < end;) {
      const bool of_k = first < layout.key_boxes;
      const Source& source = of_k ? sources.of_key_boxes : sources.of_value_boxes;
      const Part part{arguments_.job.problem.*source.operand,
                      source.first_column + kBoxSize * (of_k ? first : first - layout.key_boxes),
                      source.dim, (of_k ? min(end, layout.key_boxes) : end) - first};
      if (C::kElement == core::Element::bf16 && core::is_quantized(part.operand))
        dequantize(part, work, row, kind == Load::Kind::keys);
      else
        gather(part, row, kind == Load::Kind::keys);
      first += part.boxes;
    }
  }

  // Q's boxes lie past the pipeline's end, and do not wrap.
  static RAPT_DEVICE void advance(Position& at) {
    if (++at.stage == C::kStages) at = {0, at.phase ^ 1};
  }

  RAPT_DEVICE void acquire(Position at) { shared_.empty[at.stage].wait(at.phase ^ 1); }

  // Each stage belongs to one warp, and to one CTA of the cluster, which loads it for both.
  RAPT_DEVICE void copy_by_tma(core::WorkTile& work, int tile, Position first) {
    const int key_boxes = arguments_.layout.key_boxes;
    const int lane = own_lane();
    uint32_t own = __ballot_sync(
        kWholeWarp, lane < key_boxes + C::kVBoxes && (first + lane).stage % kLoaderWarps == warp_);
    if (own == 0) return;
    const int row = lane * arguments_.box_keys;
    const core::KeyPlace place = find_key(work, tile * kBoxSize + row % kBoxSize, true);
    const int kv_head = work.kv_head;
    const uint64_t policy = ptx::l2_policy(arguments_.reads_once);
#pragma unroll 1
    for (; own != 0; own &= own - 1) {
      const int box = __ffs(static_cast<int>(own)) - 1;
      const Position at = first + box;
      const bool of_values = box >= key_boxes;
      const int column = of_values
                             ? kBoxSize * (box - key_boxes)
                             : kBoxSize * box + arguments_.layout.keys.of_key_boxes.first_column;
      const bool issues =
          row < kBoxSize && (at.stage & arguments_.cluster_bits) == arguments_.rank();
      ptx::Barrier& full = shared_.full[at.stage];
      acquire(at);
      if (issues)
        ptx::load_box(shared_.box(at.stage).address + row * Box::kSpan, arguments_.maps[of_values],
                      full, column, kv_head, static_cast<int>(place.token), place.outer, policy,
                      arguments_.cluster_bits > 0);
      if (lane == 0) full.arrive_expecting(Box::kBytes, 32 * kLoaderWarps);
      __syncwarp();
    }
  }

  // Hands the rows of the warp to the lanes, 32 / Lanes at a time.
  template <int Lanes, int Rounds>
  static RAPT_DEVICE void spread(const char* (&rows)[Rounds], const char* own) {
#pragma unroll
    for (int i = 0; i < Rounds; ++i)
      rows[i] = reinterpret_cast<const char*>(__shfl_sync(
          kWholeWarp, reinterpret_cast<uintptr_t>(own), own_lane() / Lanes + 32 / Lanes * i));
  }

  // The lane's 16 bytes of each of its rows. Lanes lanes share a row of a box: 8 for 16-bit
  // elements, and 4 for 8-bit ones, which land on the first of the two chunks that they become.
  template <int Lanes>
  struct Rows {
    static constexpr int kAtOnce = 32 / Lanes;
    static constexpr int kRounds = kWarpRows / kAtOnce;
    static constexpr int kBoxBytes = 16 * Lanes;

    const char* from[kRounds];
    uint32_t present;  // bit kAtOnce * i is for from[i]
    uint32_t place;    // of the first row, in stage 0
  };

  template <int Lanes>
  RAPT_DEVICE Rows<Lanes> rows_of(const core::View& view, OwnRow row, int column) const {
    const int lane = own_lane();
    Rows<Lanes> rows;
    spread<Lanes>(rows.from, row_address<Lanes / 4>(
                                 view, view.offset(row.outer, row.head, row.token) + column));
#pragma unroll
    for (const char*& from : rows.from) from += lane % Lanes * 16;
    rows.present = __ballot_sync(kWholeWarp, row.present) >> lane / Lanes;
    rows.place = shared_.box(0).chunk(kWarpRows * warp_ + lane / Lanes, lane % Lanes * (8 / Lanes));
    return rows;
  }

  template <int Lanes>
  RAPT_DEVICE void copy_box(const Rows<Lanes>& rows, int box, Position at) {
    const uint32_t to = rows.place + at.stage * Box::kBytes;
    acquire(at);
#pragma unroll
    for (int i = 0; i < rows.kRounds; ++i)
      ptx::copy_async_if(has_row(rows.kAtOnce * i), Box::below(to, rows.kAtOnce * i),
                         rows.from[i] + box * rows.kBoxBytes,
                         (rows.present >> rows.kAtOnce * i & 1) != 0);
  }

  // These two call issued(stage, box) after each box.
  template <int Begin, int End, int Lanes, class Issued>
  RAPT_DEVICE void copy_unrolled(const Rows<Lanes>& rows, Position& at, Issued issued) {
#pragma unroll
    for (int box = Begin; box < End; ++box, advance(at))
      copy_box(rows, box, at), issued(at.stage, box);
  }

  template <int Lanes, class Issued>
  RAPT_DEVICE void copy_part(const Part& part, Rows<Lanes> rows, Position& at, Issued issued) {
    const int columns = part.dim - part.column - own_lane() % Lanes * (kBoxSize / Lanes);
#pragma unroll 1
    for (int box = 0; box < part.boxes; ++box, advance(at)) {
      if (kBoxSize * box >= columns) rows.present = 0;
      copy_box(rows, box, at);
      issued(at.stage, box);
    }
  }

  RAPT_DEVICE void gather(const Part& part, OwnRow row, bool of_keys) {
    copy_part(part, rows_of<8>(part.operand, row, part.column), at_, [&](uint32_t stage, int) {
      if (of_keys) copy_scale(stage, &kOne, true);
      shared_.full[stage].arrive_after_copies();
    });
  }

  // A 16-bit latent cache that fills its boxes, in a third of gather()'s instructions.
  RAPT_DEVICE void gather_latent(OwnRow row) {
    const Rows<8> rows = rows_of<8>(arguments_.job.problem.k, row, 0);
    const auto hand_over = [&](uint32_t stage, int) { shared_.full[stage].arrive_after_copies(); };
    copy_unrolled<C::kVBoxes, C::kQkBoxes>(rows, at_, hand_over);
    copy_unrolled<0, C::kVBoxes>(rows, at_, hand_over);
  }

  // The same for DeepSeek's records. The last boxes become free late, so the first do not wait for
  // them.
  RAPT_DEVICE void gather_records(OwnRow row) {
    const core::Operand& v = arguments_.job.problem.v;
    const float* scales =
        static_cast<const float*>(v.scales.data) + v.scales.offset(row.outer, row.head, row.token);
    const auto copy_scales = [&](uint32_t stage, int box) {
      if (box % 2 == 0) copy_scale(stage, scales + box / 2, row.present);
    };
    copy_unrolled<0, 1>(rows_of<8>(arguments_.job.problem.k, row, 0), at_,
                        [&](uint32_t stage, int) {
                          copy_scale(stage, &kOne, true);
                          shared_.full[stage].arrive_after_copies();
                        });
    const Rows<4> rows = rows_of<4>(v, row, 0);
    Position ahead = at_;
    copy_unrolled<0, 4>(rows, ahead, copy_scales);
#pragma unroll 1
    for (int pair = 0; pair < 4; ++pair) {
      if (pair == 1) copy_unrolled<4, 8>(rows, ahead, copy_scales);
      if (pair % 2 == 0) ptx::cp_async_commit(), ptx::cp_async_wait<0>();
      convert<kCommonFp8, 2>(2, rows.place, [](int, int) { return NoFactor{}; });
    }
  }

  // Lane i copies the scale of the warp's row i.
  RAPT_DEVICE void copy_scale(uint32_t stage, const float* from, bool reads) {
    if constexpr (C::kScales) {
      if (own_row() == kWarpRows * warp_ + own_lane())
        ptx::copy_word_async(ptx::shared_address(&shared_.scale_of_key(stage, own_row())), from,
                             reads);
    }
  }

  // Each lane converts the bytes that it has copied, in place.
  RAPT_DEVICE void dequantize(const Part& part, const core::WorkTile& work, OwnRow row,
                              bool of_keys) {
    const core::Operand& operand = part.operand;
    const core::View& scales = operand.scales;
    const int lane = own_lane();
    const Rows<4> rows = rows_of<4>(operand, row, part.column);
    const uint32_t place = rows.place;
    const int64_t own_scales =
        scales.offset(operand.scaling == core::Scaling::per_head ? work.sequence.index : row.outer,
                      of_keys || !has_float_scales(operand) ? row.head : 0, row.token);
    const float per_column =
        1.F / (operand.scaling == core::Scaling::fp8_blocks ? operand.block : core::kScaleBlock);
    const auto scale_offset = [&](int column) {
      return static_cast<uint32_t>(static_cast<float>(column + 1) * per_column) *
             uint64_t{static_cast<uint32_t>(scales.dim_stride)};
    };

    Position ahead = at_;
    copy_part(part, rows, ahead, [&](uint32_t stage, int box) {
      if (!C::kScales || !of_keys) return;
      const int column = part.column + kBoxSize * box;
      const int64_t at = own_scales + scale_offset(column);
      const bool reads = row.present && column < part.dim;
      if (scales.element == core::Element::f32) [[likely]] {
        copy_scale(stage, static_cast<const float*>(scales.data) + at, reads);
      } else if constexpr (C::kScales) {
        const float scale = !reads ? 0 : has_float_scales(operand) ? core::scale_at(scales, at) : 1;
        if (own_row() == kWarpRows * warp_ + lane) shared_.scale_of_key(stage, own_row()) = scale;
      }
      __syncwarp();
    });
    ptx::cp_async_commit();
    ptx::cp_async_wait<0>();

    if (has_float_scales(operand) && operand.element == kCommonFp8) [[likely]]
      return convert<kCommonFp8>(part.boxes, place, [](int, int) { return NoFactor{}; });
    const char* scale_rows[kWarpRows / 8];
    spread<4>(scale_rows, static_cast<const char*>(scales.data) + own_scales);
    const uint32_t present =
        __ballot_sync(kWholeWarp, row.present && !has_float_scales(operand)) >> lane / 4;
    const auto factor = [&](int box, int i) {
      const int column = part.column + kBoxSize * box + lane % 4 * 16;
      const bool reads = (present >> 8 * i & 1) != 0 && column < part.dim;
      const uint32_t byte =
          reads ? static_cast<uint8_t>(scale_rows[i][scale_offset(column)]) : ptx::kUnitScale;
      return ptx::scales_in_bf16(byte, byte);
    };
    operand.element == kCommonFp8 ? convert<kCommonFp8>(part.boxes, place, factor)
                                  : convert<kRareFp8>(part.boxes, place, factor);
  }

  struct NoFactor {};

  // factor(box, i) gives the E8M0 scale of the lane's row i, as a pair of bfloat16.
  template <core::Element Fp8, int Unrolled = 1, class Factor>
  RAPT_DEVICE void convert(int boxes, uint32_t place, Factor factor) {
    constexpr int kRounds = kWarpRows / 8;
#pragma unroll Unrolled
    for (int box = 0; box < boxes; ++box, advance(at_)) {
      const uint32_t chunk = place + at_.stage * Box::kBytes;
      uint4 bits[kRounds];
      decltype(factor(0, 0)) factors[kRounds];
#pragma unroll
      for (int i = 0; i < kRounds; ++i) {
        factors[i] = factor(box, i);
        bits[i] = ptx::load_shared(Box::below(chunk, has_row(8 * i) ? 8 * i : 0));
      }
#pragma unroll
      for (int i = 0; i < kRounds; ++i) {
        if (!has_row(8 * i)) break;
        const auto pair = [&](uint32_t four, int which) {
          const uint32_t values = ptx::fp8_to_bf16<Fp8>(four, which);
          if constexpr (std::is_same_v<decltype(factor(0, 0)), NoFactor>)
            return values;
          else
            return ptx::multiply_pairs<core::Element::bf16>(values, factors[i]);
        };
        const auto eight = [&](uint32_t low, uint32_t high) {
          return uint4{pair(low, 0), pair(low, 1), pair(high, 0), pair(high, 1)};
        };
        ptx::store_shared(Box::below(chunk, 8 * i), eight(bits[i].x, bits[i].y));
        ptx::store_shared(Box::below(chunk ^ 16, 8 * i), eight(bits[i].z, bits[i].w));
      }
      shared_.full[at_.stage].arrive();
    }
  }

  const Arguments& arguments_;
  SharedStorage<C>& shared_;
  const int warp_;
  Position at_;
};

}  // namespace rapt::cuda::sm90::latent
