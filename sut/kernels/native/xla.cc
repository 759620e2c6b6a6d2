// The kernels as XLA custom calls.

#include <atomic>
#include <cmath>
#include <string>

#include "call.h"
#include "xla/ffi/api/ffi.h"

namespace sut {
namespace {

namespace ffi = xla::ffi;
using Settings = ffi::Span<const std::int32_t>;
using Layout = ffi::Span<const Size>;

std::atomic<Size> thread_limit{0}, assumed_threads{0};  // With 0, there is none.

Size Threads(const ffi::ThreadPool& pool) {
  const Size threads = std::max<Size>(1, assumed_threads ? assumed_threads.load() : pool.num_threads());
  return thread_limit && !assumed_threads ? std::min<Size>(threads, thread_limit) : threads;
}

Array ArrayOf(const ffi::AnyBuffer& buffer) {
  const ffi::DataType given = buffer.element_type();
  const Type type = given == ffi::F32                        ? Type::kFloat
                    : given == ffi::S32 || given == ffi::U32 ? Type::kInt
                    : given == ffi::PRED                     ? Type::kBool
                    : given == ffi::BF16                     ? Type::kBfloat16
                                                             : Type::kOther;
  const auto shape = buffer.dimensions();
  return {buffer.untyped_data(), type, shape.begin(), Size(shape.size()),
          Size(buffer.element_count())};
}

// How the kernel is to see a buffer, as `Call.run` in calls.py describes it.
struct View {
  Size mode, rank, shape[5];
};

Array Viewed(Array array, const View& view, const Array& step) {
  constexpr Size kStacked = 1, kAdds = 2;
  if (view.mode & kStacked) {
    Require(step.Is(Type::kInt, {}) && array.rank > 0, "a stack to have an axis and a step");
    const Size entry = *step.As<std::int32_t>(), entries = array.shape[0];
    Require(0 <= entry && entry < entries && array.type != Type::kOther, "a step within its stack");
    array.size /= entries;
    const Size bytes = array.type == Type::kBool ? 1 : array.type == Type::kBfloat16 ? 2 : 4;
    array.data = static_cast<char*>(array.data) + entry * array.size * bytes;
  }
  Require(0 <= view.rank && view.rank <= Size(std::size(view.shape)), "at most five axes");
  double size = 1;
  for (Size i = 0; i < view.rank; ++i) size *= view.shape[i] < 0 ? NAN : double(view.shape[i]);
  Require(size == array.size, "each array to have the size of its shape");
  return {array.data, array.type, view.shape, view.rank, array.size, (view.mode & kAdds) != 0};
}

// After a kernel's own inputs come those that results begin as, and last the step, if any is needed.
ffi::Error Run(void (*kernel)(const Call&), ffi::ThreadPool& pool, ffi::RemainingArgs inputs,
               ffi::RemainingRets results, Settings settings, Layout layout) try {
  auto schedule = [&pool](void (*task)()) { pool.Schedule([task] { task(); }); };
  Call call{{Threads(pool), schedule}, {}, {}, settings.begin(), Size(settings.size())};
  const View* views = reinterpret_cast<const View*>(layout.begin());
  const std::size_t own = layout.size() * sizeof(Size) / sizeof(View) - results.size();
  Require(0 < own && own <= inputs.size(), "a layout for each array");
  const Array step = ArrayOf(inputs.get<ffi::AnyBuffer>(inputs.size() - 1).value());
  call.inputs.resize(own);
  call.results.resize(results.size());
  for (std::size_t i = 0; i < own; ++i) {
    call.inputs[i] = Viewed(ArrayOf(inputs.get<ffi::AnyBuffer>(i).value()), views[i], step);
  }
  for (std::size_t i = 0; i < results.size(); ++i) {
    call.results[i] = Viewed(ArrayOf(*results.get<ffi::AnyBuffer>(i).value()), views[own + i], step);
  }
  kernel(call);
  return ffi::Error::Success();
} catch (const std::invalid_argument& error) {
  return ffi::Error::InvalidArgument(std::string("sut's kernels need ") + error.what());
} catch (const std::bad_alloc&) {
  return ffi::Error(ffi::ErrorCode::kResourceExhausted, "Out of memory in sut's kernels");
}

// One type for all kernels, so that XLA's templates are compiled once.
struct Handler {
  void (*kernel)(const Call&);

  ffi::Error operator()(ffi::ThreadPool pool, ffi::RemainingArgs inputs, ffi::RemainingRets results,
                        Settings settings, Layout layout) const {
    return Run(kernel, pool, inputs, results, settings, layout);
  }
};

auto Binding() {
  return ffi::Ffi::Bind()
      .Ctx<ffi::ThreadPool>()
      .RemainingArgs()
      .RemainingRets()
      .Attr<Settings>("settings")
      .Attr<Layout>("layout");
}

// Its results are left as XLA found them in memory.
void Allocate(const Call&) {}

}  // namespace

extern "C" void sut_limit_threads(int threads) { thread_limit = threads; }
extern "C" void sut_assume_threads(int threads) { assumed_threads = threads; }

XLA_FFI_DEFINE_HANDLER_SYMBOL(sut_linear, Handler{Linear}, Binding());
XLA_FFI_DEFINE_HANDLER_SYMBOL(sut_linear_gradient, Handler{LinearGradient}, Binding());
XLA_FFI_DEFINE_HANDLER_SYMBOL(sut_attention, Handler{Attention}, Binding());
XLA_FFI_DEFINE_HANDLER_SYMBOL(sut_attention_gradient, Handler{AttentionGradient}, Binding());
XLA_FFI_DEFINE_HANDLER_SYMBOL(sut_cached_attention, Handler{CachedAttention}, Binding());
XLA_FFI_DEFINE_HANDLER_SYMBOL(sut_store, Handler{StoreEntries}, Binding());
XLA_FFI_DEFINE_HANDLER_SYMBOL(sut_allocate, Handler{Allocate}, Binding());
XLA_FFI_DEFINE_HANDLER_SYMBOL(sut_rows, Handler{Rows}, Binding());

}  // namespace sut
