// A block of query rows, and the keys that it has to visit: what forward and backward share.
#pragma once

#include <span>

#include "common/softmax.h"
#include "cpu/attention_plan.h"
#include "cpu/exp.h"
#include "cpu/gemm.h"
#include "cpu/rows.h"

namespace tx::cpu {

// Keys whose scores are held at once.
constexpr int64_t kTileKeys = 256;

struct QueryRow {
  int64_t head, position;
  int64_t limit;  // lengths and causality hide the keys from here on
  RowKey dropout_key;
};

// A run of keys that starts on a panel.
struct KeyTile {
  int64_t begin, size;
  bool masked;  // false where the mask changes no score

  int64_t size_for(const QueryRow& row) const { return clamp(row.limit - begin, 0, size); }
};

// A rectangle of a tile's scores.
struct Band {
  int64_t row, rows, key, keys;
};

template <class T>
class QueryBlock {
 public:
  QueryBlock(const AttentionParams& params, const AttentionPlan& plan)
      : p_(params),
        flags_(plan.max_keys + kPanel<T>),
        seen_(plan.max_keys + kPanel<T>),
        bias_(params.mask ? plan.max_keys : 0) {}

  // Calls body() with this set to each block of the task in turn.
  template <class Body>
  void for_each(const AttentionTask& task, Body body) {
    task_ = task;
    queries_ = p_.queries[task.batch];
    keys_ = p_.keys[task.batch];
    std::fill_n(&seen_[0], round_up(keys_.length, kPanel<T>), 0);
    for (int64_t begin = task.begin; begin < task.end; begin += kBlockRows) {
      select_rows(begin, std::min(kBlockRows, task.end - begin));
      flag_keys();
      body();
    }
  }

  int64_t size() const { return size_; }
  const QueryRow& operator[](int64_t row) const { return rows_[row]; }

  Row query_row(const Heads& tensor, int64_t row) const {
    return tensor.row(task_.batch, rows_[row].head, queries_.start + rows_[row].position);
  }
  Row key_row(const Heads& tensor, int64_t key) const {
    return tensor.row(task_.batch, task_.key_head, keys_.start + key);
  }

  // The keys to pack from `first` on: a panel, or what the sequence has left in whole vectors.
  int panel_size(int64_t first) const {
    return std::min<int64_t>(kPanel<T>, round_up(keys_.length - first, kLanes<T>));
  }

  // Whether a row of this task has seen the key so far. Other keys may hold NaN, and are not read.
  bool seen(int64_t key) const { return seen_[key]; }

  // Calls pack(first key) on each panel that shows a key for the first time, and body(tile) on each
  // run of panels in which something is visible.
  template <class Pack, class Body>
  void for_each_tile(Pack pack, Body body) {
    KeyTile tile{};
    const auto finish = [&] {
      if (tile.size == 0) return;
      while (!(flags_[tile.begin + tile.size - 1] & kVisible)) --tile.size;
      uint8_t flags = 0;
      if (p_.mask) flags = combined(flags_ + tile.begin, tile.size);
      tile.masked = flags & kAltered;
      body(tile);
      tile.size = 0;
    };
    for (int64_t first = 0; first < limit(); first += kPanel<T>) {
      if (!(combined(flags_ + first, kPanel<T>) & kVisible)) {
        finish();
        continue;
      }
      if (mark_seen(first)) pack(first);
      if (tile.size == 0) tile.begin = first;
      tile.size += kPanel<T>;
      if (tile.size == kTileKeys) finish();
    }
    finish();
  }

  // Calls body(band) on parts of the tile that cover all that is visible. They follow the diagonal
  // of a causal tile, so the products skip most of what lies above it.
  template <class Body>
  TX_INLINE void for_each_band(const KeyTile& tile, Body body) const {
    constexpr int64_t kStep = std::max(32, kPanel<T>);
    for (int64_t key = 0, row = 0; key < tile.size;) {
      while (row + kTileRows < size_ && rows_[row + kTileRows - 1].limit <= tile.begin + key)
        row += kTileRows;
      const int64_t end =
          std::min(round_up(std::max(tile.size_for(rows_[row]), key + 1), kStep), tile.size);
      body(Band{row, size_ - row, key, end - key});
      key = end;
    }
  }

