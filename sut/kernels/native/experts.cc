// A bank of linear experts on live tokens, forward and backward, as XLA custom calls.
//
// `chosen` is [tokens, k], and negative where a token is not live. Each result has one writer that
// adds in a fixed order, so results do not depend on the number of threads.

#include <atomic>
#include <memory>
#include <thread>

#include "products.h"
#include "xla/ffi/api/ffi.h"

namespace sut {
namespace {

namespace ffi = xla::ffi;
using Floats = ffi::Buffer<ffi::F32>;
using Results = ffi::ResultBuffer<ffi::F32>;
using Ints = ffi::Buffer<ffi::S32>;

constexpr Size kMacsWorthAThread = 1 << 21;

Size Threads(ffi::ThreadPool& pool, Size macs) {
  return std::max<Size>(1, std::min<Size>(pool.num_threads(), macs / kMacsWorthAThread));
}

// Calls work(scratch, task) for each task. The caller works too, and waits only for tasks that have
// begun, so a busy pool cannot block it.
template <class Work>
void RunTasks(ffi::ThreadPool& pool, Size threads, Size tasks, const Work& work) {
  struct Counts {
    std::atomic<Size> begun{0}, done{0};
  };
  auto counts = std::make_shared<Counts>();
  auto worker = [counts, tasks, &work] {
    thread_local std::unique_ptr<Scratch> scratch(new Scratch);
    for (Size task; (task = counts->begun++) < tasks; ++counts->done) work(*scratch, task);
  };
  for (Size i = 1; i < std::min(threads, tasks); ++i) pool.Schedule(decltype(worker)(worker));
  worker();
  while (counts->done < tasks) std::this_thread::yield();
}

// An array [tokens, k or 1, width]. With 1, a token's experts share the row.
struct Pairs {
  float* data;
  Size tokens, slots, width;

  explicit Pairs(const Floats& array)
      : data(array.typed_data()),
        tokens(array.dimensions()[0]),
        slots(array.dimensions()[1]),
        width(array.dimensions()[2]) {}
  float* At(Size token, Size slot) const {
    return data + (token * slots + (slots > 1 ? slot : 0)) * width;
  }
};

// The live pairs of token and expert, by expert and then by token.
struct Groups {
  std::vector<Row> rows;
  std::vector<Size> starts;

