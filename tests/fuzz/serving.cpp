// rapt_merge and rapt_append.
#include "trial.hpp"

namespace rapt::fuzz {
namespace {

class AppendMaker {
 public:
  explicit AppendMaker(Trial& trial) : trial_(trial), memory_(trial.memory) {
    const bool steps = (!at_slots_ || trial.breaks_contract()) && trial.one_in(2);
    const bool rotates = steps && dim_ >= 2 && trial.one_in(2);
    if (rotates && trial.one_in(4)) type_ = trial.float8_type();
    const int64_t layout = packed_ ? RAPT_THD : layout_;
    const int64_t rows = packed_ ? times(batch_, tokens_) : tokens_;
    args.k = memory_.input(type_, laid_out(layout, batch_, heads_, rows, dim_));
    latent_ = (!steps || trial.breaks_contract()) && trial.one_in(8);
    if (!latent_) args.v = memory_.input(type_, laid_out(layout, batch_, heads_, rows, v_dim_));
    if (!at_slots_ || trial.breaks_contract()) {
      if (packed_) args.cu_seqlens = make_prefix_sums();
      args.kv_lens = make_lengths();
    }
    if (rotates) make_rotation();
    if (steps && trial.one_in(2)) args.new_kv_lens = memory_.output(RAPT_INT32, {batch_});
    make_caches(!steps || trial.breaks_contract());
    args.layout = trial.integer(layout_);
  }

  rapt_append_args args{};

 private:
  rapt_tensor make_lengths() {
    return memory_.integers({batch_},
                            each_sequence(batch_, [&](int64_t) { return trial_.up_to(held_); }));
  }

  rapt_tensor make_prefix_sums() {
    const Numbers lengths = each_sequence(batch_, [&](int64_t) { return trial_.up_to(tokens_); });
    return memory_.integers({plus(batch_, 1)}, prefix_sums(lengths));
  }

  void make_rotation() {
    const Numbers table{plus(capacity_, 1), dim_ / 2 - trial_.up_to(dim_ / 2 - 1)};
    args.rotary_cos = memory_.input(type_, table);
    args.rotary_sin = memory_.input(type_, table);
    if (trial_.one_in(2)) args.rotary_positions = make_lengths();
    args.rotary_interleaved = trial_.byte() % 2;
    args.q_at_first_position = trial_.byte() % 2;
    if (!trial_.one_in(2)) return;
    const int64_t heads = trial_.extent(6);
    Numbers shape = laid_out(cache_layout_, batch_, heads, tokens_, dim_);
    if (trial_.one_in(2)) {
      shape = {times(batch_, tokens_), heads, dim_};
      args.cu_seqlens_q = make_prefix_sums();
    }
    args.q = memory_.input(type_, shape);
    args.rotated_q = memory_.output(type_, shape);
  }

  void make_caches(bool may_be_quantized) {
    args.k_must_fit = trial_.one_in(4) ? 1 : 0;
    args.v_must_fit = trial_.one_in(4) ? 1 : 0;
    int64_t outer = batch_;
    int64_t tokens = capacity_;
    if (at_slots_) {
      outer = trial_.extent(6, 1);
      tokens = trial_.extent(20, 1);
      args.slots = memory_.integers({times(batch_, tokens_)}, each_sequence(7, [&](int64_t) {
                                      return plus(trial_.up_to(times(outer, tokens)), -1);
                                    }));
    } else if (trial_.one_in(2)) {
      outer = trial_.extent(6, 1);
      tokens = trial_.extent(20, 1);
      args.page_table = memory_.integers(
          {batch_, tokens > 0 ? plus(capacity_ / tokens, 1) : 1},
          each_sequence(7, [&](int64_t) { return trial_.up_to(plus(outer, -1)); }));
    }
    const auto cache = [&](int64_t dim, rapt_scales& scales) {
      const Numbers shape = laid_out(cache_layout_, outer, heads_, tokens, dim);
      if (!may_be_quantized || !trial_.one_in(2)) return memory_.output(type_, shape);
      scales = trial_.one_in(2) ? trial_.head_scales(at_slots_ ? 1 : batch_, heads_)
                                : trial_.block_scales(shape, 0, true);
      return memory_.output(trial_.float8_type(), shape);
    };
    args.k_cache = cache(dim_, args.k_scales);
    if (!latent_) args.v_cache = cache(v_dim_, args.v_scales);
    // A value may then be too large for the cache's scale.
    if ((args.k_must_fit != 0 && args.k_scales.format != RAPT_UNSCALED) ||
        (args.v_must_fit != 0 && args.v_scales.format != RAPT_UNSCALED))
      trial_.doubt();
  }

