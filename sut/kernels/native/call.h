// What a kernel is given. Only xla.cc knows XLA's own types, whose header is slow to compile.
#pragma once

#include <functional>
#include <initializer_list>
#include <stdexcept>
#include <vector>

#include "vectors.h"

namespace sut {

// XLA checks nothing of a custom call, so each kernel states what it needs before it begins.
inline void Require(bool holds, const char* need) {
  if (!holds) throw std::invalid_argument(need);
}

enum class Type { kBool, kBfloat16, kFloat, kInt, kOther };  // kInt has 32 bits, of either sign.

struct Array {
  void* data;
  Type type;
  const Size* shape;
  Size rank, size;
  bool adds = false;  // Of a result: it holds a sum already, to which the kernel adds.

  bool Is(Type wanted, std::initializer_list<Size> sizes) const {
    return type == wanted && std::equal(shape, shape + rank, sizes.begin(), sizes.end());
  }
  bool IsLike(const Array& other) const {
    return type == other.type &&
           std::equal(shape, shape + rank, other.shape, other.shape + other.rank);
  }
  // The shape [0] stands for an array that is not given.
  bool absent() const { return rank == 1 && size == 0; }
  template <class T = float>
  T* As() const {
    return absent() ? nullptr : static_cast<T*>(data);
  }
};

// XLA's own threads, which the kernels borrow.
struct Pool {
  Size threads;
  std::function<void(void (*)())> schedule;
};

struct Call {
  Pool pool;
  std::vector<Array> inputs, results;
  const std::int32_t* settings;
  Size setting_count;

  void RequireCounts(std::size_t given, std::size_t found, Size set) const {
    Require(inputs.size() == given && results.size() == found && setting_count == set,
            "another number of inputs, results or settings");
  }
};

void Linear(const Call& call);
void LinearGradient(const Call& call);
void Attention(const Call& call);
void AttentionGradient(const Call& call);
void CachedAttention(const Call& call);
void StoreEntries(const Call& call);
void Rows(const Call& call);

}  // namespace sut