  Groups(const Ints& chosen, Size experts, const Pairs& input, const Pairs& output,
         const float* scales)
      : starts(experts + 1) {
    const Size k = chosen.dimensions()[1];
    const std::int32_t* expert = chosen.typed_data();
    auto live = [&](Size pair) { return 0 <= expert[pair] && expert[pair] < experts; };
    for (Size pair = 0; pair < input.tokens * k; ++pair) {
      if (live(pair)) ++starts[expert[pair] + 1];
    }
    for (Size e = 0; e < experts; ++e) starts[e + 1] += starts[e];
    rows.resize(starts[experts]);
    std::vector<Size> next = starts;
    for (Size token = 0, pair = 0; token < input.tokens; ++token) {
      for (Size slot = 0; slot < k; ++slot, ++pair) {
        if (!live(pair)) continue;
        const float scale = scales ? scales[pair] : 1;
        rows[next[expert[pair]]++] = {input.At(token, slot), output.At(token, slot), scale};
      }
    }
  }
  Size experts() const { return starts.size() - 1; }
};

// output = or += scale * (input @ matrix + bias). A task is a panel of columns for a run of rows.
void Multiply(ffi::ThreadPool& pool, const Groups& groups, const Pairs& input, const Pairs& output,
              const float* kernel, bool transposed, const float* bias, bool add) {
  const Size depth = input.width, width = output.width, pairs = groups.rows.size();
  const Size threads = Threads(pool, pairs * depth * width);
  // Where experts add to one row, threads share the columns if they can, and else the tokens, which
  // makes each read all the weights. Otherwise they share the sorted rows, in several runs each.
  const Size share = add ? Ceil(Ceil(width, threads), kPanel / 2) * (kPanel / 2) : kPanel;
  const Size panel = std::min(kPanel, share), panels = Ceil(width, panel);
  const Size runs = Ceil(threads, panels) * (add ? 1 : std::clamp<Size>(pairs / 128, 1, 4));
  RunTasks(pool, threads, panels * runs, [&](Scratch& scratch, Size task) {
    const Size column = task % panels * panel, run = task / panels;
    auto block = [&](Size expert, Size term) {
      const Size offset = transposed ? column * depth + term : term * width + column;
      return Block{kernel + expert * depth * width + offset, transposed ? depth : width,
                   std::min(kDepth, depth - term), std::min(panel, width - column), transposed};
    };
    auto first_row = [&](Size expert, Size run) {
      const Row* all = groups.rows.data();
      const Size begin = groups.starts[expert], end = groups.starts[expert + 1];
      if (!add) return all + std::clamp(pairs * run / runs, begin, end);
      const float* start = output.At(output.tokens * run / runs, 0);
      return std::partition_point(all + begin, all + end,
                                  [&](const Row& row) { return row.output < start; });
    };
    std::vector<Size> busy;
    for (Size e = 0; e < groups.experts(); ++e) {
      if (first_row(e, run) < first_row(e, run + 1)) busy.push_back(e);
    }
    for (std::size_t i = 0; i < busy.size(); ++i) {
      const Size e = busy[i];
      const Row* rows = first_row(e, run);
      for (Size term = 0; term < depth; term += kDepth) {
        Lookahead next;
        if (term + kDepth < depth) next = block(e, term + kDepth).Memory();
        if (term + kDepth >= depth && i + 1 < busy.size()) next = block(busy[i + 1], 0).Memory();
        MultiplyRows(scratch, rows, first_row(e, run + 1) - rows, block(e, term),
                     bias && !term ? bias + e * width + column : nullptr, term, column,
                     add || term > 0, next);
      }
    }
  });
}

const float* Optional(const Floats& array) {
  return array.element_count() ? array.typed_data() : nullptr;
}

// Zeroes the rows of all tokens, or only of those that are not live.
void Clear(const Pairs& array, const Ints& chosen, bool all) {
  for (Size token = 0; token < array.tokens; ++token) {
    if (all || chosen.typed_data()[token * chosen.dimensions()[1]] < 0) {
      std::fill_n(array.At(token, 0), array.slots * array.width, 0.f);
    }
  }
}

float Dot(const float* a, const float* b, Size count) {
  Vector sums = {};
  Size i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    sums += *reinterpret_cast<const Vector*>(a + i) * *reinterpret_cast<const Vector*>(b + i);
  }
  float sum = 0;
  for (; i < count; ++i) sum += a[i] * b[i];
  for (Size lane = 0; lane < kLanes; ++lane) sum += sums[lane];
  return sum;
}

// With gates, y is [tokens, 1, outputs], and zero at other tokens. Without, those are not written.
ffi::Error Forward(ffi::ThreadPool pool, Floats x, Floats kernel, Floats bias, Floats gates,
                   Ints chosen, Results y) {
  const Pairs input(x), output(*y);
  const Groups groups(chosen, kernel.dimensions()[0], input, output, Optional(gates));
  const bool summed = Optional(gates) && chosen.dimensions()[1] > 1;
  if (Optional(gates)) Clear(output, chosen, summed);
  Multiply(pool, groups, input, output, kernel.typed_data(), false, Optional(bias), summed);
  return ffi::Error::Success();
}

// With gates, x has a row for each pair.
ffi::Error Backward(ffi::ThreadPool pool, Floats x, Floats kernel, Floats bias, Floats gates,
                    Ints chosen, Floats dy, Results dx, Results d_kernel, Results d_bias,
                    Results d_gates) {
  const Pairs input(x), d_input(*dx), d_output(dy);
  const Size experts = kernel.dimensions()[0], k = chosen.dimensions()[1];
  const Size inputs = input.width, outputs = d_output.width, panels = Ceil(outputs, kPanel);

  const Groups groups(chosen, experts, input, d_output, Optional(gates));
  const Size threads = Threads(pool, groups.rows.size() * inputs * outputs);
  RunTasks(pool, threads, experts * panels, [&](Scratch& scratch, Size task) {
    const Size e = task / panels, column = task % panels * kPanel;
    SumOuterProducts(scratch, groups.rows.data() + groups.starts[e],
                     groups.starts[e + 1] - groups.starts[e], inputs, column,
                     std::min(kPanel, outputs - column),
                     d_kernel->typed_data() + e * inputs * outputs + column, outputs,
                     d_bias->typed_data() + e * outputs + column);
  });

  const bool summed = input.slots < k;
  Clear(d_input, chosen, summed);
  Multiply(pool, Groups(chosen, experts, d_output, d_input, nullptr), d_output, d_input,
           kernel.typed_data(), true, nullptr, summed);
  if (!Optional(gates)) return ffi::Error::Success();

  // dx is still without its gate, so the gate's gradient, dy . (x @ kernel + bias), is at hand.
  RunTasks(pool, threads, threads, [&](Scratch&, Size run) {
    for (Size pair = input.tokens * k * run / threads;
         pair < input.tokens * k * (run + 1) / threads; ++pair) {
      const Size e = chosen.typed_data()[pair], token = pair / k, slot = pair % k;
      float& d_gate = d_gates->typed_data()[pair] = 0;
      if (e < 0 || e >= experts) continue;
      float* row = d_input.At(token, slot);
      d_gate = Dot(row, input.At(token, slot), inputs);
      if (Optional(bias)) d_gate += Dot(d_output.At(token, 0), Optional(bias) + e * outputs, outputs);
      const float gate = gates.typed_data()[pair];
      for (Size i = 0; i < inputs; ++i) row[i] *= gate;
    }
  });
  return ffi::Error::Success();
}

auto Inputs() {
  return ffi::Ffi::Bind()
      .Ctx<ffi::ThreadPool>()
      .Arg<Floats>()
      .Arg<Floats>()
      .Arg<Floats>()
      .Arg<Floats>()
      .Arg<Ints>();
}

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(sut_experts_forward, Forward, Inputs().Ret<Floats>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    sut_experts_backward, Backward,
    Inputs().Arg<Floats>().Ret<Floats>().Ret<Floats>().Ret<Floats>().Ret<Floats>());

}  // namespace sut
