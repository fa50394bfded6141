// Attention and GroupQueryAttention.
#include "onnx.hpp"

namespace rapt::fuzz {
namespace {

rapt_tensor make_onnx_mask(Trial& trial, const Numbers& queries, int64_t keys) {
  Numbers shape = broadcast_some(trial, queries);
  shape.push_back(trial.one_in(3) ? trial.up_to(keys) : keys);
  shape.erase(shape.begin(), shape.begin() + (trial.one_in(3) ? trial.up_to(4) : 0));
  const rapt_dtype integer = trial.one_of({0x000, 0x100}) + trial.one_of({8, 16, 32, 64});
  return trial.memory.input(trial.one_of({+RAPT_BOOL, trial.float_type(), integer}), shape);
}

}  // namespace

bool try_onnx_attention(Trial& trial) {
  Memory& memory = trial.memory;
  const int64_t batch = trial.extent(4);
  const bool hidden = trial.one_in(2);
  const int64_t kv_heads = trial.extent(3, hidden ? 1 : 0);
  const int64_t heads = times(kv_heads, trial.extent(4, hidden ? 1 : 0));
  const int64_t queries = trial.extent(40);
  const int64_t keys = trial.extent(150);
  const int64_t dim = trial.extent(40);
  const int64_t v_dim = trial.one_in(2) ? dim : trial.extent(40);
  const rapt_dtype type = trial.float_type();
  const rapt_dtype v_type = trial.one_in(4) ? trial.float_type() : type;
  const auto operand = [&](rapt_dtype dtype, int64_t count, int64_t tokens, int64_t size) {
    return memory.input(dtype, hidden ? Numbers{batch, tokens, times(count, size)}
                                      : Numbers{batch, count, tokens, size});
  };

  rapt_onnx_attention_args args{};
  args.q = operand(type, heads, queries, dim);
  args.k = operand(type, kv_heads, keys, dim);
  args.v = operand(v_type, kv_heads, keys, v_dim);
  const bool has_past = trial.one_in(3);
  const int64_t past = has_past ? trial.extent(40) : 0;
  if (has_past) {
    args.past_key = memory.input(type, {batch, kv_heads, past, dim});
    args.past_value = memory.input(v_type, {batch, kv_heads, past, v_dim});
  }
  if ((!has_past && trial.one_in(2)) || trial.breaks_contract())
    args.nonpad_kv_seqlen =
        memory.integers({batch}, each_sequence(batch, [&](int64_t) { return trial.up_to(keys); }));
  if (trial.one_in(2))
    args.attn_mask = make_onnx_mask(trial, {batch, heads, queries}, plus(past, keys));

  const bool counts_heads = hidden || trial.one_in(2);
  args.q_num_heads = trial.integer(counts_heads ? heads : 0);
  args.kv_num_heads = trial.integer(counts_heads ? kv_heads : 0);
  args.is_causal = trial.integer(trial.byte() % 2);
  args.qk_matmul_output_mode = trial.integer(trial.up_to(3));
  args.softmax_precision = trial.integer(trial.one_of({0, 1, 10, 11, 16}));
  args.has_scale = trial.byte() % 2;
  args.scale = trial.scale();
  args.softcap = trial.softcap();
  args.has_window = trial.one_in(3) ? 1 : 0;
  args.left_window_size = trial.integer(trial.one_in(3) ? -1 : trial.count(20));
  args.right_window_size = trial.integer(trial.one_in(3) ? -1 : trial.count(20));
  args.kernel = trial.kernel();
  return try_operator(trial, args,
                      {&args.y, &args.present_key, &args.present_value, &args.qk_matmul_output},
                      rapt_onnx_attention_shapes, rapt_onnx_attention_explain, rapt_onnx_attention);
}

bool try_group_query_attention(Trial& trial) {
  Memory& memory = trial.memory;
  const int64_t batch = trial.extent(4);
  const int64_t kv_heads = trial.extent(3, 1);
  const int64_t heads = times(kv_heads, trial.extent(4, 1));
  const int64_t tokens = trial.extent(40);
  const rapt_dtype type = trial.float_type();
  const OnnxCache cache(trial, type, trial.extent(40));
  const int64_t dim = cache.dim;
  const bool has_past = tokens == 0 || cache.quantized || trial.one_in(2);
  const int64_t past = has_past ? trial.extent(150, 1) : 0;
  const int64_t total = plus(past, tokens);
  const bool in_place = has_past && trial.one_in(2);
  const bool shares_cache = in_place && trial.one_in(4);

  rapt_group_query_attention_args args{};
  if (!shares_cache && trial.one_in(3)) {
    args.query = memory.input(type, {batch, tokens, times(plus(heads, times(kv_heads, 2)), dim)});
  } else {
    args.query = memory.input(type, {batch, tokens, times(heads, dim)});
    for (rapt_tensor* fresh : {&args.key, &args.value})
      *fresh = memory.input(type, {batch, shares_cache ? 0 : tokens, times(kv_heads, dim)});
  }
  const Numbers last_keys = each_sequence(batch, [&](int64_t) {
    return plus(plus(total, -1), trial.one_in(2) ? -trial.up_to(plus(total, -1)) : 0);
  });
  args.seqlens_k = memory.integers(
      trial.one_of({Numbers{batch}, Numbers{batch, 1}, Numbers{1, batch}}), last_keys);
  if (in_place && trial.one_in(3))
    args.query_seqlens =
        memory.integers({batch}, each_sequence(batch, [&](int64_t index) {
                          return trial.up_to(std::min(tokens, plus(last_keys[index], 1)));
                        }));
  args.do_rotary = trial.integer(dim >= 2 && trial.one_in(2) ? 1 : 0);
  if (args.do_rotary != 0 || trial.breaks_contract()) {
    const Numbers table{total, dim / 2 - trial.up_to(dim / 2 - 1)};
    args.cos_cache = memory.input(type, table);
    args.sin_cache = memory.input(type, table);
    if (trial.one_in(2))
      args.position_ids = memory.integers(
          {batch, tokens}, each_sequence(5, [&](int64_t) { return trial.up_to(plus(past, -1)); }));
  }
  if (trial.one_in(3)) {
    Numbers shape = broadcast_some(trial, {batch, heads, tokens});
    shape.push_back(total);
    args.attention_bias = memory.input(trial.float_type(), shape);
  }
  if (trial.one_in(3)) args.head_sink = memory.input(trial.float_type(), {heads});
  cache.add_scales_and_norms(trial, args, kv_heads);
  if (in_place) {
    args.past_key = args.present_key =
        memory.output(cache.dtype, {batch, kv_heads, total, cache.stored_dim});
    args.past_value = args.present_value =
        memory.output(cache.dtype, {batch, kv_heads, total, cache.stored_dim});
  } else if (has_past) {
    args.past_key = memory.past(cache.dtype, {batch, kv_heads, past, cache.stored_dim});
    args.past_value = memory.past(cache.dtype, {batch, kv_heads, past, cache.stored_dim});
  }

  args.total_sequence_length = trial.integer(total);
  args.num_heads = trial.integer(heads);
  args.kv_num_heads = trial.integer(kv_heads);
  args.bidirectional = trial.integer(trial.one_in(4) ? 1 : 0);
  args.local_window_size = trial.integer(args.bidirectional == 0 ? trial.count(20) : -1);
  args.rotary_interleaved = trial.integer(trial.byte() % 2);
  args.smooth_softmax = trial.integer(trial.byte() % 2);
  args.scale = trial.scale();
  args.softcap = trial.softcap();
  args.kernel = trial.kernel();
  return try_operator(trial, args, {&args.output, &args.present_key, &args.present_value},
                      rapt_group_query_attention_shapes, rapt_group_query_attention_explain,
                      rapt_group_query_attention);
}

}  // namespace rapt::fuzz