  Trial& trial_;
  Memory& memory_;
  const int64_t layout_ = trial_.up_to(RAPT_THD);
  const int64_t cache_layout_ = layout_ == RAPT_BHSD ? RAPT_BHSD : RAPT_BSHD;
  const bool at_slots_ = trial_.one_in(4);
  const bool packed_ = at_slots_ || layout_ == RAPT_THD || trial_.one_in(4);
  bool latent_ = false;
  rapt_dtype type_ = trial_.float_type();
  const int64_t batch_ = trial_.extent(5);
  const int64_t heads_ = trial_.extent(4);
  const int64_t tokens_ = trial_.extent(20);
  const int64_t held_ = trial_.extent(40);
  const int64_t capacity_ = plus(held_, tokens_);
  const int64_t dim_ = trial_.extent(72);
  const int64_t v_dim_ = trial_.one_in(2) ? dim_ : trial_.extent(72);
};

}  // namespace

bool try_append(Trial& trial) {
  const rapt_append_args* given = trial.sized(AppendMaker(trial).args);
  const rapt_context* context = trial.context();
  return trial.run([&] { return rapt_append(given, context); });
}

bool try_merge(Trial& trial) {
  const auto any_parts = static_cast<size_t>(trial.edge());
  require(any_parts <= 16 || rapt_merge_workspace_bytes(any_parts) >= any_parts,
          "sizes do not wrap");

  Memory& memory = trial.memory;
  const int64_t layout = trial.up_to(RAPT_THD);
  const int64_t batch = trial.extent(4);
  const int64_t heads = trial.extent(4);
  const int64_t tokens = trial.extent(20);
  const Numbers shape = laid_out(layout, batch, heads, tokens, trial.extent(300));
  const Numbers rows = layout == RAPT_THD ? Numbers{heads, tokens} : Numbers{batch, heads, tokens};
  const rapt_dtype type = trial.float_type();
  const rapt_dtype lse_type = trial.one_of({+RAPT_FLOAT32, +RAPT_FLOAT64});

  rapt_merge_args args{};
  args.parts = trial.one_of({2, 1, 3, 17});
  auto* outs = static_cast<rapt_tensor*>(memory.plain(args.parts * sizeof(rapt_tensor)));
  auto* lses = static_cast<rapt_tensor*>(memory.plain(args.parts * sizeof(rapt_tensor)));
  for (size_t part = 0; part < args.parts; ++part) {
    outs[part] = memory.input(type, shape);
    lses[part] = memory.input(lse_type, rows);
  }
  args.outs = trial.breaks_contract() ? nullptr : outs;
  args.lses = trial.breaks_contract() ? nullptr : lses;
  if (trial.breaks_contract()) args.parts = trial.one_of<size_t>({0, size_t{1} << 31, SIZE_MAX});
  args.out = trial.result(type, shape, layout == RAPT_THD ? 1 : batch, heads, args.out_scales);
  args.lse = memory.output(lse_type, rows);
  args.layout = trial.integer(layout);
  const rapt_merge_args* given = trial.sized(args);
  const rapt_context* context = trial.context();
  if (!trial.run([&] { return rapt_merge(given, context); })) return false;
  trial.check_attended(args.out);
  return true;
}

}  // namespace rapt::fuzz
