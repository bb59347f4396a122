// What runtime.cc and bags.cc share: XLA's calling convention, threads, grouping ids and pooling.
// It is built against the header of the installed jaxlib, whose structs differ between releases.
#pragma once
#include <fenv.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>

#include <type_traits>

#include "kernel.h"
#include "xla/ffi/api/c_api.h"

namespace {

using Frame = XLA_FFI_CallFrame;
using Buffer = XLA_FFI_Buffer;

// The number of elements in one piece of work. Work is cut into the same pieces whatever the number
// of threads, so the results do not depend on that number.
constexpr int64_t DENSE_PIECE = 32768, LONG_DENSE_PIECE = 8 * DENSE_PIECE;
constexpr int64_t SPARSE_PIECE = 8192, MAX_ROWS_PER_PIECE = 512;

// XLA's calling convention.

// XLA first calls a handler only to ask which version of the interface it was built for.
bool answered_metadata(Frame* frame) {
  if (!frame->extension_start || frame->extension_start->type != XLA_FFI_Extension_Metadata) {
    return false;
  }
  XLA_FFI_Metadata* metadata = ((XLA_FFI_Metadata_Extension*)frame->extension_start)->metadata;
  metadata->api_version = {XLA_FFI_Api_Version_STRUCT_SIZE, nullptr, XLA_FFI_API_MAJOR,
                           XLA_FFI_API_MINOR};
  metadata->traits = 0;
  return true;
}

XLA_FFI_Error* out_of_memory(Frame* frame) {
  XLA_FFI_Error_Create_Args args = {XLA_FFI_Error_Create_Args_STRUCT_SIZE, nullptr,
                                    "gradtx: a native kernel ran out of memory",
                                    XLA_FFI_Error_Code_RESOURCE_EXHAUSTED};
  return frame->api->XLA_FFI_Error_Create(&args);
}

void discard(Frame* frame, XLA_FFI_Error* error) {
  XLA_FFI_Error_Destroy_Args args = {XLA_FFI_Error_Destroy_Args_STRUCT_SIZE, nullptr, error};
  frame->api->XLA_FFI_Error_Destroy(&args);
}

const Buffer& argument(Frame* frame, int64_t n) { return *(Buffer*)frame->args.args[n]; }
const Buffer& result(Frame* frame, int64_t n) { return *(Buffer*)frame->rets.rets[n]; }

template <class T> const T* attribute(Frame* frame, int64_t n) {
  return (const T*)((XLA_FFI_Array*)frame->attrs.attrs[n])->data;
}

int64_t row_bytes(const Buffer& buffer) {
  int64_t bytes = 1;
  switch (buffer.dtype) {
    case XLA_FFI_DataType_F64: bytes = 8; break;
    case XLA_FFI_DataType_F32: bytes = 4; break;
    default: bytes = 2;  // Only floats come here.
  }
  for (int64_t axis = 1; axis < buffer.rank; axis++) bytes *= buffer.dims[axis];
  return bytes;
}

int64_t id_at(const Buffer& ids, int64_t n) {
  return ids.dtype == XLA_FFI_DataType_S64 ? ((int64_t*)ids.data)[n] : ((int32_t*)ids.data)[n];
}

void set_id(const Buffer& ids, int64_t n, int64_t id) {
  if (ids.dtype == XLA_FFI_DataType_S64) ((int64_t*)ids.data)[n] = id;
  else ((int32_t*)ids.data)[n] = (int32_t)id;
}

template <class T> struct Scratch {
  T* data;
  explicit Scratch(int64_t count) : data((T*)malloc((count + 1) * sizeof(T))) {}
  Scratch(const Scratch&) = delete;
  ~Scratch() { free(data); }
  T& operator[](int64_t n) const { return data[n]; }
};

// Threads. The caller takes pieces too, so it never waits for a worker that has not started.
// A worker may even start after the call has returned. It then finds no piece left, and touches
// only the Job, which is reference-counted by `holders`.

struct Job {
  void (*work)(const void* context, int64_t piece, int64_t worker);
  const void* context;
  int64_t pieces, taken, finished, workers, holders;
  fenv_t rounding;  // The caller's floating-point mode, so all threads treat subnormals alike.
};

void take_pieces(Job* job, int64_t worker) {
  int64_t piece, done = 0;
  while ((piece = __atomic_fetch_add(&job->taken, 1, __ATOMIC_RELAXED)) < job->pieces) {
    job->work(job->context, piece, worker);
    done++;
  }
  __atomic_fetch_add(&job->finished, done, __ATOMIC_RELEASE);
}

void release(Job* job) {
  if (__atomic_sub_fetch(&job->holders, 1, __ATOMIC_ACQ_REL) == 0) free(job);
}

void run_worker(void* data) {
  Job* job = (Job*)data;
  fenv_t own;
  fegetenv(&own);
  fesetenv(&job->rounding);
  take_pieces(job, __atomic_fetch_add(&job->workers, 1, __ATOMIC_RELAXED));
  fesetenv(&own);
  release(job);
}

int64_t workers_for(Frame* frame, int64_t pieces) {
  int64_t threads = 1;
  XLA_FFI_ThreadPool_NumThreads_Args args = {XLA_FFI_ThreadPool_NumThreads_Args_STRUCT_SIZE,
                                             nullptr, frame->ctx, &threads};
  if (pieces < 4) return 1;
  if (XLA_FFI_Error* error = frame->api->XLA_FFI_ThreadPool_NumThreads(&args)) {
    discard(frame, error);
  }
  return maximum<int64_t>(1, minimum(threads, pieces / 2));
}

// Calls work(piece, worker) for each piece, with worker below `workers`.
template <class Work>
void in_parallel(Frame* frame, int64_t pieces, int64_t workers, const Work& work) {
  Job* job = workers > 1 ? (Job*)malloc(sizeof(Job)) : nullptr;
  if (!job) {
    for (int64_t piece = 0; piece < pieces; piece++) work(piece, 0);
    return;
  }
  auto call = [](const void* context, int64_t piece, int64_t worker) {
    (*(const Work*)context)(piece, worker);
  };
  *job = {call, &work, pieces, 0, 0, 1, workers, {}};
  fegetenv(&job->rounding);
  for (int64_t n = 1; n < workers; n++) {
    XLA_FFI_ThreadPool_Schedule_Args args = {XLA_FFI_ThreadPool_Schedule_Args_STRUCT_SIZE, nullptr,
                                             frame->ctx, run_worker, job};
    if (XLA_FFI_Error* error = frame->api->XLA_FFI_ThreadPool_Schedule(&args)) {
      discard(frame, error);
      __atomic_sub_fetch(&job->holders, 1, __ATOMIC_ACQ_REL);
    }
  }
  take_pieces(job, 0);
  for (int spins = 0; __atomic_load_n(&job->finished, __ATOMIC_ACQUIRE) < pieces; spins++) {
    if (spins > 1000) sched_yield();
  }
  release(job);
}

int64_t pieces_of(int64_t count, int64_t each) { return (count + each - 1) / each; }

int64_t rows_per_sparse_piece(int64_t width) {
  return minimum(MAX_ROWS_PER_PIECE, pieces_of(SPARSE_PIECE, maximum<int64_t>(width, 1)));
}

// A vector of ids, and the bags that they are in, if any.
struct Members {
  const Buffer& ids;
  const int32_t* index;
  const Buffer* weights;
  int64_t bags;

