// rapt_attention and rapt_explain.
#include "api/validate/attention_call.hpp"
#include "api/validate/sizes.hpp"
#include "cpu/schedule/plan.hpp"
#include "trial.hpp"

namespace rapt::fuzz {
namespace {

class AttentionMaker {
 public:
  explicit AttentionMaker(Trial& trial) : trial_(trial), memory_(trial.memory) {
    make_queries();
    paged_ ? make_pages() : make_keys();
    make_positions();
    make_scores();
    if (trial.one_in(4)) make_lists();
    if (trial.one_in(5)) make_ranges();
    const int64_t rows = packed() ? times(batch_, queries_) : queries_;
    args.out = trial.result(trial.one_in(4) ? trial.float_type() : type_,
                            laid_out(layout_, batch_, heads_, rows, v_dim_), batch_, heads_,
                            args.out_scales);
    if (trial.one_in(2))
      args.lse = memory_.output(type_ == RAPT_FLOAT64 ? RAPT_FLOAT64 : RAPT_FLOAT32,
                                packed() ? Numbers{heads_, rows} : Numbers{batch_, heads_, rows});
    args.layout = trial.small_integer(layout_);
    args.num_splits = trial.integer(trial.one_in(2) ? trial.count(5) : 0);
    args.batch_invariant = trial.one_in(4) ? 1 : 0;
    args.fill = trial.integer(trial.up_to(RAPT_FILL_OUT | RAPT_FILL_LSE));
    args.kernel = trial.kernel();
  }

  rapt_attention_args args{};

 private:
  [[nodiscard]] bool packed() const { return layout_ == RAPT_THD; }

  // `token_axis` is that along which blocks may run too, counted from the last.
  rapt_tensor operand(const Numbers& shape, int64_t heads, rapt_scales& scales, bool quantized,
                      int32_t token_axis = 0) {
    if (!quantized) return memory_.input(type_, shape);
    scales = far_ || trial_.one_in(2)
                 ? trial_.head_scales(batch_, heads)
                 : trial_.block_scales(shape, trial_.one_in(2) ? token_axis : 0);
    return memory_.input(trial_.float8_type(), shape);
  }

  void make_lengths(rapt_tensor& lens, rapt_tensor& sums, int64_t most) {
    const Numbers lengths = each_sequence(batch_, [&](int64_t) { return trial_.up_to(most); });
    const bool has_lens = trial_.one_in(2);
    if (has_lens) lens = memory_.integers({batch_}, lengths);
    if (!packed() || (has_lens && trial_.one_in(2))) return;
    sums = memory_.integers({plus(batch_, 1)},
                            prefix_sums(has_lens ? Numbers(lengths.size(), most) : lengths));
  }

  void make_queries() {
    const bool quantized = type_ != RAPT_FLOAT64 && trial_.one_in(6);
    const int64_t rows = packed() ? times(batch_, queries_) : queries_;
    args.q = operand(laid_out(layout_, batch_, heads_, rows, dim_),
                     trial_.one_in(2) ? heads_ : kv_heads_, args.q_scales, quantized);
    if (trial_.one_in(5))
      args.qv = operand(laid_out(layout_, batch_, heads_, rows, v_dim_), heads_, args.qv_scales,
                        trial_.one_in(6));
    make_lengths(args.q_lens, args.cu_seqlens_q, queries_);
  }

  void make_cache(int64_t layout, int64_t outer, int64_t tokens) {
    args.k = operand(laid_out(layout, outer, kv_heads_, tokens, dim_), kv_heads_, args.k_scales,
                     trial_.one_in(4));
    // Decided before a v is made, since every tensor that is made counts as part of the call.
    if (v_dim_ == dim_ && !far_ && trial_.one_in(4)) {
      args.v = args.k;
      args.v_scales = args.k_scales;
      return;
    }
    args.v = operand(laid_out(layout, outer, kv_heads_, tokens, v_dim_), kv_heads_, args.v_scales,
                     trial_.one_in(4), layout == RAPT_BHSD ? 1 : 2);
  }

  void make_far_lengths() {
    args.kv_lens = memory_.integers(
        {batch_}, each_sequence(batch_, [&](int64_t) { return keys_ - trial_.up_to(3); }));
  }

  void make_keys() {
    make_cache(layout_, batch_, far_ ? 1 : packed() ? times(batch_, keys_) : keys_);
    if (!far_) return make_lengths(args.kv_lens, args.cu_seqlens_kv, keys_);
    const int32_t token_axis = packed() ? 0 : layout_ == RAPT_BHSD ? 2 : 1;
    for (rapt_tensor* cache : {&args.k, &args.v})
      memory_.stretch(*cache, token_axis, packed() ? batch_ * keys_ : keys_);
    if (packed() || trial_.one_in(2)) make_far_lengths();
  }

