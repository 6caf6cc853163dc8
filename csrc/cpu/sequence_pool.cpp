// A task is one sequence, or in a small batch a slice of its columns, and threads take even shares
// of the rows. Each column is reduced in order, so neither strides nor threads change a bit.
#include "sequence_pool.h"

#include "cpu/elements.h"
#include "cpu/rows.h"

namespace tx::cpu {
namespace {

constexpr int64_t kSliceStep = 64;  // columns

struct Task {
  Span span;
  Strided slots;
  Row pooled;
  int32_t* winners;
};

// Calls make_worker() on each thread, and its result on that thread's tasks.
template <class RowsIn, class MakeWorker>
void share_tasks(const SequencePoolParams& p, RowsIn rows_in, MakeWorker make_worker) {
  const int64_t batch = p.sequences.batch, columns = p.tokens.columns;
  const auto cost = [&](const Span& span) { return rows_in(span) + 2; };
  int64_t rows = 0;
  for (int64_t i = 0; i < batch; ++i) rows += cost(p.sequences[i]);
  const int64_t workers = threads_for(double(rows) * (columns + kLanes<float>), 65536);
  const int64_t wanted = workers == 1 ? 1 : ceil_div(2 * workers, batch);
  const int64_t width = round_up(ceil_div(columns, wanted), kSliceStep);
  const int64_t share = ceil_div(rows * ceil_div(columns, width), workers);
  run_workers(workers, [&](int64_t worker) {
    auto run = make_worker(width);
    int64_t before = 0;
    for (int64_t first = 0; first < columns; first += width) {
      for (int64_t i = 0; i < batch; ++i) {
        const Span span = p.sequences[i];
        const int64_t middle = before + cost(span) / 2 - worker * share;
        before += cost(span);
        if (middle >= share) return;
        if (middle < 0) continue;
        run(Task{span, p.slots(i, span).some_columns(first, width), p.pooled[i].from(first),
                 p.mode == Pooling::Max ? p.winners + i * columns + first : nullptr});
      }
    }
  });
}

// The running result of a vector of columns.
template <class T, bool Max>
struct Running {
  Vec<T> value = splat(Max ? -kInfinity<T> : T{0});
  Vec<IntFor<T>> winner = splat(IntFor<T>{0});

