// The instructions that the model carries out: tcgen05, TMA, barriers and fences.
#include <utility>

#include "tcgen05/interpreter/machine.hpp"
#include "tcgen05/interpreter/tensor_map.hpp"
#include "tcgen05/model/model.hpp"

namespace interpreter {
namespace {

using namespace tcgen05_model;

// After such an instruction, other warps and the operations in flight get a turn.
template <class Function>
Handler once(const Function& function) {
  return [=](Machine& m) {
    m.then = Machine::Then::share_time;
    if (!m.is_dropped) function(m);
  };
}

template <class Function>
Handler for_each_lane(const Function& function) {
  return once([=](Machine& m) {
    m.each([&](uint32_t lane) {
      if (!m.model.failed()) function(m, lane);
    });
  });
}

uint32_t uniform_address(const Machine& m, const Argument& argument) {
  return m.uniform(argument.registers[0]) + argument.offset;
}

void take_shared(Statement& s) {
  if (s.take_one({"shared", "shared::cta", "shared::cluster"}) < 0)
    throw Error("it is known only with a shared address");
}

void take_aligned(Statement& s) {
  s.require({"sync", "aligned"});
  s.gathers = Gathers::warp;
}

Handler decode_ld_or_st(Statement& s, bool stores) {
  take_aligned(s);
  s.require({"32x32b", "b32"});
  const uint32_t columns = s.take_number("x", 0);
  const Argument place = s.arguments.at(stores ? 0 : 1);
  const std::vector<Register> values = s.arguments.at(stores ? 1 : 0).registers;
  if (values.size() != columns || columns > 128) throw Error("its vector has the wrong size");
  return once([=](Machine& m) {
    if (m.active != kAllLanes) throw Error("some lanes have exited");
    const uint32_t address = uniform_address(m, place);
    if (!stores && !ld_32x32b(m.model, address, columns)) return;
    for (uint32_t lane = 0, thread = 32 * m.model.warp; lane < 32; ++lane, ++thread)
      for (uint32_t i = 0; i < columns; ++i) {
        if (stores)
          words_to_store(m.model, thread, address)[i] = m[values[i]][lane];
        else
          m[values[i]][lane] = loaded_words(m.model, thread, address)[i];
      }
    if (stores) return st_32x32b(m.model, address, columns);
    m.warp->loads = !m.model.settings.lenient;
    for (const Register value : values) m.warp->is_loading[value] = true;
  });
}

Handler decode_mma(Statement& s) {
  const int kind = s.take_one({"kind::f16", "kind::f8f6f4", "kind::mxf8f6f4"});
  const bool scaled = kind == static_cast<int>(Kind::mxf8f6f4);
  if (scaled) s.require({"block_scale", "block32"});
  // CuTe spells out a mask of lanes to leave alone.
  const bool has_mask = !scaled && s.arguments.size() == 6;
  if (kind < 0 || s.arguments.size() != (scaled ? 7U : 5U + has_mask))
    throw Error("its kind or operands are unknown");
  return for_each_lane([=, given = s.arguments](Machine& m, uint32_t lane) {
    const auto whole = [&](size_t index) { return m[given[index].registers[0]][lane]; };
    const auto address = [&](size_t index) { return m.address_32(given[index], lane); };
    if (has_mask)
      for (const Register word : given[4].registers)
        if (static_cast<uint32_t>(m[word][lane]) != 0)
          throw Error("disabled lanes are not modelled");
    const bool a_in_tmem = given[1].is_address;
    const bool accumulate = ((whole(given.size() - 1) & 1) != 0) != given.back().is_negated;
    mma(m.model, lane,
        {static_cast<Kind>(kind), a_in_tmem, accumulate, address(0),
         a_in_tmem ? address(1) : whole(1), whole(2), address(3), scaled ? address(4) : 0,
         scaled ? address(5) : 0});
  });
}

Handler decode_tcgen05(Statement& s) {
  if (const int way = s.take_one({"ld", "st"}); way >= 0) return decode_ld_or_st(s, way == 1);
  if (s.take("fence::before_thread_sync"))
    return once([](Machine& m) { fence_before_thread_sync(m.model); });
  if (s.take("fence::after_thread_sync"))
    return once([](Machine& m) { fence_after_thread_sync(m.model); });
  if (const int way = s.take_one({"wait::ld", "wait::st"}); way >= 0) {
    take_aligned(s);
    return once([way](Machine& m) {
      wait_for(m.model, way == 0 ? Stream::ld : Stream::st);
      if (way == 0 && std::exchange(m.warp->loads, false))
        m.warp->is_loading.assign(m.program.registers, false);
    });
  }
  s.require({"cta_group::1"});
  if (s.take("mma")) return decode_mma(s);
  if (s.take("relinquish_alloc_permit")) {
    take_aligned(s);
    return once([](Machine& m) { relinquish_alloc_permit(m.model); });
  }
  const Argument first = s.arguments.at(0);
  const Register second = s[1];
  if (s.take("cp")) {
    s.require({"32x128b", "warpx4"});
    return for_each_lane([=](Machine& m, uint32_t lane) {
      cp_32x128b_warpx4(m.model, lane, m.address_32(first, lane), m[second][lane]);
    });
  }
  if (s.take("commit")) {
    s.require({"mbarrier::arrive::one", "shared::cluster", "b64"});
    return for_each_lane(
        [=](Machine& m, uint32_t lane) { commit(m.model, lane, m.address_32(first, lane)); });
  }
  take_aligned(s);
  s.require({"b32"});
  if (s.take("dealloc"))
    return once(
        [=](Machine& m) { dealloc(m.model, uniform_address(m, first), m.uniform(second)); });
  s.require({"alloc", "shared::cta"});
  return once([=](Machine& m) { alloc(m.model, uniform_address(m, first), m.uniform(second)); });
}

Handler decode_mbarrier_wait(Statement& s) {
  s.require({"parity"});
  return [to = s[0], place = s.arguments.at(1), parity = s[2]](Machine& m) {
    uint64_t last = ~uint64_t{0};
    bool passes = true, all_pass = true;
    m.each([&](uint32_t lane) {
      const uint32_t address = m.address_32(place, lane), phase = m[parity][lane];
      const uint64_t wait = uint64_t{address} << 32 | phase;
      if (!m.is_dropped && std::exchange(last, wait) != wait)
        passes = mbarrier_try_wait(m.model, address, phase);
      m[to][lane] = passes;
      all_pass &= passes;
    });
    const bool times_out = std::exchange(m.warp->times_out, false);
    m.then = all_pass || times_out ? Machine::Then::share_time : Machine::Then::wait;
  };
}

Handler decode_mbarrier(Statement& s) {
  take_shared(s);
  s.require({"b64"});
  s.take_all({"acquire", "release", "cta", "cluster"});
  if (s.take_one({"try_wait", "test_wait"}) >= 0) return decode_mbarrier_wait(s);
  const bool arrives = s.take("arrive"), expects = s.take("expect_tx");
  if (!arrives) s.take("relaxed");
  const Argument place = s.arguments.at(arrives ? 1 : 0);
  const Register number = s[arrives ? 2 : 1];
  if (arrives || expects)
    return for_each_lane(
        [=, counts = !expects && s.arguments.size() == 3](Machine& m, uint32_t lane) {
          const uint32_t given = m[number][lane];
          mbarrier_arrive(m.model, m.address_32(place, lane), counts ? given : arrives,
                          expects ? given : 0);
        });
  if (s.take("inval"))
    return for_each_lane(
        [=](Machine& m, uint32_t lane) { mbarrier_inval(m.model, m.address_32(place, lane)); });
  s.require({"init"});
  return for_each_lane([=](Machine& m, uint32_t lane) {
    mbarrier_init(m.model, m.address_32(place, lane), m[number][lane]);
  });
}

Handler decode_named_barrier(Statement& s) {
  s.take_all({"cta", "aligned"});
  s.gathers = Gathers::warp;
  const int way = s.take_one({"sync", "arrive", "red"});
  if (way < 0) throw Error("it is unknown");
  const bool reduces = way == 2;
  // All agree where none disagrees.
  const bool is_and = reduces && s.take_one({"or", "and"}) == 1;
  if (reduces) s.require({"pred"});
  const bool has_count = s.arguments.size() == (reduces ? 4 : 2);
  return [=, to = reduces ? s[0] : kSink, id = s[reduces],
          threads = has_count ? s[reduces + 1] : kZero, vote = s[s.arguments.size() - 1],
          flip = s.arguments.back().is_negated != is_and](Machine& m) {
    if (m.is_dropped) return;
    if (!m.warp->is_at_barrier) {
      bool any = false;
      m.each([&](uint32_t lane) { any |= ((m[vote][lane] & 1) != 0) != flip; });
      named_barrier(m.model, m.uniform(id), m.uniform(threads), way != 1, any);
    }
    m.warp->is_at_barrier = !has_passed(m.model);
    m.then = m.warp->is_at_barrier ? Machine::Then::wait : Machine::Then::share_time;
    if (!m.warp->is_at_barrier) m[to].fill(m.model.self().reduced != is_and);
  };
}

Handler decode_bulk(Statement& s) {
  s.require({"async"});
  if (s.take("commit_group")) return once([](Machine& m) { bulk_commit_group(m.model); });
  if (s.take("wait_group")) {
    s.take("read");
    return once([pending = s[0]](Machine& m) { bulk_wait_group(m.model, m.uniform(pending)); });
  }
  s.require({"tensor", "global"});
  take_shared(s);
  s.take_all({"tile", "L2::cache_hint"});
  const uint32_t rank = 1 + s.take_one({"1d", "2d", "3d", "4d", "5d"});
  const bool stores = s.take("bulk_group");
  if (!stores) s.require({"mbarrier::complete_tx::bytes"});
  return for_each_lane([=, tile = s.arguments.at(stores ? 1 : 0),
                        tensor = s.arguments.at(stores ? 0 : 1),
                        landed = s.arguments.at(stores ? 0 : 2)](Machine& m, uint32_t lane) {
    const uint64_t address = m[tensor.registers[0]][lane] + tensor.offset;
    const auto* map = reinterpret_cast<const TensorMap*>(address);  // NOLINT(*-no-int-to-ptr)
    if (address % 64 != 0 || address < 65536 || map->mark != TensorMap::kMark ||
        map->rank != rank || tensor.registers.size() != rank + 1)
      throw Error("it names no tensor map of its rank");
    TensorCopy copy{map, m.address_32(tile, lane), map->box_bytes(), {}};
    for (uint32_t axis = 0; axis < rank; ++axis)
      copy.at[axis] = static_cast<int32_t>(m[tensor.registers[axis + 1]][lane]);
    if (copy.shared % 128 != 0 || copy.at[0] * map->strides[0] % 16 != 0)
      throw Error("its box is misaligned");
    if (stores)
      tma_store(m.model, copy);
    else
      tma_load(m.model, copy, m.address_32(landed, lane));
  });
}

}  // namespace

Handler decode_asynchronous(Statement& s) {
  const std::string_view op = s.opcode;
  if (op == "tcgen05") return decode_tcgen05(s);
  if (op == "mbarrier") return decode_mbarrier(s);
  if (op == "bar" || op == "barrier") return decode_named_barrier(s);
  if (op == "cp" && s.take("bulk")) return decode_bulk(s);
  if (op != "fence") return {};
  if (s.take("proxy")) {
    s.require({"async"});
    s.take("shared::cta");
    return once([](Machine& m) { fence_proxy_async(m.model); });
  }
  s.take_all({"sc", "acq_rel", "acquire", "release", "cta", "cluster", "gpu", "sys"});
  if (s.take("mbarrier_init")) return once([](Machine& m) { fence_mbarrier_init(m.model); });
  return [](Machine&) {};
}

}  // namespace interpreter
