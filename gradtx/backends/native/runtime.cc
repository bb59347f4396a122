// The runtime that calls every generated kernel, and the lookup of single rows.
#include <sys/mman.h>

#include "runtime.h"

namespace {

// glibc maps a large step's scratch memory afresh in every step, and faulting it in 4 kB at a time
// takes longer than the lookups. So this asks for 2 MB pages under a lookup's result, and as far
// again on each side, where XLA puts what it computes from the rows. A hint changes no data.
void prefer_huge_pages(const Buffer& rows) {
  const uintptr_t page = 2 << 20, start = (uintptr_t)rows.data;
  const uintptr_t bytes = rows.dims[0] * row_bytes(rows);
  if (bytes < page / 2) return;
  const uintptr_t first = (start - bytes) & -page, end = (start + 2 * bytes + page - 1) & -page;
  madvise((void*)first, end - first, MADV_HUGEPAGE);
}

// Kernels. The operands are the shared numbers, and then each leaf's inputs. A sparse leaf's are
// followed by its ids, and if it has bags by each id's bag and perhaps its weight. The results are
// each leaf's outputs, followed by its coalesced ids if any output holds coalesced rows.

// The call's FFI attributes, which call.py passes: `sizes`, and a `Table` for each sparse leaf.
struct Sizes {
  int64_t first_leaf, leaves, rows, width, widths[];
};

struct Table {
  int64_t rows, bags;
};

struct Operands {
  const Kernel& kernel;
  const Sizes& sizes;
  const int64_t inputs, outputs;  // Of each leaf.
  Scratch<void*> in, out;
  Operands(Frame* frame, const Kernel& kernel, const Sizes& sizes)
      : kernel(kernel), sizes(sizes), inputs((frame->args.size - kernel.numbers) / sizes.leaves),
        outputs(frame->rets.size / sizes.leaves), in(frame->args.size), out(frame->rets.size) {
    for (int64_t n = 0; in.data && n < frame->args.size; n++) in[n] = argument(frame, n).data;
    for (int64_t n = 0; out.data && n < frame->rets.size; n++) out[n] = result(frame, n).data;
  }
  Leaf leaf(int64_t n) const {
    return {in.data, sizes.first_leaf + n, in.data + kernel.numbers + n * inputs,
            out.data + n * outputs, sizes.widths, {}};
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
      kernel.run(operands.leaf(n), begin, end);
    }
  });
}

// The step of one table.
struct SparseStep {
  Frame* frame;
  const Operands& operands;
  const Kernel& kernel;
  const int64_t number, threads;
  const Table table;
  const Members members;
  Grouping& groups;

  SparseStep(Frame* frame, const Operands& operands, int64_t n, int64_t threads, Grouping& groups)
      : frame(frame), operands(operands), kernel(operands.kernel), number(n), threads(threads),
        table(attribute<Table>(frame, 1)[n]),
        members(frame, kernel.numbers + n * operands.inputs + kernel.inputs,
                operands.inputs - kernel.inputs, table.bags),
        groups(groups) {}

  const Buffer& output(int64_t k) const { return result(frame, number * operands.outputs + k); }

  bool run() {
    const bool reads = kernel.form == READS_ROWS;
    if (reads) prefer_huge_pages(output(0));
    groups.find(members, table.rows, reads && !members.index);
    Leaf leaf = operands.leaf(number);
    if (reads && members.index) return pool(leaf);
    leaf.rows = groups.gradient(members);
    if (!reads && members.size() >= table.rows) {  // Coalesced arrays are then indexed by id.
      for (int64_t r = 0; r < groups.distinct; r++) groups.places[r] = (int32_t)groups.ids[r];
    }
    if (kernel.coalesced && !reads) write_padding(leaf.rows);
    return over_rows(leaf, reads);
  }

  bool over_rows(const Leaf& leaf, bool repeats) const {
    const int64_t each = rows_per_sparse_piece(operands.sizes.width) * (threads > 1 ? 1 : 4096);
    const int64_t pieces = pieces_of(groups.distinct, each);
    const int64_t workers = minimum(threads, workers_for(frame, pieces));
    const int64_t stride = operands.sizes.width + 16;  // No false sharing.
    Scratch<double> sums(workers * stride);
    if (!sums.data) return false;
    in_parallel(frame, pieces, workers, [&](int64_t piece, int64_t worker) {
      Leaf own = leaf;
      own.rows.sum = sums.data + worker * stride;
      const int64_t begin = piece * each, end = minimum(begin + each, groups.distinct);
      kernel.run(own, begin, end);
      if (repeats) write_repeats(leaf.rows, begin, end);
    });
    return true;
  }