  // The ids are the operand at `first`. `count` operands in all belong to them.
  Members(Frame* frame, int64_t first, int64_t count, int64_t bags)
      : ids(argument(frame, first)),
        index(count > 1 ? (const int32_t*)argument(frame, first + 1).data : nullptr),
        weights(count > 2 ? &argument(frame, first + 2) : nullptr), bags(bags) {}

  int64_t size() const { return ids.dims[0]; }
  bool is_in_a_bag(int64_t n) const { return index[n] >= 0 && index[n] < bags; }
};

// Terms sorted by group, and within a group in their original order.
struct Terms {
  Scratch<int32_t> starts, sources;
  Scratch<double> weights;

  Terms(int64_t count, int64_t groups) : starts(groups + 2), sources(count + 1), weights(count) {}
  bool has_memory() const { return starts.data && sources.data && weights.data; }

  // Position n is a term of group(n), unless that is negative, and reads the row source(n).
  template <class Group, class Source>
  void sort(const Members& members, int64_t groups, const Group& group, const Source& source) {
    memset(starts.data, 0, (groups + 2) * sizeof(int32_t));
    for (int64_t n = 0; n < members.size(); n++) starts[group(n) + 2]++;
    // A counting sort: starts[g + 1] begins at the start of group g, and advances to its end.
    starts[1] = 0;
    for (int64_t g = 0; g < groups; g++) starts[g + 2] += starts[g + 1];
    const Buffer* given = members.weights;
    for (int64_t n = 0; n < members.size(); n++) {
      if (group(n) < 0) continue;
      const int32_t at = starts[group(n) + 1]++;
      sources[at] = source(n);
      if (!given) continue;
      if (given->dtype == XLA_FFI_DataType_F64) weights[at] = ((const double*)given->data)[n];
      else ((float*)weights.data)[at] = ((const float*)given->data)[n];
    }
    sources[starts[groups]] = 0;  // A last group with no terms still prefetches its first one.
  }
};

// Finds the distinct ids with a hash table. No id outside the table reaches a kernel.
struct Grouping {
  int64_t bits, distinct = 0;
  Scratch<int64_t> ids;
  Scratch<int32_t> places, group_at, buckets;
  Terms terms;

