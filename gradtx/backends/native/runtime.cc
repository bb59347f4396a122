// The runtime that all kernels share: XLA's calling convention, threads, grouping ids, and lookups.
// It is built against the header of the installed jaxlib, whose structs differ between releases.
#include <fenv.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>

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

// Kernels. The operands are the shared numbers, then each leaf's inputs, then a sparse leaf's ids.
// The results are each leaf's outputs, then the coalesced ids if any output holds coalesced rows.

// The call's only FFI attribute: the `sizes` vector that call.py passes.
struct Sizes {
  int64_t first_leaf, leaves, rows, width, widths[];
};

struct Operands {
  Scratch<void*> in, out;
  explicit Operands(Frame* frame) : in(frame->args.size), out(frame->rets.size) {
    for (int64_t n = 0; in.data && n < frame->args.size; n++) in[n] = argument(frame, n).data;
    for (int64_t n = 0; out.data && n < frame->rets.size; n++) out[n] = result(frame, n).data;
  }
  Leaf leaf(const Kernel& kernel, const Sizes& sizes, int64_t n) const {
    return {in.data, sizes.first_leaf + n, in.data + kernel.numbers + n * kernel.inputs,
            out.data + n * kernel.outputs, sizes.widths, {}};
  }
};

void run_dense(Frame* frame, const Kernel& kernel, const Sizes& sizes, const Operands& operands) {
  // A piece is part of one large leaf, or several small ones. Long pieces stream faster.
  const bool is_long = sizes.rows * sizes.width >= 4 * LONG_DENSE_PIECE;
  const int64_t rows_per_piece = pieces_of(is_long ? LONG_DENSE_PIECE : DENSE_PIECE, sizes.width);
  const int64_t parts = pieces_of(sizes.rows, rows_per_piece);
  const int64_t leaves_per_piece = maximum<int64_t>(1, rows_per_piece / sizes.rows);
  const int64_t pieces = parts * pieces_of(sizes.leaves, leaves_per_piece);
  in_parallel(frame, pieces, workers_for(frame, pieces), [&](int64_t piece, int64_t) {
    const int64_t first = piece / parts * leaves_per_piece;
    const int64_t begin = piece % parts * rows_per_piece;
    for (int64_t n = first; n < minimum(first + leaves_per_piece, sizes.leaves); n++) {
      const int64_t end = minimum(begin + rows_per_piece, sizes.rows);
      kernel.run(operands.leaf(kernel, sizes, n), begin, end);
    }
  });
}

// Groups the positions of equal ids. No id outside the table reaches a kernel.
struct Grouping {
  int64_t count, bits, distinct = 0;
  Scratch<int64_t> ids;
  Scratch<int32_t> starts, positions, group_at, buckets;

  explicit Grouping(int64_t count)
      : count(count), bits(66 - __builtin_clzll(count | 1)), ids(count), starts(count + 2),
        positions(count), group_at(count), buckets((int64_t)1 << bits) {}

  bool has_memory() const {
    return ids.data && starts.data && positions.data && group_at.data && buckets.data;
  }

  // Groups equal ids with a hash table, and then sorts their positions by group.
  // With `nearest`, an id outside the table names the nearest row. Otherwise it is dropped.
  void fill(const Buffer& given, int64_t table_rows, bool nearest) {
    const uint64_t mask = ((uint64_t)1 << bits) - 1;
    memset(buckets.data, -1, (mask + 1) * sizeof(int32_t));
    memset(starts.data, 0, (count + 2) * sizeof(int32_t));
    for (int64_t n = 0; n < count; n++) {
      int64_t id = id_at(given, n);
      if (nearest) id = maximum<int64_t>(0, minimum(id, table_rows - 1));
      group_at[n] = -1;
      if (id < 0 || id >= table_rows) continue;
      uint64_t at = ((uint64_t)id * 0x9E3779B97F4A7C15) >> (64 - bits);
      while (buckets[at] >= 0 && ids[buckets[at]] != id) at = (at + 1) & mask;
      if (buckets[at] < 0) ids[buckets[at] = (int32_t)distinct++] = id;
      starts[(group_at[n] = buckets[at]) + 2]++;
    }
    // A counting sort: starts[g + 1] begins at the start of group g, and advances to its end.
    for (int64_t g = 0; g < distinct; g++) starts[g + 2] += starts[g + 1];
    for (int64_t n = 0; n < count; n++) {
      if (group_at[n] >= 0) positions[starts[group_at[n] + 1]++] = (int32_t)n;
    }
  }
};

