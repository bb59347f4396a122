// The arguments of a generated kernel, and the functions that it calls. Each arithmetic function
// matches the corresponding XLA operation, even where C++ leaves the result undefined.
#pragma once
#include <stdint.h>

#define INLINE static inline __attribute__((always_inline))
#define EXPORT extern "C" __attribute__((visibility("default")))

// The distinct rows of a sparse gradient.
struct Rows {
  const int64_t* ids;       // The distinct ids, all inside the table.
  const int32_t* places;    // Where row r is in a coalesced array, or null if it is at r.
  const int32_t* starts;    // Row r sums the terms from starts[r] up to starts[r + 1].
  const int32_t* sources;   // Each term's row of the values.
  const void* weights;      // Each term's factor, or null if all are 1.
  void* sum;                // This thread's scratch space for one row.
};

struct Leaf {
  void* const* numbers;     // Scalars that all leaves share, and vectors with an entry per leaf.
  int64_t index;            // This leaf's position in those vectors.
  void* const* in;
  void* const* out;
  const int64_t* widths;    // How many values a row has, at each depth of the loops.
  Rows rows;
};

// A READS_ROWS kernel writes to no table. Its call returns one row for each id, or for each bag.
enum Form { DENSE, SPARSE, READS_ROWS };

struct Kernel {
  void (*run)(const Leaf& leaf, int64_t begin, int64_t end);
  Form form;
  int numbers, inputs, outputs;
  int coalesced;            // How many of the last outputs hold coalesced rows, and not tables.
};

// Memory. Rows are prefetched this many iterations ahead, so that their cache misses overlap.

constexpr int64_t AHEAD = 8;

// GCC deletes a call of a function that only prefetches, and merges the iterations of a loop around
// a vectorized one into scalar code. It does neither to code that it must keep in order.
INLINE void keep_in_order() { __asm__ volatile(""); }

template <class T> INLINE void prefetch(const T* row, int64_t width) {
  keep_in_order();
  const char* start = (const char*)row;
  const int64_t bytes = width * (int64_t)sizeof(T);
  // The hardware prefetcher fetches the rest of a long row.
  for (int64_t at = 0; at < bytes && at < 1024; at += 64) __builtin_prefetch(start + at);
  if (bytes % 64) __builtin_prefetch(start + bytes - 1);
}

INLINE int64_t position_of(const Rows& rows, int64_t r) { return rows.places ? rows.places[r] : r; }

// Writes the weighted sum of some terms to `total`, adding them in order. `row(k)` is term k,
// and `wide` converts its elements. The sum of a block of columns stays in registers.
constexpr int64_t BLOCK = 64;

template <class T, class Row, class Wide, class Ahead>
INLINE void add_terms(T* total, int64_t width, int32_t start, int32_t end, const T* weights,
                      const Row& row, const Wide& wide, const Ahead& ahead) {
  auto block = [&](int64_t first, int64_t count) __attribute__((always_inline)) {
    T sum[BLOCK];
#pragma omp simd
    for (int64_t j = 0; j < count; j++) sum[j] = start < end ? -T(0) : T(0);  // -0 + x is x.
    for (int32_t k = start; k < end; k++) {
      keep_in_order();
      if (!first) ahead(k);
      const auto* term = row(k) + first;
      const T weight = weights ? weights[k] : T(1);
#pragma omp simd
      for (int64_t j = 0; j < count; j++) sum[j] += weight * wide(term[j]);
    }
#pragma omp simd
    for (int64_t j = 0; j < count; j++) total[first + j] = sum[j];
  };
  int64_t first = 0;
  for (; first + BLOCK <= width; first += BLOCK) block(first, BLOCK);
  for (; first + BLOCK / 4 <= width; first += BLOCK / 4) block(first, BLOCK / 4);
  for (; first < width; first++) block(first, 1);
}

// Returns the gradient of row r. The values of a repeated id are added in their original order.
template <class T>
INLINE const T* summed(const Rows& rows, const T* values, int64_t r, int64_t width) {
  const int32_t start = rows.starts[r], end = rows.starts[r + 1], *sources = rows.sources;
  if (end - start == 1 && !rows.weights) return values + sources[start] * width;
  add_terms((T*)rows.sum, width, start, end, (const T*)rows.weights,
            [&](int32_t k) { return values + sources[k] * width; }, [](T x) { return x; },
            [&](int32_t k) {
              if (k + AHEAD < end) prefetch(values + sources[k + AHEAD] * width, width);
            });
  return (T*)rows.sum;
}

// Conversions. A bfloat16 or float16 value is held in a float, and stored as its 16 bits.

template <class To, class From> INLINE To bitcast(From x) { return __builtin_bit_cast(To, x); }

INLINE float from_bfloat16(uint16_t bits) { return bitcast<float>((uint32_t)bits << 16); }

INLINE uint16_t to_bfloat16(float x) {
  const uint32_t bits = bitcast<uint32_t>(x);
  const uint32_t nearest_even = bits + 0x7FFF + ((bits >> 16) & 1);
  return (x != x ? bits | 0x400000 : nearest_even) >> 16;
}

INLINE float from_float16(uint16_t bits) {
  const uint32_t size = bits & 0x7FFF, sign = (uint32_t)(bits & 0x8000) << 16;
  const uint32_t normal = (size << 13) + (size >= 0x7C00 ? 224u << 23 : 112u << 23);
  const uint32_t subnormal = bitcast<uint32_t>((float)(int32_t)size * 0x1p-24f);
  return bitcast<float>(sign | (size < 0x400 ? subnormal : normal));
}