  void make_pages() {
    const int64_t pages = trial_.extent(4, 1);
    const int64_t page_size = trial_.extent(40, 1);
    const int64_t width = page_size > 0 ? plus(keys_ / page_size, 1) : 1;
    make_cache(layout_ == RAPT_BHSD ? RAPT_BHSD : RAPT_BSHD, pages, page_size);
    // The entries repeat, so with one for each column every sequence has the same pages.
    const int64_t period = trial_.one_in(2) ? std::clamp<int64_t>(width, 1, 64) : 7;
    args.page_table = memory_.integers(
        {batch_, far_ ? 1 : width},
        each_sequence(period, [&](int64_t) { return trial_.up_to(plus(pages, -1)); }));
    if (!far_ && trial_.one_in(2)) make_shared_prefix();
    if (far_) {
      memory_.stretch(args.page_table, 1, std::min<int64_t>(width, INT32_MAX));
      return make_far_lengths();
    }
    args.kv_lens = memory_.integers(
        {batch_}, each_sequence(batch_, [&](int64_t) { return trial_.up_to(keys_); }));
  }

  void make_shared_prefix() {
    const int64_t keys = trial_.one_in(8) ? INT32_MAX : trial_.up_to(keys_);
    if (trial_.one_in(2))
      args.shared_prefix = trial_.integer(keys);
    else
      args.shared_prefix_tensor = memory_.integers(Numbers(trial_.up_to(2), 1), {keys});
  }

  void make_positions() {
    const auto side = [&] { return trial_.integer(trial_.one_in(3) ? -1 : trial_.count(150)); };
    const auto offset = [&](int64_t) {
      return trial_.one_in(8) ? trial_.edge() : plus(far_ ? keys_ : 0, trial_.up_to(200) - 60);
    };
    args.causal = trial_.small_integer(trial_.byte() % 2);
    if (trial_.one_in(3)) {
      args.has_window = 1;
      args.window_left = side();
      args.window_right = side();
    }
    if (far_ || trial_.one_in(6))
      args.kv_starts =
          memory_.integers({batch_}, each_sequence(batch_, [&](int64_t) {
                             return far_ ? keys_ - trial_.up_to(300) : trial_.up_to(keys_);
                           }));
    args.has_q_offset = trial_.one_in(4) ? 1 : 0;
    args.q_offset = offset(0);
    if ((args.has_q_offset == 0 && trial_.one_in(4)) || trial_.breaks_contract())
      args.q_offsets = memory_.integers(trial_.one_in(4) ? Numbers{} : Numbers{batch_},
                                        each_sequence(8, offset));
    // Beside such a window, a tensor of offsets has a limit.
    if (args.q_offsets.dtype == RAPT_INT64 &&
        std::max(args.window_left, args.window_right) > int64_t{1} << 59)
      trial_.doubt();
  }

  void make_scores() {
    args.has_scale = trial_.byte() % 2;
    args.scale = trial_.scale();
    args.softcap = trial_.softcap();
    if (trial_.one_in(5))
      args.alibi_slopes = memory_.input(trial_.float_type(),
                                        trial_.one_of({Numbers{heads_}, Numbers{batch_, heads_}}));
    // With ALiBi, an LSE limits the offset.
    const bool is_far = args.q_offset > int64_t{1} << 60 || args.q_offset < -(int64_t{1} << 60);
    if (args.alibi_slopes.dtype != RAPT_ABSENT && (is_far || args.q_offsets.dtype == RAPT_INT64))
      trial_.doubt();
    if (trial_.one_in(5)) args.sinks = memory_.input(trial_.float_type(), {heads_});
    if (!trial_.one_in(3)) return;
    Numbers shape{batch_, heads_, queries_, far_ ? 1 : keys_};
    for (int64_t& extent : shape) extent = trial_.one_in(2) ? 1 : extent;
    shape.erase(shape.begin(), shape.begin() + (trial_.one_in(3) ? trial_.up_to(4) : 0));
    args.mask = memory_.input(trial_.one_in(3) ? RAPT_BOOL : trial_.float_type(), shape);
  }