// Writes the coalesced ids, and zeroes the output rows that are padding.
void write_padding(Frame* frame, const Kernel& kernel, const Rows& rows, int64_t distinct) {
  const Buffer& ids = result(frame, kernel.outputs);
  for (int64_t n = 0; n < ids.dims[0]; n++) set_id(ids, n, -1);
  for (int64_t r = 0; r < distinct; r++) set_id(ids, position_of(rows, r), rows.ids[r]);
  for (int k = kernel.outputs - kernel.coalesced; k < kernel.outputs; k++) {
    const int64_t bytes = row_bytes(result(frame, k));
    for (int64_t n = 0; n < ids.dims[0]; n++) {
      if (id_at(ids, n) < 0) memset((char*)result(frame, k).data + n * bytes, 0, bytes);
    }
  }
}

// Copies each row that a READS_ROWS kernel has computed to the other positions of its id.
void write_repeats(Frame* frame, const Kernel& kernel, const Rows& rows, int64_t begin,
                   int64_t end) {
  for (int k = kernel.outputs - kernel.coalesced; k < kernel.outputs; k++) {
    char* out = (char*)result(frame, k).data;
    const int64_t bytes = row_bytes(result(frame, k));
    for (int64_t r = begin; r < end; r++) {
      for (int32_t at = rows.starts[r]; at < rows.starts[r + 1]; at++) {
        const int64_t position = rows.positions[at], first = position_of(rows, r);
        set_id(result(frame, kernel.outputs), position, rows.ids[r]);
        if (position != first) memcpy(out + position * bytes, out + first * bytes, bytes);
      }
    }
  }
}

bool run_sparse(Frame* frame, const Kernel& kernel, const Sizes& sizes, const Operands& operands) {
  const Buffer& ids = argument(frame, frame->args.size - 1);
  Grouping groups(ids.dims[0]);
  if (!groups.has_memory()) return false;
  const bool reads = kernel.form == READS_ROWS;
  groups.fill(ids, sizes.rows, reads);
  Leaf leaf = operands.leaf(kernel, sizes, 0);
  leaf.rows = {groups.ids.data, groups.starts.data, groups.positions.data,
               !reads && ids.dims[0] >= sizes.rows, nullptr};
  if (kernel.coalesced && !reads) write_padding(frame, kernel, leaf.rows, groups.distinct);

  const int64_t each = rows_per_sparse_piece(sizes.width);
  const int64_t pieces = pieces_of(groups.distinct, each);
  const int64_t workers = workers_for(frame, pieces);
  const int64_t stride = sizes.width + 16;  // No false sharing.
  Scratch<double> sums(workers * stride);
  if (!sums.data) return false;
  in_parallel(frame, pieces, workers, [&](int64_t piece, int64_t worker) {
    Leaf own = leaf;
    own.rows.sum = sums.data + worker * stride;
    const int64_t begin = piece * each, end = minimum(begin + each, groups.distinct);
    kernel.run(own, begin, end);
    if (reads) write_repeats(frame, kernel, leaf.rows, begin, end);
  });
  return true;
}

}  // namespace

EXPORT void* run_kernel(Frame* frame, const Kernel* kernel) {
  if (answered_metadata(frame)) return nullptr;
  const Sizes& sizes = *(const Sizes*)((XLA_FFI_Array*)frame->attrs.attrs[0])->data;
  const Operands operands(frame);
  if (!operands.in.data || !operands.out.data) return out_of_memory(frame);
  if (kernel->form != DENSE) {
    return run_sparse(frame, *kernel, sizes, operands) ? nullptr : out_of_memory(frame);
  }
  run_dense(frame, *kernel, sizes, operands);
  return nullptr;
}

// Gathers rows of a table, which must not be empty. As in XLA, an id outside the table reads the
// nearest row.
EXPORT void* lookup(Frame* frame) {
  if (answered_metadata(frame)) return nullptr;
  const Buffer &table = argument(frame, 0), &ids = argument(frame, 1);
  char* out = (char*)result(frame, 0).data;
  const int64_t bytes = row_bytes(table), count = ids.dims[0], last = table.dims[0] - 1;
  const int64_t each = rows_per_sparse_piece(bytes / 8), pieces = pieces_of(count, each);
  auto row = [&](int64_t n) {
    return (const char*)table.data + maximum<int64_t>(0, minimum(id_at(ids, n), last)) * bytes;
  };
  in_parallel(frame, pieces, workers_for(frame, pieces), [&](int64_t piece, int64_t) {
    const int64_t begin = piece * each, end = minimum(begin + each, count);
    for (int64_t n = begin - 2 * AHEAD; n < end; n++) {
      if (n + 2 * AHEAD < end) prefetch(row(n + 2 * AHEAD), bytes);
      if (n >= begin) memcpy(out + n * bytes, row(n), bytes);
    }
  });
  return nullptr;
}
