// MultiHeadAttention and PagedAttention.
#include "onnx.hpp"

namespace rapt::fuzz {
namespace {

rapt_tensor make_padding_mask(Trial& trial, int64_t batch, int64_t queries, int64_t keys) {
  const int64_t square = plus(keys, trial.up_to(2));
  const Numbers shape =
      trial.one_of({Numbers{batch}, Numbers{times(batch, 2)}, Numbers{plus(times(batch, 3), 2)},
                    Numbers{batch, 1}, Numbers{batch, keys}, Numbers{batch, queries, keys},
                    Numbers{batch, 1, square, square}});
  return trial.memory.integers(shape.size() == 4 && queries > keys ? Numbers{batch} : shape,
                               each_sequence(5, [&](int64_t) { return trial.up_to(keys); }));
}

}  // namespace

bool try_multi_head_attention(Trial& trial) {
  Memory& memory = trial.memory;
  const int64_t batch = trial.extent(4);
  const int64_t heads = trial.extent(4, 1);
  const int64_t queries = trial.extent(40);
  const int64_t keys = trial.extent(80);
  const int64_t dim = trial.extent(40);
  const int64_t v_dim = trial.one_in(2) ? dim : trial.extent(40);
  const rapt_dtype type = trial.float_type();
  const auto operand = [&](bool hidden, int64_t tokens, int64_t size) {
    return memory.input(type, hidden ? Numbers{batch, tokens, times(heads, size)}
                                     : Numbers{batch, heads, tokens, size});
  };

  rapt_multi_head_attention_args args{};
  const bool hidden_keys = !trial.one_in(3);
  args.query = operand(!trial.one_in(4), queries, dim);
  args.key = operand(hidden_keys, keys, dim);
  args.value = operand(hidden_keys, keys, v_dim);
  if (trial.one_in(2)) args.bias = memory.input(type, {times(heads, plus(times(dim, 2), v_dim))});
  const bool has_past = trial.one_in(2);
  const int64_t past = has_past ? trial.extent(40) : 0;
  const int64_t total = plus(past, keys);
  args.has_past_sequence_length = has_past && trial.one_in(2) ? 1 : 0;
  args.past_sequence_length = trial.integer(past);
  const int64_t held = args.has_past_sequence_length != 0 ? plus(total, trial.up_to(3)) : past;
  if (args.has_past_sequence_length != 0 && trial.one_in(2)) {
    args.past_key = args.present_key = memory.output(type, {batch, heads, held, dim});
    args.past_value = args.present_value = memory.output(type, {batch, heads, held, v_dim});
  } else if (has_past) {
    args.past_key = memory.past(type, {batch, heads, held, dim});
    args.past_value = memory.past(type, {batch, heads, held, v_dim});
  }
  if (trial.one_in(2)) args.key_padding_mask = make_padding_mask(trial, batch, queries, total);
  if (trial.one_in(3)) {
    Numbers shape = broadcast_some(trial, {batch, heads, queries});
    shape.push_back(total);
    args.attention_bias = memory.input(trial.float_type(), shape);
  }

  args.num_heads = trial.integer(heads);
  args.unidirectional = trial.integer(trial.byte() % 2);
  args.has_mask_filter_value = trial.byte() % 2;
  args.mask_filter_value = trial.one_of({-2.0, -1e4, -3.4e38});
  args.scale = trial.scale();
  args.kernel = trial.kernel();
  return try_operator(trial, args, {&args.output, &args.present_key, &args.present_value},
                      rapt_multi_head_attention_shapes, rapt_multi_head_attention_explain,
                      rapt_multi_head_attention);
}

bool try_paged_attention(Trial& trial) {
  Memory& memory = trial.memory;
  const int64_t batch = trial.up_to(4);
  const int64_t kv_heads = trial.extent(3, 1);
  const int64_t heads = times(kv_heads, trial.extent(4, 1));
  const rapt_dtype type = trial.float_type();
  const OnnxCache cache(trial, type, trial.extent(40));
  const int64_t dim = cache.dim;
  const int64_t page = trial.extent(20, 1);
  const int64_t width = trial.extent(4, 1);
  const int64_t pool = trial.extent(12, 1);
  const int64_t capacity = times(page, width);
  const Numbers counts =
      each_sequence(batch, [&](int64_t) { return trial.up_to(std::min<int64_t>(capacity, 20)); });
  const Numbers sums = prefix_sums(counts);
  const int64_t tokens = plus(sums.back(), batch > 0 ? trial.up_to(1) : 0);
  const auto below = [&](int64_t limit, int64_t least) {
    return each_sequence(
        5, [&](int64_t) { return plus(trial.up_to(plus(limit, -1 - least)), least); });
  };

  rapt_paged_attention_args args{};
  const bool latent = trial.one_in(4);
  if (!latent && trial.one_in(3)) {
    args.query = memory.input(type, {tokens, times(plus(heads, times(kv_heads, 2)), dim)});
  } else {
    args.query = memory.input(type, {tokens, times(heads, dim)});
    args.key = memory.input(type, {tokens, times(kv_heads, dim)});
    if (!latent) args.value = memory.input(type, {tokens, times(kv_heads, dim)});
  }
  args.key_cache = memory.output(cache.dtype, {pool, page, kv_heads, cache.stored_dim});
  if (!latent)
    args.value_cache = memory.output(cache.dtype, {pool, page, kv_heads, cache.stored_dim});
  cache.add_scales_and_norms(trial, args, kv_heads, latent);
  args.cumulative_sequence_length = memory.integers({batch + 1}, sums);
  args.past_seqlens = memory.integers({batch}, each_sequence(batch, [&](int64_t index) {
                                        return trial.up_to(plus(capacity, -counts[index]));
                                      }));
  args.block_table = memory.integers({batch, width}, below(pool, 0));
  if (trial.one_in(3)) args.slot_mapping = memory.integers({tokens}, below(times(pool, page), -1));
  if (trial.one_in(3)) args.head_sink = memory.input(trial.float_type(), {heads});
  args.do_rotary = trial.integer(dim >= 2 && trial.one_in(2) ? 1 : 0);
  if (args.do_rotary != 0) {
    const int64_t pairs = dim / 2 - trial.up_to(dim / 2 - 1);
    args.cos_cache = memory.input(type, {capacity, pairs});
    args.sin_cache = memory.input(type, {capacity, pairs});
    args.rotary_offset = trial.integer(trial.up_to(plus(dim, -times(pairs, 2))));
  }

  args.num_heads = trial.integer(heads);
  args.kv_num_heads = trial.integer(kv_heads);
  args.latent = latent ? 1 : 0;

  args.bidirectional = trial.integer(trial.one_in(4) ? 1 : 0);
  args.local_window_size = trial.integer(trial.count(20));
  args.rotary_interleaved = trial.integer(trial.byte() % 2);
  args.scale = trial.scale();
  args.v_head_size = trial.integer(latent && args.scale != 0 ? trial.up_to(dim) : 0);
  args.softcap = trial.softcap();
  args.kernel = trial.kernel();
  return try_operator(trial, args, {&args.output}, rapt_paged_attention_shapes,
                      rapt_paged_attention_explain, rapt_paged_attention);
}

}  // namespace rapt::fuzz