  // Leaves out or shortens some axes but the last.
  Numbers broadcast(Numbers shape) {
    for (size_t axis = 0; axis + 1 < shape.size(); ++axis)
      shape[axis] = trial_.one_in(3) ? 1 : shape[axis];
    shape.erase(shape.begin(),
                shape.begin() + (trial_.one_in(3) ? trial_.up_to(std::ssize(shape) - 1) : 0));
    return shape;
  }

  // Of blocks of `width` keys. Any value at all is legal.
  Numbers key_numbers(int64_t width) {
    return each_sequence(13, [&](int64_t) {
      if (trial_.one_in(6)) return trial_.edge();
      return plus(far_ ? keys_ - trial_.up_to(300) : trial_.up_to(keys_), 1) / width - 1;
    });
  }

  void make_lists() {
    const int64_t rows = packed() || trial_.one_in(2) ? 1 : std::max<int64_t>(trial_.count(80), 1);
    const int64_t most_width = far_ ? trial_.up_to(200) : trial_.count(200);
    const int64_t width = trial_.one_in(2) ? 1 : std::max<int64_t>(most_width, 1);
    const int64_t length = trial_.extent(width == 1 ? 200 : 6);
    const int64_t lists = core::ceil_div(queries_, rows);
    const Numbers shape = packed() ? Numbers{kv_heads_, times(batch_, queries_), length}
                                   : Numbers{batch_, kv_heads_, lists, length};
    args.indices = memory_.integers(broadcast(shape), key_numbers(width));
    args.index_rows = trial_.integer(rows);
    args.index_keys = trial_.integer(width);
  }

  void make_ranges() {
    const Numbers shape =
        packed() ? Numbers{times(batch_, queries_), 2} : Numbers{batch_, queries_, 2};
    args.key_ranges = memory_.integers(broadcast(shape), key_numbers(1));
  }

  Trial& trial_;
  Memory& memory_;
  const int64_t layout_ = trial_.up_to(RAPT_THD);
  const rapt_dtype type_ = trial_.float_type();
  const bool paged_ = trial_.one_in(4);
  // The last few of nearly 2^31 keys, which all share one row.
  const bool far_ = trial_.temper() == Trial::Temper::lawful && trial_.one_in(12);
  const int64_t batch_ = trial_.extent(5);
  const int64_t kv_heads_ = trial_.extent(4);
  const int64_t heads_ = times(kv_heads_, trial_.extent(9));
  const int64_t queries_ = trial_.extent(70);
  const int64_t keys_ = far_ ? INT32_MAX - trial_.up_to(130) : trial_.extent(600);
  const int64_t dim_ = trial_.extent(trial_.one_in(16) ? 1024 : 72);
  const int64_t v_dim_ = trial_.one_in(2) ? dim_ : trial_.extent(72);
};

// A call that is too large to run still has its schedules and their sizes worked out.
void plan_as_each_device_would(const rapt_attention_args& args, Trial& trial) {
  const api::AttentionCall call(args);
  const core::Problem& problem = call.problem();
  if (!api::has_rows(problem)) return;
  const core::Tiling tiling = core::make_tiling(problem, trial.one_of({16, 128}), 16);
  const core::Machine gpu{.workers = 2048, .cache_bytes = 1 << 24};
  int64_t partials = core::most_partials(problem, tiling, gpu.workers);
  if (core::kEqualLengths.serves(problem)) {
    partials = core::plan_uniform(problem, tiling, gpu).counts(tiling).partials;
  }
  if (core::kEqualLengths.serves(problem) && !problem.ranges) {  // which the CPU's plan reads
    const cpu::Phase phase = trial.one_of({cpu::Phase::prefill, cpu::Phase::decode});
    const cpu::Plan plan = cpu::make_plan(problem, cpu::kPortableFloat, phase, 64);
    require(plan.work(plan.tasks() - 1).sequence.index < problem.batch, "work is in range");
  }
  require(partials * (problem.v_dim + 4) * int64_t{sizeof(double)} >= 0, "sizes do not wrap");
}

}  // namespace

bool try_attention(Trial& trial) {
  const rapt_attention_args args = AttentionMaker(trial).args;
  const rapt_attention_args* given = trial.sized(args);
  rapt_explanation* explanation = trial.sized(rapt_explanation{});
  const rapt_context* context = trial.context();
  const bool explained = trial.ask([&] {
    return context == nullptr ? rapt_explain(given, explanation)
                              : rapt_explain_in(given, context, explanation);
  });
  if (explained && given->size >= sizeof args) plan_as_each_device_would(args, trial);
  if (!trial.run([&] { return rapt_attention(given, context); })) return false;
  trial.check_attended(args.out);
  return true;
}

}  // namespace rapt::fuzz