  TX_INLINE void take(Vec<T> x, int64_t position) {
    if constexpr (Max) {
      const auto stays = (x <= value) | (value != value);  // the first NaN beats everything
      winner = stays ? winner : splat(IntFor<T>(position));
      value = stays ? value : x;
    } else {
      value += x;
    }
  }
};

// A few rows at a time, so that memory is read in order.
template <class T, class State>
TX_INLINE void reduce_rows(const Strided& rows, State* states) {
  const auto take_rows = [&]<int Count>(int64_t first) TX_INLINE_LAMBDA {
    for_each_vector<T>(rows.columns, [&](int64_t i, auto extent) TX_INLINE_LAMBDA {
      State state = states[i / kLanes<T>];
      TX_UNROLL
      for (int k = 0; k < Count; ++k) state.take(load_as<T>(rows[first + k], i, extent), first + k);
      states[i / kLanes<T>] = state;
    });
  };
  int64_t row = 0;
  for (; row + 4 <= rows.rows; row += 4) take_rows.template operator()<4>(row);
  for (; row < rows.rows; ++row) take_rows.template operator()<1>(row);
}

// For columns that lie along memory, as a convolution leaves them: squares are transposed.
template <class T, class State>
void reduce_columns(const Strided& columns, State* states) {
  for (int64_t first = 0; first < columns.rows; first += kLanes<T>) {
    State state = states[first / kLanes<T>];
    Row lines[kLanes<T>];
    for (int k = 0; k < kLanes<T>; ++k) lines[k] = columns[std::min(first + k, columns.rows - 1)];
    for_each_vector<T>(columns.columns, [&](int64_t i, auto extent) {
      Vec<T> square[kLanes<T>];
      TX_UNROLL
      for (int k = 0; k < kLanes<T>; ++k)
        square[k] = load_as<T>({lines[k].data, 1, columns.dtype}, i, extent);
      transpose(square);
      TX_UNROLL
      for (int k = 0; k < kLanes<T>; ++k) {
        if (k < lanes_in(extent, kLanes<T>)) state.take(square[k], i + k);
      }
    });
    states[first / kLanes<T>] = state;
  }
}

template <class T, class State>
void reduce_block(const Strided& rows, State* states) {
  if (rows.column_stride == 1 && rows.dtype == kDtype<T>) {  // the same call, with both constant
    reduce_rows<T>({rows.data, kDtype<T>, rows.rows, rows.columns, rows.row_stride, 1}, states);
  } else if (rows.row_stride == 1 && rows.rows >= kLanes<T> / 2) {
    reduce_columns<T>(rows.transposed(), states);
  } else {
    reduce_rows<T>(rows, states);
  }
}

// `states` has room for two rows of them.
template <class T, bool Max>
void pool(const SequencePoolParams& p, const Task& task, Running<T, Max>* states) {
  const auto [begin, end] = p.range(task.span.length);
  const Strided rows = task.slots.some_rows(begin, end - begin);
  const int64_t vectors = ceil_div(rows.columns, kLanes<T>);
  const int64_t block = Max ? rows.rows : SequencePoolParams::kBlockTerms;
  std::fill_n(states, vectors, Running<T, Max>());
  reduce_block<T>(rows.some_rows(0, block), states);
  for (int64_t first = block; first < rows.rows; first += block) {
    std::fill_n(states + vectors, vectors, Running<T, Max>());
    reduce_block<T>(rows.some_rows(first, block), states + vectors);
    for (int64_t i = 0; i < vectors; ++i) states[i].value += states[vectors + i].value;
  }
  const T divisor = p.divisor<T>(task.span.length);
  for_each_vector<T>(rows.columns, [&](int64_t i, auto extent) {
    const auto [value, winner] = states[i / kLanes<T>];
    store_as(task.pooled, i, rows.rows ? value / divisor : Vec<T>{}, extent);
    if constexpr (Max) {
      const auto narrow = __builtin_convertvector(winner, Vec<int32_t, kLanes<T>>);
      store(task.winners + i, narrow - int32_t(rows.rows == 0), extent);
    }
  });
}

template <class T, bool Max>
void forward(const SequencePoolParams& p) {
  const auto rows_in = [&](const Span& span) {
    const auto [begin, end] = p.range(span.length);
    return end - begin;
  };
  share_tasks(p, rows_in, [&](int64_t width) {
    return [&p, states = Buffer<Running<T, Max>>(2 * width / kLanes<T>)](const Task& task) {
      pool<T, Max>(p, task, states);
    };
  });
}

void clear(const Strided& rows) {
  if (rows.row_stride == rows.columns) return write_zeros(rows[0], rows.rows * rows.columns);
  for (int64_t row = 0; row < rows.rows; ++row) write_zeros(rows[row], rows.columns);
}

// Bits is as wide as an element.
template <class Bits>
void scatter(const Task& task) {
  const auto* grads = reinterpret_cast<const Bits*>(task.pooled.data);
  auto* const to = reinterpret_cast<Bits*>(task.slots.data);
  for (int64_t i = 0; i < task.slots.columns; ++i) {
    const int64_t winner = task.winners[i];
    if (winner >= 0 && winner < task.span.length) {
      to[winner * task.slots.row_stride + i] = grads[i * task.pooled.step];
    }
  }
}

template <class T>
void spread(const SequencePoolParams& p, const Task& task) {
  const Strided& slots = task.slots;
  const int64_t size = size_of(slots.dtype);
  const auto [begin, end] = p.range(task.span.length);
  if (p.mode == Pooling::Max || begin == end) {
    clear(slots);
    if (p.mode != Pooling::Max) return;
    return size == 2 ? scatter<uint16_t>(task) : scatter<IntFor<T>>(task);
  }
  clear(slots.some_rows(0, begin));
  const T divisor = p.divisor<T>(task.span.length);
  const Row first = slots[begin];
  for_each_vector<T>(slots.columns, [&](int64_t i, auto extent) {
    store_as(first, i, load_as<T>(task.pooled, i, extent) / divisor, extent);
  });
  // Where rows touch, the block that is copied doubles while it fits the first-level cache.
  const int64_t bytes = slots.columns * size;
  const int64_t most = slots.row_stride == slots.columns ? ceil_div(4096, bytes) : 1;
  for (int64_t row = begin + 1, count; row < end; row += count) {
    count = std::min({row - begin, end - row, most});
    std::memcpy(slots[row].data, first.data, count * bytes);
  }
  clear(slots.some_rows(end, slots.rows));
}

}  // namespace
}  // namespace tx::cpu

void tx::sequence_pool_forward(const SequencePoolParams& p, const Device&) {
  with_compute_type(p.tokens.dtype, [&]<class T>(T) {
    p.mode == Pooling::Max ? cpu::forward<T, true>(p) : cpu::forward<T, false>(p);
  });
}

void tx::sequence_pool_backward(const SequencePoolParams& p, const Device&) {
  using namespace cpu;
  with_compute_type(p.tokens.dtype, [&]<class T>(T) {
    share_tasks(
        p, [](const Span& span) { return span.slots; },
        [&](int64_t) { return [&](const Task& task) { spread<T>(p, task); }; });
  });
}
