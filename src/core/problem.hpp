// One validated attention call. Every front end produces this, and every kernel reads only this.
#pragma once

#include "core/formats/elements.hpp"

namespace rapt::core {

// Strides count elements, and may be zero or negative. The outer axis is the sequence of a dense
// tensor and the page of a pool; a packed tensor has none, and an outer stride of 0.
struct View {
  void* data = nullptr;
  int64_t outer_stride = 0;
  int64_t head_stride = 0;
  int64_t token_stride = 0;
  int64_t dim_stride = 0;
  Element element = Element::f32;

  RAPT_SHARED int64_t offset(int64_t outer, int64_t head, int64_t token) const {
    return outer * outer_stride + head * head_stride + token * token_stride;
  }
};

// How stored elements become values.
enum class Scaling : uint8_t {
  none,
  per_head,          // float factors at (sequence, head); strides of 0 share one
  blocks_of_dims,    // an E8M0 byte for each 32 elements of a row
  blocks_of_tokens,  // an E8M0 byte for each 32 stored tokens of a column
  fp8_blocks,        // a float factor, or an E8M0 byte, for each `block` elements of a row
};

struct Operand : View {
  View scales;
  Scaling scaling = Scaling::none;
  uint16_t block = 0;           // for fp8_blocks: from 1 to kMaxHeadSize
  int32_t heads_per_scale = 1;  // above 1 for a q that has a factor for each KV head
};

// An optional strided vector of int32 or int64, on the problem's device.
struct Integers {
  const void* data = nullptr;
  int64_t stride = 0;
  bool wide = false;

  RAPT_SHARED explicit operator bool() const { return data != nullptr; }
  RAPT_SHARED int64_t operator[](int64_t index) const { return at_offset(index * stride); }
  RAPT_SHARED int64_t at_offset(int64_t offset) const {
    return wide ? static_cast<const int64_t*>(data)[offset]
                : static_cast<const int32_t*>(data)[offset];
  }
};

// Optional values of any float type, one for each sequence and query head.
struct HeadValues {
  const void* data = nullptr;
  int64_t sequence_stride = 0;
  int64_t head_stride = 0;
  Element element = Element::f32;

  RAPT_SHARED explicit operator bool() const { return data != nullptr; }
  template <class Real = float>
  RAPT_SHARED Real at(int64_t sequence, int64_t head) const {
    return load_real<Real>(data, element, sequence * sequence_stride + head * head_stride);
  }
};

enum class Storage : uint8_t { dense, packed, paged };

// Where the tokens of the query side, or of the key side, are.
struct Tokens {
  Storage storage = Storage::dense;
  int64_t capacity = 0;  // dense: S; packed: T; paged: the table's width times the page size
  Integers lens;
  Integers offsets;  // prefix sums, for packed storage only

  // Whether a sequence's first row is the sum of the lengths before it.
  RAPT_SHARED bool back_to_back() const { return storage == Storage::packed && !offsets; }
};

struct PageTable {
  Integers entries;  // steps along one sequence's pages
  int64_t sequence_stride = 0;
  int32_t page_size = 0;
  int32_t pool_pages = 0;  // with none, the key side's capacity is 0
};

// Indexed by (sequence, query head, query, key) as a View's four axes; broadcast axes have stride
// 0.
struct Mask : View {
  int32_t queries = kMaxTokens;
  int32_t keys = kMaxTokens;
  bool hides_beyond = false;  // otherwise a sequence that is longer than these extents is invalid

  RAPT_SHARED explicit operator bool() const { return data != nullptr; }
};

// Optional lists of the keys that queries see. One list serves `rows` queries of a sequence, and
// entry e names keys e * keys up to (e + 1) * keys. Broadcast axes have stride 0.
struct KeyLists {
  Integers entries;  // steps along one list
  int64_t sequence_stride = 0;
  int64_t head_stride = 0;  // from one KV head to the next
  int64_t list_stride = 0;
  int32_t length = 0;  // of each list. Times `keys`, it is at most kMostListedKeys.
  int32_t rows = 1;    // 1 for packed queries, whose lists lie by row
  int32_t keys = 1;

