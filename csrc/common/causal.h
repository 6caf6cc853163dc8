#pragma once

#include "common/base.h"

namespace tx {

enum class Causal : int { None, TopLeft, BottomRight };

// A query may see keys [0, key_limit).
TX_SHARED int64_t key_limit(Causal causal, int64_t query, int64_t queries, int64_t keys) {
  if (causal == Causal::None) return keys;
  return clamp(query + 1 + (causal == Causal::BottomRight ? keys - queries : 0), 0, keys);
}

// The first query whose limit lies past the key, if there is one.
TX_SHARED int64_t first_query(Causal causal, int64_t key, int64_t queries, int64_t keys) {
  if (causal == Causal::None) return 0;
  return clamp(key - (causal == Causal::BottomRight ? keys - queries : 0), 0, queries);
}

}  // namespace tx