  // Computes each distinct row once, into scratch memory, and then sums the bags from there.
  bool pool(Leaf leaf) {
    const Buffer& out = output(0);
    const int64_t bytes = row_bytes(out);
    Scratch<char> rows(groups.distinct * bytes);
    void* target = rows.data;
    leaf.out = &target;
    leaf.rows = {groups.ids.data, nullptr, nullptr, nullptr, nullptr, nullptr};
    if (!rows.data || !over_rows(leaf, false)) return false;
    auto bag = [&](int64_t n) {
      return groups.group_at[n] >= 0 && members.is_in_a_bag(n) ? members.index[n] : -1;
    };
    groups.terms.sort(members, members.bags, bag, [&](int64_t n) { return groups.group_at[n]; });
    auto add = [&](auto* sums) {
      using T = std::remove_pointer_t<decltype(sums)>;
      auto row = [&](int32_t k) { return (const T*)(rows.data + groups.terms.sources[k] * bytes); };
      pool_bags(frame, threads, sums, bytes / sizeof(T), groups.terms, members, row,
                [](T x) { return x; });
    };
    out.dtype == XLA_FFI_DataType_F64 ? add((double*)out.data) : add((float*)out.data);
    return true;
  }

  // Writes the coalesced ids, and zeroes the output rows that are padding.
  void write_padding(const Rows& rows) const {
    const Buffer& ids = output(kernel.outputs);
    for (int64_t n = 0; n < ids.dims[0]; n++) set_id(ids, n, -1);
    for (int64_t r = 0; r < groups.distinct; r++) set_id(ids, position_of(rows, r), rows.ids[r]);
    for (int k = kernel.outputs - kernel.coalesced; k < kernel.outputs; k++) {
      const int64_t bytes = row_bytes(output(k));
      for (int64_t n = 0; n < ids.dims[0]; n++) {
        if (id_at(ids, n) < 0) memset((char*)output(k).data + n * bytes, 0, bytes);
      }
    }
  }

  // Copies each row that a READS_ROWS kernel has computed to the other positions of its id.
  void write_repeats(const Rows& rows, int64_t begin, int64_t end) const {
    for (int k = kernel.outputs - kernel.coalesced; k < kernel.outputs; k++) {
      char* out = (char*)output(k).data;
      const int64_t bytes = row_bytes(output(k));
      for (int64_t r = begin; r < end; r++) {
        for (int32_t at = rows.starts[r]; at < rows.starts[r + 1]; at++) {
          const int64_t position = rows.sources[at], first = position_of(rows, r);
          set_id(output(kernel.outputs), position, rows.ids[r]);
          if (position != first) memcpy(out + position * bytes, out + first * bytes, bytes);
        }
      }
    }
  }
};

// If there are enough tables, each thread takes whole ones, and so groups ids in parallel too.
// Otherwise all threads share each table. Either way a row's arithmetic is the same.
bool run_sparse(Frame* frame, const Operands& operands) {
  const int64_t tables = operands.sizes.leaves, threads = workers_for(frame, INT32_MAX);
  const bool whole = tables >= 2 * threads;
  bool succeeded = true;
  in_parallel(frame, tables, whole ? threads : 1, [&](int64_t n, int64_t) {
    const int64_t ids = operands.kernel.numbers + n * operands.inputs + operands.kernel.inputs;
    Grouping groups(argument(frame, ids).dims[0], attribute<Table>(frame, 1)[n].bags);
    SparseStep step(frame, operands, n, whole ? 1 : threads, groups);
    if (!groups.has_memory() || !step.run()) {
      __atomic_store_n(&succeeded, false, __ATOMIC_RELAXED);
    }
  });
  return succeeded;
}

}  // namespace

EXPORT void* run_kernel(Frame* frame, const Kernel* kernel) {
  if (answered_metadata(frame)) return nullptr;
  const Sizes& sizes = *attribute<Sizes>(frame, 0);
  const Operands operands(frame, *kernel, sizes);
  if (!operands.in.data || !operands.out.data) return out_of_memory(frame);
  if (kernel->form != DENSE) return run_sparse(frame, operands) ? nullptr : out_of_memory(frame);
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
  prefer_huge_pages(result(frame, 0));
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
