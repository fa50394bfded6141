#include <vector>

#include "functions.hpp"
#include "quantized.hpp"
#include "runner.hpp"
#include "scalars.hpp"

namespace rapt::python {
namespace {

// The lists are the caller's own copies, of one length above 0.
nb::tuple merge(const nb::list& outs, const nb::list& lses, nb::handle layout, nb::handle out) {
  Tensors tensors("outs[0]", outs[0]);
  std::vector<rapt_tensor> out_parts{tensors.leader()};
  std::vector<rapt_tensor> lse_parts;
  for (size_t index = 0; index < outs.size(); ++index) {
    if (index > 0) out_parts.push_back(tensors.read("a member of outs", outs[index]));
    lse_parts.push_back(tensors.read("a member of lses", lses[index]));
  }

  rapt_merge_args args{};
  args.size = sizeof args;
  args.parts = out_parts.size();
  args.outs = out_parts.data();
  args.lses = lse_parts.data();
  const rapt_layout order = read_layout(layout);
  args.layout = order;

  // Where the first part cannot shape the results, the library says what is wrong with it.
  const rapt_tensor& first = tensors.leader();
  if (is_float(first.dtype) && is_float(lse_parts[0].dtype))
    args.lse = describe_lse(tensors, first, order, lse_parts[0].dtype);
  nb::handle lse;
  if (args.lse.dtype != RAPT_ABSENT) {
    if (out.is_none()) {
      args.out = tensors.describe({first.shape, static_cast<size_t>(first.ndim)}, first.dtype);
      out = tensors.allocate("out", args.out);
    } else {
      read_out(tensors, out, args);
    }
    lse = tensors.allocate("lse", args.lse);
  }
  Runner(tensors).run(rapt_merge, args);
  return nb::make_tuple(out, lse);
}

struct GivenAppend {
  nb::handle k_cache, v_cache, k, v, kv_lens, layout, cu_seqlens, page_table;
};

rapt_append_args read_append(Tensors& tensors, const GivenAppend& given, nb::handle slots) {
  rapt_append_args args{};
  args.size = sizeof args;
  args.k_cache = tensors.write("k_cache", data_of(given.k_cache));
  if (!given.v_cache.is_none()) args.v_cache = tensors.write("v_cache", data_of(given.v_cache));
  args.k_scales = scales_of(tensors, "k_cache.scale", given.k_cache, args.k_cache, true);
  args.v_scales = scales_of(tensors, "v_cache.scale", given.v_cache, args.v_cache, true);
  args.k = tensors.read("k", given.k);
  args.v = tensors.read_optional("v", given.v, Lists::refused);
  args.kv_lens = tensors.read_optional("kv_lens", given.kv_lens, Lists::integers);
  args.cu_seqlens = tensors.read_optional("cu_seqlens", given.cu_seqlens, Lists::integers);
  args.page_table = tensors.read_optional("page_table", given.page_table, Lists::integers);
  args.layout = read_layout(given.layout);
  args.slots = tensors.read_optional("slots", slots, Lists::integers);
  const bool paged = !given.page_table.is_none() || !slots.is_none();
  check_axes("k_cache", given.k_cache, args.layout, paged);
  check_axes("v_cache", given.v_cache, args.layout, paged);
  args.k_must_fit = must_fit(given.k_cache);
  args.v_must_fit = must_fit(given.v_cache);
  return args;
}

void append(const nb::tuple& values) {
  struct Given {
    GivenAppend append;
    nb::handle slots;
  };
  const auto given = unpack<Given>(values);
  Tensors tensors("k_cache", data_of(given.append.k_cache));
  Runner(tensors).run(rapt_append, read_append(tensors, given.append, given.slots));
}

// An append that gives the new lengths, and the rotated q if there is one.
nb::tuple step_cache(const nb::tuple& values) {
  struct Given {
    GivenAppend append;
    nb::handle cos, sin, positions, q, cu_seqlens_q, interleaved, q_at_first_position;
  };
  const auto given = unpack<Given>(values);
  Tensors tensors("k_cache", data_of(given.append.k_cache));
  rapt_append_args args = read_append(tensors, given.append, nb::none());
  args.rotary_cos = tensors.read_optional("rotary_cos", given.cos, Lists::refused);
  args.rotary_sin = tensors.read_optional("rotary_sin", given.sin, Lists::refused);
  args.rotary_positions = tensors.read_optional("rotary_seqlens", given.positions, Lists::integers);
  args.q = tensors.read_optional("q", given.q, Lists::refused);
  args.cu_seqlens_q = tensors.read_optional("cu_seqlens_q", given.cu_seqlens_q, Lists::integers);
  args.rotary_interleaved = read_flag("rotary_interleaved", given.interleaved) ? 1 : 0;
  args.q_at_first_position = read_flag("q_at_first_position", given.q_at_first_position) ? 1 : 0;

  // Where kv_lens or q cannot shape a result, the library says what is wrong with it.
  nb::handle lens = nb::none();
  nb::handle rotated = nb::none();
  if (args.kv_lens.ndim == 1) {
    args.new_kv_lens = tensors.describe({args.kv_lens.shape, 1}, RAPT_INT32);
    lens = tensors.allocate("new_kv_lens", args.new_kv_lens);
  }
  const bool has_8_bits = args.q.dtype == RAPT_FLOAT8_E4M3 || args.q.dtype == RAPT_FLOAT8_E5M2;
  if ((is_float(args.q.dtype) || has_8_bits) && args.q.ndim <= 4) {
    args.rotated_q =
        tensors.describe({args.q.shape, static_cast<size_t>(args.q.ndim)}, args.q.dtype);
    rotated = tensors.allocate("rotated_q", args.rotated_q);
  }
  Runner(tensors).run(rapt_append, args);
  return nb::make_tuple(lens, rotated);
}

}  // namespace

void define_serving(nb::module_& module) {
  module.def("merge", merge, nb::arg(), nb::arg(), nb::arg().none(), nb::arg().none());
  module.def("append", append);
  module.def("step_cache", step_cache);
}

}  // namespace rapt::python
