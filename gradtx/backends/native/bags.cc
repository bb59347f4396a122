// Pooled lookups, and the norm of their gradient. Only a model that has bags builds this file.
#include "runtime.h"

namespace {

// Returns the norm of a gradient's distinct rows, which it sums as a kernel would.
template <class T> bool norm_of(Frame* frame, const Members& members, long double& norm) {
  const Buffer& values = argument(frame, 0);
  const int64_t width = row_bytes(values) / sizeof(T), each = rows_per_sparse_piece(width);
  Grouping groups(members.size(), 0);
  if (!groups.has_memory()) return false;
  groups.find(members, *attribute<int64_t>(frame, 0), false);
  const Rows rows = groups.gradient(members);
  const int64_t pieces = pieces_of(groups.distinct, each), workers = workers_for(frame, pieces);
  Scratch<T> sums(workers * (width + 32));
  Scratch<long double> totals(pieces);
  if (!sums.data || !totals.data) return false;
  // The squares of floats cannot overflow a double, nor those of doubles a long double.
  using Wide = std::conditional_t<sizeof(T) == 4, double, long double>;
  in_parallel(frame, pieces, workers, [&](int64_t piece, int64_t worker) {
    Rows own = rows;
    own.sum = sums.data + worker * (width + 32);
    Wide lanes[LANES] = {};
    for (int64_t r = piece * each; r < minimum((piece + 1) * each, groups.distinct); r++) {
      const T* row = summed(own, (const T*)values.data, r, width);
      int64_t j = 0;
      for (; j + LANES <= width; j += LANES) {
#pragma omp simd
        for (int64_t k = 0; k < LANES; k++) lanes[k] += (Wide)row[j + k] * row[j + k];
      }
      for (; j < width; j++) lanes[0] += (Wide)row[j] * row[j];
    }
    totals[piece] = 0;
    for (Wide lane : lanes) totals[piece] += lane;
  });
  long double total = 0;
  for (int64_t piece = 0; piece < pieces; piece++) total += totals[piece];
  norm = __builtin_sqrtl(total);
  return true;
}

template <class T> void* write_norm(Frame* frame, const Members& members) {
  long double norm;
  if (!norm_of<T>(frame, members, norm)) return out_of_memory(frame);
  const int64_t size = result(frame, 0).dims[0], used = __builtin_isinf((T)norm) ? size : 1;
  T* out = (T*)result(frame, 0).data;
  for (int64_t n = 0; n < size; n++) out[n] = n < used ? norm / __builtin_sqrtl(used) : 0;
  return nullptr;
}

}  // namespace

// Takes the bags' gradients and their members. The result is an array with the gradient's norm.
EXPORT void* norm(Frame* frame) {
  if (answered_metadata(frame)) return nullptr;
  const Members members(frame, 1, frame->args.size - 1, argument(frame, 0).dims[0]);
  const bool is_double = argument(frame, 0).dtype == XLA_FFI_DataType_F64;
  return is_double ? write_norm<double>(frame, members) : write_norm<float>(frame, members);
}

// Takes a table and the members of some bags, and sums each bag. An id outside the table, or
// outside the bags, adds nothing.
EXPORT void* pool(Frame* frame) {
  if (answered_metadata(frame)) return nullptr;
  const Buffer &table = argument(frame, 0), &out = result(frame, 0);
  const Members members(frame, 1, frame->args.size - 1, out.dims[0]);
  Terms terms(members.size(), members.bags);
  if (!terms.has_memory()) return out_of_memory(frame);
  auto bag = [&](int64_t n) {
    const int64_t id = id_at(members.ids, n);
    return id >= 0 && id < table.dims[0] && members.is_in_a_bag(n) ? members.index[n] : -1;
  };
  terms.sort(members, members.bags, bag, [](int64_t n) { return (int32_t)n; });
  auto add = [&](auto* sums, auto* rows, auto wide) {
    const int64_t width = row_bytes(table) / sizeof(*rows);
    auto row = [&](int32_t k) { return rows + id_at(members.ids, terms.sources[k]) * width; };
    pool_bags(frame, INT32_MAX, sums, width, terms, members, row, wide);
  };
  float* sums = (float*)out.data;
  const uint16_t* halves = (const uint16_t*)table.data;
  switch (table.dtype) {
    case XLA_FFI_DataType_F64:
      add((double*)out.data, (const double*)table.data, [](double x) { return x; });
      break;
    case XLA_FFI_DataType_F32:
      add(sums, (const float*)table.data, [](float x) { return x; });
      break;
    case XLA_FFI_DataType_BF16:
      add(sums, halves, [](uint16_t x) { return from_bfloat16(x); });
      break;
    default: add(sums, halves, [](uint16_t x) { return from_float16(x); });
  }
  return nullptr;
}
