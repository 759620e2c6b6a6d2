// A bank of linear experts on live tokens, forward and backward.

#include <array>

#include "panels.h"
#include "threads.h"

namespace sut {
namespace {

constexpr Size kRowsWorthARun = 96;  // Of one expert, whose weights each run of tokens must read.
constexpr Size kNarrowestBlock = 32;

// An array [batch, length, k or 1, width]. With 1, a token's experts share the row.
struct Pairs {
  float* data;
  Size slots, width;
  bool adds;

  explicit Pairs(const Array& array)
      : data(array.As()), slots(array.shape[2]), width(array.shape[3]), adds(array.adds) {}
  float* At(Size token, Size slot) const {
    return data + (token * slots + (slots > 1 ? slot : 0)) * width;
  }
};

// The inputs that both passes share: mask, chosen, x, kernel, bias and gates.
struct Layer {
  const Pool& pool;
  const Products& products;
  const bool* mask;
  const std::int32_t* chosen;  // Absent if there is one expert.
  const float *kernel, *bias, *gates;
  Size k, experts, inputs, outputs;
  bool is_packed, is_bfloat16;  // The kernel, which is then as in panels.h for each expert.
  LiveTokens live;

  // `y` is the product or its gradient.
  static Layer Checked(const Call& call, const Array& y) {
    const Array &mask = call.inputs[0], &chosen = call.inputs[1], &x = call.inputs[2];
    const Array &kernel = call.inputs[3], &bias = call.inputs[4], &gates = call.inputs[5];
    Require(mask.type == Type::kBool && mask.rank == 2, "mask to be [batch, length]");
    const bool is_packed = kernel.rank == 4, is_bfloat16 = kernel.type == Type::kBfloat16;
    Require(kernel.size > 0 && (is_packed ? x.rank == 4 && y.rank == 4
                                          : kernel.type == Type::kFloat && kernel.rank == 3),
            "kernel to be [experts, inputs, outputs], each above 0");
    const Size batch = mask.shape[0], length = mask.shape[1];
    const Size k = chosen.rank == 3 ? chosen.shape[2] : 1;
    const Size experts = kernel.shape[0], inputs = is_packed ? x.shape[3] : kernel.shape[1];
    const Size outputs = is_packed ? y.shape[3] : kernel.shape[2], terms = 1 + is_bfloat16;
    Require(!is_packed ||
                kernel.Is(is_bfloat16 ? Type::kBfloat16 : Type::kFloat,
                          {experts, Ceil(outputs, kStrip), Ceil(inputs, terms), kStrip * terms}),
            "packed weights to fit x and y");
    Require(chosen.absent() || (k > 0 && chosen.Is(Type::kInt, {batch, length, k})),
            "chosen to be [batch, length, k], with k above 0");
    Require(gates.absent() || gates.Is(Type::kFloat, {batch, length, k}),
            "gates to be [batch, length, k]");
    Require(x.Is(Type::kFloat, {batch, length, k, inputs}) ||
                (gates.absent() && x.Is(Type::kFloat, {batch, length, 1, inputs})),
            "x to be [batch, length, k, inputs], or to have 1 for k without gates");
    Require(bias.absent() || bias.Is(Type::kFloat, {experts, outputs}),
            "bias to be [experts, outputs]");
    Require(y.Is(Type::kFloat, {batch, length, gates.absent() ? k : 1, outputs}),
            "y to be [batch, length, k, outputs], with 1 for k if there are gates");
    const Products& products = call.settings[1] ? Bfloat16Products() : kFloatProducts;
    return {call.pool,   products,       mask.As<bool>(), chosen.As<std::int32_t>(),
            kernel.As(), bias.As(),      gates.As(),      k,
            experts,     inputs,         outputs,         is_packed,
            is_bfloat16, LiveTokens(mask)};
  }

  Panels PanelsAt(Size expert, Size column, Size width) const {
    Panels panels{kernel, inputs, width, is_bfloat16};
    panels.at += (expert * RoundUp(outputs, kStrip) + column) * panels.Units();
    return panels;
  }

  // `experts` stands for one that does not exist, whose product is zero.
  Size ExpertOf(Size token, Size slot) const {
    return chosen ? std::min<Size>(std::uint32_t(chosen[token * k + slot]), experts) : 0;
  }