  // Adds the mask to the first `size` scores of a row of the tile.
  TX_INLINE void apply_mask(int64_t row, const KeyTile& tile, int64_t size, T* scores) const {
    if (!tile.masked) return;
    const T* bias = read<T>(query_row(p_.mask, row).from(tile.begin), size, bias_);
    for_each_vector<T>(size, [&](int64_t i, auto extent) {
      store(scores + i, add_bias(load(scores + i), load(bias + i, extent)));
    });
  }

 private:
  // A key is visible to some row; the mask hides it from some row, or adds to its score.
  static constexpr uint8_t kVisible = 1, kAltered = 2;

  int64_t limit() const { return rows_[size_ - 1].limit; }

  static TX_INLINE uint8_t combined(const uint8_t* flags, int64_t size) {
    uint8_t any = 0;
    for (int64_t i = 0; i < size; ++i) any |= flags[i];
    return any;
  }

  TX_INLINE bool mark_seen(int64_t first) {
    const uint8_t* __restrict flags = flags_ + first;
    uint8_t* __restrict seen = seen_ + first;
    uint8_t news = 0;
    for (int i = 0; i < kPanel<T>; ++i) {
      news |= flags[i] & kVisible & ~seen[i];
      seen[i] |= flags[i] & kVisible;
    }
    return news;
  }

  void select_rows(int64_t begin, int64_t size) {
    const int64_t group = p_.group();
    int64_t position = begin / group, member = begin % group;
    size_ = size;
    for (QueryRow& row : std::span(rows_, size)) {
      row.head = task_.key_head * group + member;
      row.position = position;
      row.limit = key_limit(p_.causal, position, queries_.length, keys_.length);
      row.dropout_key = p_.dropout ? p_.dropout_key(task_.batch, row.head, position) : RowKey{};
      if (++member == group) member = 0, ++position;
    }
  }

  void flag_keys() {
    uint8_t* flags = flags_;
    std::fill_n(flags, limit(), p_.mask ? 0 : kVisible);
    std::fill_n(flags + limit(), kPanel<T>, 0);
    if (!p_.mask) return;
    // From the last row, which reaches furthest, so a mask row that is shared is read once.
    const char* previous = nullptr;
    for (int64_t row = size_ - 1; row >= 0; --row) {
      const Row mask = query_row(p_.mask, row);
      if (std::exchange(previous, mask.data) == mask.data) continue;
      flag_row(mask, rows_[row].limit, flags);
      const auto settled = [](uint8_t flag) { return flag == (kVisible | kAltered); };
      if (row == size_ - 1 && std::all_of(flags, flags + limit(), settled)) return;
    }
  }

  void flag_row(const Row& mask, int64_t size, uint8_t* __restrict flags) const {
    if (mask.dtype == Dtype::Bool && mask.step == 1) {
      const char* keep = mask.data;
      for (int64_t i = 0; i < size; ++i) flags[i] |= keep[i] ? kVisible : kAltered;
      return;
    }
    const T* bias = read<T>(mask, size, bias_);
    for (int64_t i = 0; i < size; ++i) {
      flags[i] |= (bias[i] != -kInfinity<T>)*kVisible | (bias[i] != 0) * kAltered;
    }
  }

  const AttentionParams& p_;
  AttentionTask task_;
  Span queries_, keys_;
  int64_t size_;
  QueryRow rows_[kBlockRows];
  Buffer<uint8_t> flags_, seen_;
  Buffer<T> bias_;
};

// Zeros the padding of heads [first_head, first_head + heads) of one sequence.
inline void zero_padding(const Heads& tensor, int64_t channels, int64_t batch, int64_t first_head,
                         int64_t heads, Span span) {
  for (int64_t head = first_head; head < first_head + heads; ++head) {
    for (int64_t position = span.length; position < span.slots; ++position) {
      write_zeros(tensor.row(batch, head, span.start + position), channels);
    }
  }
}

}  // namespace tx::cpu