  RAPT_SHARED explicit operator bool() const { return bool{entries}; }
};

inline constexpr int32_t kMostListedKeys = 1 << 30;

// An optional range of keys for each query. Broadcast axes have stride 0.
struct KeyRanges {
  Integers bounds;  // steps from a range's begin to its end
  int64_t sequence_stride = 0;
  int64_t query_stride = 0;

  RAPT_SHARED explicit operator bool() const { return bool{bounds}; }
};

// Offsets are clamped to half of this, so that no sum of positions overflows.
inline constexpr int64_t kOpenWindow = int64_t{1} << 61;

inline constexpr int32_t kMaxHeadSize = 1024;

template <class Real>
RAPT_SHARED bool folds_into_exp2(Real scale) {
  return scale > Real{0x1p-60} && scale < Real{0x1p30};
}

// Where two launches share a step, each serves the sequences with so many queries.
struct QueryCounts {
  int32_t least = 0;
  int32_t most = kMaxTokens;

  RAPT_SHARED bool contains(int32_t queries) const { return least <= queries && queries <= most; }
};

struct Problem {
  int32_t batch = 0;
  int32_t q_heads = 0;
  int32_t kv_heads = 0;
  int32_t qk_dim = 0;
  int32_t v_dim = 0;

  Operand q, k, v;
  Operand out;  // a quantised one has per_head scales to read, or blocks of a row to write
  View lse;     // optional; float64 for float64 inputs, else float32

  Tokens queries, keys;
  Integers kv_starts;
  PageTable pages;

  // Query i sees keys from p - left to p + right, where p = i + its offset. Causal is right = 0.
  int64_t left = kOpenWindow;
  int64_t right = kOpenWindow;
  Integers q_offsets;  // else q_offset
  int64_t q_offset = 0;
  int64_t least_q_offset = INT64_MIN;  // what `q_offsets` may hold
  int64_t most_q_offset = INT64_MAX;
  bool bottom_right = true;  // the offset is the key count less the query count, and neither above

  double scale = 1;
  double softcap = 0;
  Mask mask;
  HeadValues alibi_slopes;
  HeadValues sinks;

  int32_t num_splits = 0;  // 0 chooses from the lengths
  bool batch_invariant = false;

  // Whether the packed rows of no sequence get zeros in `out`, and -inf in `lse`.
  bool fills_out = false;
  bool fills_lse = false;

  QueryCounts served;  // any other sequence has no rows

  // Latent and sparse attention, last so that other calls touch fewer cache lines.
  KeyRanges ranges;
  KeyLists lists;
  Operand qv;  // optional, with v's head size: qv.v is added to each dot product

  // No caller can set this. Tests do, to see each kernel decline a feature that it has not
  // declared.
  bool has_made_up_feature = false;

  RAPT_SHARED int32_t group() const { return q_heads / kv_heads; }

  RAPT_SHARED bool has_qv() const { return qv.data != nullptr; }

  RAPT_SHARED bool fills_unowned_rows() const { return fills_out || fills_lse; }

  // An upper bound on the query tokens of the whole batch.
  RAPT_SHARED int64_t query_capacity() const {
    return queries.storage == Storage::packed ? queries.capacity : queries.capacity * batch;
  }
};

RAPT_SHARED bool starts_alike(const View& a, const View& b) {
  return a.data == b.data && a.element == b.element && a.outer_stride == b.outer_stride &&
         a.head_stride == b.head_stride && a.token_stride == b.token_stride &&
         a.dim_stride == b.dim_stride;
}

// Whether v is a view of k's first columns, as in latent attention, so that one read serves both.
RAPT_SHARED bool has_v_inside_k(const Problem& problem) {
  const Operand& k = problem.k;
  const Operand& v = problem.v;
  return problem.v_dim <= problem.qk_dim && starts_alike(k, v) && k.scaling == v.scaling &&
         k.block == v.block && starts_alike(k.scales, v.scales);
}

}  // namespace rapt::core