// Selects with masks, since GCC does not vectorize a ?: whose result is then narrowed.
INLINE uint32_t if_below(uint32_t x, uint32_t bound, uint32_t below, uint32_t otherwise) {
  const uint32_t mask = (int32_t)(x - bound) >> 31;
  return (below & mask) | (otherwise & ~mask);
}

INLINE uint16_t to_float16(float x) {
  const uint32_t bits = bitcast<uint32_t>(x), size = bits & 0x7FFFFFFF;
  const uint32_t normal = (size - (112u << 23) + 0xFFF + ((size >> 13) & 1)) >> 13;
  // The floats from 0.5 up are as far apart as float16's subnormals, so the sum does the rounding.
  const uint32_t subnormal = bitcast<uint32_t>(bitcast<float>(size) + 0.5f) - (126u << 23);
  const uint32_t finite =
      if_below(size, 113u << 23, subnormal, if_below(size, 143u << 23, normal, 0x7C00));
  return ((bits >> 16) & 0x8000) | if_below(size, 0x7F800001, finite, 0x7E00);
}

// Converts a float to an integer. NaN becomes 0, and a value out of range is clamped.
template <class To, class From> INLINE To saturated(From x, To least, To most) {
  const bool low = x <= (From)least, high = x >= (From)most;
  const To inside = (To)(low | high | (x != x) ? (From)0 : x);
  return low ? least : high ? most : inside;
}

// Arithmetic. maximum and minimum propagate NaN, and are cheapest if `a` is the constant.

template <class T> INLINE T maximum(T a, T b) {
  const T most = a > b ? a : b;
  return a != a ? a : most;
}
template <class T> INLINE T minimum(T a, T b) {
  const T least = a < b ? a : b;
  return a != a ? a : least;
}
template <class T> INLINE T sign(T x) { return x > 0 ? (T)1 : x < 0 ? (T)-1 : x; }

template <class T> INLINE T quotient(T a, T b) {
  return b == 0 ? (T)-1 : (T)-1 < 0 && b == (T)-1 ? (T)-a : (T)(a / b);
}

template <class T> INLINE T remainder_of(T a, T b) {
  return b == 0 ? a : (T)-1 < 0 && b == (T)-1 ? (T)0 : (T)(a % b);
}

// These take unsigned integers.
template <class T> INLINE T shift_left(T x, T by) { return by < sizeof(T) * 8 ? x << by : 0; }
template <class T> INLINE T shift_right(T x, T by) { return by < sizeof(T) * 8 ? x >> by : 0; }

// Reductions. The kernel fills a buffer with up to SPAN terms, and `folded` combines them in a
// fixed order, so that the result does not depend on the processor's vector width.

constexpr int64_t SPAN = 256, LANES = 16;

template <class T> INLINE T sum(T a, T b) { return a + b; }
template <class T> INLINE T product(T a, T b) { return a * b; }
template <class T> INLINE T any(T a, T b) { return a | b; }
template <class T> INLINE T all(T a, T b) { return a & b; }

template <class T, T combine(T, T), int64_t count> INLINE T halved(const T* lanes) {
  if constexpr (count == 1) {
    return lanes[0];
  } else {
    T half[count / 2];
#pragma omp simd
    for (int64_t k = 0; k < count / 2; k++) half[k] = combine(lanes[k], lanes[k + count / 2]);
    return halved<T, combine, count / 2>(half);
  }
}

template <class T, T combine(T, T)> INLINE T folded(T total, const T* terms, int64_t count) {
  const int64_t whole = count / LANES * LANES;
  if (whole) {
    T lanes[LANES];
#pragma omp simd
    for (int64_t k = 0; k < LANES; k++) lanes[k] = terms[k];
    for (int64_t done = LANES; done < whole; done += LANES) {
#pragma omp simd
      for (int64_t k = 0; k < LANES; k++) lanes[k] = combine(lanes[k], terms[done + k]);
    }
    total = combine(total, halved<T, combine, LANES>(lanes));
  }
  for (int64_t k = 0; k < count % LANES; k++) total = combine(total, terms[whole + k]);
  return total;
}

// glibc has vectorized forms of the functions below, but declares them only under -ffast-math.
#if defined(__x86_64__) && !defined(__clang__) && defined(__GLIBC__) && __GLIBC_MINOR__ >= 35
#define VECTORIZED __attribute__((simd("notinbranch")))
#else
#define VECTORIZED
#endif
#define UNARY(name) extern "C" VECTORIZED float name##f(float) noexcept; \
                    extern "C" VECTORIZED double name(double) noexcept;
#define BINARY(name) extern "C" VECTORIZED float name##f(float, float) noexcept; \
                     extern "C" VECTORIZED double name(double, double) noexcept;
UNARY(exp) UNARY(exp2) UNARY(expm1) UNARY(log) UNARY(log2) UNARY(log1p) UNARY(cbrt) UNARY(erf)
UNARY(erfc) UNARY(sin) UNARY(cos) UNARY(tan) UNARY(asin) UNARY(acos) UNARY(atan) UNARY(sinh)
UNARY(cosh) UNARY(tanh) UNARY(asinh) UNARY(acosh) UNARY(atanh) BINARY(pow) BINARY(atan2)

// Defines the function that XLA calls. build.py points `runtime` to run_kernel in runtime.cc.
#define HANDLER(...)                                                       \
  extern "C" {                                                             \
  __attribute__((visibility("default"))) void* (*runtime)(void*, const Kernel*); \
  }                                                                        \
  EXPORT void* handler(void* frame) {                                      \
    static const Kernel kernel = {__VA_ARGS__};                            \
    return runtime(frame, &kernel);                                        \
  }