  // With few rows, the time goes to reading the weights.
  Size Threads() const {
    const Size pairs = live.count() * k;
    return ThreadsFor(pool, (pairs + 8 * std::min(pairs, experts)) * inputs * outputs);
  }
};

// What to multiply: the layer itself, or its transpose for the gradient of x.
struct Pass {
  Pairs input, output;
  bool transposed;
  bool clears_dead_rows;
};

// The live pairs of a run of tokens, by expert and then by token.
struct Groups {
  Buffer<Row> rows;
  Buffer<Size> starts;

  Groups(const Layer& layer, const Pass& pass, Size first, Size last, Size column)
      : rows((last - first) * layer.k), starts(layer.experts + 3, 0) {
    const std::int32_t* tokens = layer.live.places.data();
    for (Size i = first; i < last; ++i) {
      for (Size slot = 0; slot < layer.k; ++slot) ++starts[layer.ExpertOf(tokens[i], slot) + 2];
    }
    for (Size e = 0; e < layer.experts; ++e) starts[e + 2] += starts[e + 1];
    const float* gates = pass.transposed ? nullptr : layer.gates;
    for (Size i = first; i < last; ++i) {
      for (Size token = tokens[i], slot = 0; slot < layer.k; ++slot) {
        rows[starts[layer.ExpertOf(token, slot) + 1]++] = {
            pass.input.At(token, slot), pass.output.At(token, slot) + column,
            gates ? gates[token * layer.k + slot] : 1};
      }
    }
  }
  Size CountOf(Size expert) const { return starts[expert + 1] - starts[expert]; }
};

// One task: some columns of the output, for a run of tokens.
void MultiplyPart(const Layer& layer, const Pass& pass, Size run, Size runs, Size column,
                  Size width) {
  const Pairs& output = pass.output;
  const Size depth = pass.input.width;
  const bool summed = output.adds || output.slots < layer.k;
  const Size end = layer.live.Begin(run + 1, runs);
  for (Size token = layer.live.Begin(run, runs); !output.adds && token < end; ++token) {
    if (!(layer.mask[token] ? summed : pass.clears_dead_rows)) continue;
    for (Size slot = 0; slot < output.slots; ++slot) Clear(output.At(token, slot) + column, width);
  }
  Groups groups(layer, pass, layer.live.Before(run, runs), layer.live.Before(run + 1, runs), column);
  for (Size i = groups.starts[layer.experts]; i < groups.rows.size(); ++i) {
    if (!summed) Clear(groups.rows[i].output, width);
  }

  auto block_at = [&](Size expert, Size term, Size first) {
    if (first >= output.width) return Block{};
    const Size offset = pass.transposed ? first * depth + term : term * output.width + first;
    return Block{layer.kernel + expert * depth * output.width + offset, layer.outputs,
                 std::min(kBlockDepth, depth - term), std::min(width, output.width - first),
                 pass.transposed};
  };
  // After the last expert, this thread is likely to take the next columns of a wide layer.
  const Size following = output.width > 4 * kBlockWidth ? column + width : output.width;
  auto block = [&](Size expert, Size term) {
    return expert < layer.experts ? block_at(expert, term, column) : block_at(0, 0, following);
  };
  auto busy_from = [&](Size expert) {
    while (expert < layer.experts && !groups.CountOf(expert)) ++expert;
    return expert;
  };
  for (Size e = busy_from(0); e < layer.experts; e = busy_from(e + 1)) {
    Row* rows = groups.rows.data() + groups.starts[e];
    const float* bias =
        layer.bias && !pass.transposed ? layer.bias + e * output.width + column : nullptr;
    if (layer.is_packed) {
      const Size later = busy_from(e + 1);
      const float* next = later < layer.experts ? layer.PanelsAt(later, column, 0).at
                          : column + width < output.width
                              ? layer.PanelsAt(busy_from(0), column + width, 0).at
                              : nullptr;
      MultiplyPanels(rows, groups.CountOf(e), layer.PanelsAt(e, column, width), bias, summed, next);
      continue;
    }
    for (Size term = 0; term < depth; term += kBlockDepth) {
      const bool is_last = term + kBlockDepth >= depth;
      const Block next = is_last ? block(busy_from(e + 1), 0) : block(e, term + kBlockDepth);
      layer.products.multiply(rows, groups.CountOf(e), block(e, term), term ? nullptr : bias,
                              summed || term > 0, next);
      for (Size r = 0; !is_last && r < groups.CountOf(e); ++r) rows[r].input += kBlockDepth;
    }
  }
}

// Threads share the tokens if each still has many rows for an expert, and otherwise the columns.
// `finish(run, runs)` follows once a run's rows are whole, if possible while they are in the cache.
void MultiplyAll(const Layer& layer, const Pass& pass,
                 const std::function<void(Size, Size)>& finish = {}) {
  const Size threads = layer.Threads(), width = pass.output.width;
  const Size rows_per_expert = layer.live.count() * layer.k / layer.experts;
  const Size enough = std::max(kRowsWorthARun, layer.inputs * layer.outputs / 256);
  const Size worthwhile = std::max<Size>(1, rows_per_expert / enough);
  const Size narrowest = layer.is_packed ? kStrip : kNarrowestBlock;
  const Size share = RoundUp(Ceil(width, Ceil(threads, worthwhile)), narrowest);
  const Size columns = std::min(kBlockWidth, share), blocks = Ceil(width, columns);
  const Size fewest = Ceil(threads, blocks), runs = fewest * std::max<Size>(1, worthwhile / 2 / fewest);
  RunTasks(layer.pool, threads, runs * blocks, [&](Size task, bool) {
    const Size column = task % blocks * columns;
    MultiplyPart(layer, pass, task / blocks, runs, column, std::min(columns, width - column));
    if (finish && blocks == 1) finish(task, runs);
  });
  if (!finish || blocks == 1) return;
  RunTasks(layer.pool, threads, threads, [&](Size run, bool) { finish(run, threads); });
}

// total = or += the sum of scale * output.
void SumRows(const Row* rows, Size count, Size width, float* total, bool add) {
  for (Size column = 0; column < width; column += kVectors * kLanes) {
    Vector sums[kVectors] = {};
    for (Size r = 0; r < count; ++r) {
#pragma GCC unroll 4
      for (Size v = 0; v < kVectors; ++v) {
        const Size c = column + v * kLanes;
        if (c < width) sums[v] += rows[r].scale * LoadFirst(rows[r].output + c, width - c);
      }
    }
    float found[kVectors * kLanes];
    std::memcpy(found, sums, sizeof found);
    CopyOrAdd(total + column, found, std::min(kVectors * kLanes, width - column), add);
  }
}

// Where the gradients of the kernel and the bias are added up.
struct Sums {
  float *kernel, *bias;
  bool kernel_adds, bias_adds;
};

// One block of an expert's gradient, from the live tokens `first` to `last`.
void SumBlock(const Layer& layer, Pairs x, Pairs dy, const Sums& sums, Size first, Size last,
              Size e, Size top, Size height, Size column) {
  const Size width = std::min(kBlockWidth, layer.outputs - column);
  const Buffer<Row> rows((last - first) * layer.k);
  const Buffer<std::array<std::int32_t, 2>> pairs(rows.size());
  Size count = 0;
  for (Size i = first; i < last; ++i) {
    for (std::int32_t token = layer.live.places[i], slot = 0; slot < layer.k; ++slot) {
      pairs[count] = {token, slot};
      count += layer.ExpertOf(token, slot) == e;  // A branch here could not be predicted.
    }
  }
  for (Size r = 0; r < count; ++r) {
    const auto [token, slot] = pairs[r];
    rows[r] = {x.At(token, slot) + top, dy.At(token, slot) + column,
               layer.gates ? layer.gates[token * layer.k + slot] : 1};
  }
  float* block = sums.kernel + (e * layer.inputs + top) * layer.outputs + column;
  for (Size i = 0; !count && !sums.kernel_adds && i < height; ++i) {
    Clear(block + i * layer.outputs, width);
  }
  layer.products.sum_outer(rows.data(), count, height, width, block, layer.outputs,
                           sums.kernel_adds);
  if (!sums.bias || top) return;
  SumRows(rows.data(), count, width, sums.bias + e * layer.outputs + column, sums.bias_adds);
}

// A small layer's gradient is summed over runs of tokens apart, so that a core reads only the rows
// in its own cache. A run must have far more numbers in its rows than in its sums.
Size RunsToSum(const Layer& layer) {
  constexpr Size kMostRuns = 8, kMostInCache = 1 << 21;
  const Size size = layer.experts * layer.inputs * layer.outputs;
  const Size numbers = layer.live.count() * layer.k * (layer.inputs + layer.outputs);
  Size runs = numbers <= kMostInCache ? kMostRuns : 1;
  while (runs > 1 && 6 * runs * size > numbers) runs /= 2;
  return runs;
}

// A task is a block of one expert's gradient, over that expert's rows in a run.
void SumWeightGradients(const Layer& layer, Pairs x, Pairs dy, const Array& d_kernel,
                        const Array& d_bias) {
  const Size threads = layer.Threads(), blocks = Ceil(layer.outputs, kBlockWidth);
  const Size runs = RunsToSum(layer), size = RoundUp(d_kernel.size + d_bias.size, kLine);
  const Buffer<float> later((runs - 1) * size);  // The first run goes straight into the results.
  auto sums_of = [&](Size run) {
    if (!run) return Sums{d_kernel.As(), d_bias.As(), d_kernel.adds, d_bias.adds};
    float* own = later.data() + (run - 1) * size;
    return Sums{own, layer.bias ? own + d_kernel.size : nullptr, false, false};
  };
  // Experts differ in their loads, so threads need several tasks each to end together.
  const Size wanted = threads == 1 || layer.experts == 1 ? threads : 3 * threads;
  const Size whole = runs * layer.experts * blocks;
  const Size height = RoundUp(Ceil(layer.inputs, Ceil(wanted, whole)), kLine);
  const Size parts = Ceil(layer.inputs, height);
  RunTasks(layer.pool, threads, whole * parts, [&](Size task, bool) {
    const Size top = task % parts * height, column = task / parts % blocks * kBlockWidth;
    const Size e = task / parts / blocks % layer.experts, run = task / parts / blocks / layer.experts;
    SumBlock(layer, x, dy, sums_of(run), layer.live.Before(run, runs),
             layer.live.Before(run + 1, runs), e, top, std::min(height, layer.inputs - top), column);
  });
  if (runs == 1) return;
  const Size adders = ThreadsFor(layer.pool, 8 * later.size());
  RunTasks(layer.pool, adders, adders, [&](Size part, bool) {
    const Size first = d_kernel.size * part / adders, last = d_kernel.size * (part + 1) / adders;
    for (Size run = 1; run < runs; ++run) {
      Add(d_kernel.As() + first, sums_of(run).kernel + first, last - first);
      if (!part) Add(d_bias.As(), sums_of(run).bias, d_bias.size);
    }
  });
}

// dx is still without its gate, so the gate's gradient, dy . (x @ kernel + bias), is at hand.
void FinishGates(const Layer& layer, Pairs x, Pairs dy, Pairs dx, float* d_gates, Size first,
                 Size last) {
  for (Size token = first; token < last; ++token) {
    for (Size slot = 0, pair = token * layer.k; slot < layer.k; ++slot, ++pair) {
      const Size e = layer.ExpertOf(token, slot);
      d_gates[pair] = 0;
      if (!layer.mask[token] || e == layer.experts) continue;
      if (token + 2 < last && layer.mask[token + 2]) Prefetch(x.At(token + 2, slot), layer.inputs);
      float* row = dx.At(token, slot);
      d_gates[pair] = Dot(row, x.At(token, slot), layer.inputs);
      if (layer.bias) {
        d_gates[pair] += Dot(dy.At(token, 0), layer.bias + e * layer.outputs, layer.outputs);
      }
      Scale(row, row, layer.inputs, layer.gates[pair]);
    }
  }
}

}  // namespace

// The settings say whether dead rows of the result must be zeros, and whether to use bfloat16.
void Linear(const Call& call) {
  call.RequireCounts(6, 1, 2);
  const Layer layer = Layer::Checked(call, call.results[0]);
  MultiplyAll(layer, {Pairs(call.inputs[2]), Pairs(call.results[0]), false, call.settings[0] != 0});
}

// From the same inputs and dy, to the gradients of x, kernel, bias and gates.
void LinearGradient(const Call& call) {
  call.RequireCounts(7, 4, 2);
  const Layer layer = Layer::Checked(call, call.inputs[6]);
  Require(!layer.is_packed, "weights that are not packed for a gradient");
  for (Size i = 0; i < 4; ++i) {
    Require(call.results[i].IsLike(call.inputs[2 + i]), "each gradient to be like its input");
  }
  const Pairs x(call.inputs[2]), dy(call.inputs[6]), dx(call.results[0]);
  const Pass pass{dy, dx, true, call.settings[0] != 0};
  if (layer.gates) {
    MultiplyAll(layer, pass, [&](Size run, Size runs) {
      FinishGates(layer, x, dy, dx, call.results[3].As(), layer.live.Begin(run, runs),
                  layer.live.Begin(run + 1, runs));
    });
  } else {
    MultiplyAll(layer, pass);
  }
  SumWeightGradients(layer, x, dy, call.results[1], call.results[2]);
}

}  // namespace sut