  Grouping(int64_t count, int64_t bags)
      : bits(65 - __builtin_clzll(count | 1)), ids(count), places(count), group_at(count),
        buckets((int64_t)1 << bits), terms(count, maximum(count, bags)) {}

  bool has_memory() const {
    return ids.data && places.data && group_at.data && buckets.data && terms.has_memory();
  }

  // With `nearest`, an id outside the table names the nearest row. Otherwise it is dropped.
  void find(const Members& members, int64_t table_rows, bool nearest) {
    const uint64_t mask = ((uint64_t)1 << bits) - 1;
    memset(buckets.data, -1, (mask + 1) * sizeof(int32_t));
    int32_t found = 0;
    for (int64_t n = 0; n < members.size(); n++) {
      int64_t id = id_at(members.ids, n);
      if (nearest) id = maximum<int64_t>(0, minimum(id, table_rows - 1));
      group_at[n] = -1;
      if (id < 0 || id >= table_rows) continue;
      uint64_t at = ((uint64_t)id * 0x9E3779B97F4A7C15) >> (64 - bits);
      while (buckets[at] >= 0 && ids[buckets[at]] != id) at = (at + 1) & mask;
      if (buckets[at] < 0) ids[found] = id, places[found] = (int32_t)n, buckets[at] = found++;
      group_at[n] = buckets[at];
    }
    distinct = found;
  }

  // Returns the distinct rows, each with the terms of its gradient.
  Rows gradient(const Members& members) {
    const int32_t* index = members.index;
    auto group = [&](int64_t n) { return !index || members.is_in_a_bag(n) ? group_at[n] : -1; };
    terms.sort(members, distinct, group, [&](int64_t n) { return index ? index[n] : (int32_t)n; });
    return {ids.data, places.data, terms.starts.data, terms.sources.data,
            members.weights ? terms.weights.data : nullptr, nullptr};
  }
};

// Sums the bags from `begin` up to `end`. `row(k)` is the row of term k, and `wide` converts it.
template <class T, class Row, class Wide>
void add_bags(T* out, int64_t width, const Terms& terms, const Members& members, int64_t begin,
              int64_t end, const Row& row, const Wide& wide) {
  const int32_t last = terms.starts[end];
  const T* weights = members.weights ? (const T*)terms.weights.data : nullptr;
  const int32_t first = terms.starts[begin];
  for (int32_t k = first; k < last && k < first + 2 * AHEAD; k++) prefetch(row(k), width);
  for (int64_t bag = begin; bag < end; bag++) {
    add_terms(out + bag * width, width, terms.starts[bag], terms.starts[bag + 1], weights, row,
              wide, [&](int32_t k) {
                if (k + 2 * AHEAD < last) prefetch(row(k + 2 * AHEAD), width);
              });
  }
}

// Calls add_bags on every bag, in pieces of about equal work.
template <class T, class Row, class Wide>
void pool_bags(Frame* frame, int64_t threads, T* out, int64_t width, const Terms& terms,
               const Members& members, const Row& row, const Wide& wide) {
  const int64_t each = pieces_of(4 * SPARSE_PIECE, (members.size() / members.bags + 1) * width);
  const int64_t pieces = pieces_of(members.bags, each);
  in_parallel(frame, pieces, minimum(threads, workers_for(frame, pieces)), [&](int64_t n, int64_t) {
    const int64_t end = minimum((n + 1) * each, members.bags);
    add_bags(out, width, terms, members, n * each, end, row, wide);
  });
}

}  // namespace
