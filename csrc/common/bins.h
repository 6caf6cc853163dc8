// A histogram's edges, and the slot of a value among them. Values are compared as keys of type K.
#pragma once

#include <cmath>
#include <type_traits>

#include "common/base.h"

namespace tx {

enum class EdgeSource : int { Given, Range, Data };

struct Bins {
  int count;
  bool right;  // which side of a bin is closed; the outermost edges are both inside
  EdgeSource source;
  double low, high;  // for Range
  char* edges;       // count + 1 of them, contiguous; written unless Given
  Dtype dtype;

  // The slots that follow those of the bins.
  static constexpr int kOutside = 3;
  TX_SHARED int below() const { return count; }
  TX_SHARED int above() const { return count + 1; }
  TX_SHARED int not_a_number() const { return count + 2; }
  TX_SHARED int slots() const { return count + kOutside; }

  // Whether x lies in a bin after an inner edge. V is a key or a vector of them.
  template <class V>
  TX_SHARED auto passes(V x, V edge) const {
    return right ? x > edge : x >= edge;
  }

  // numpy.linspace's edge i, to the bit. V is a double or a vector of them.
  template <class V>
  TX_SHARED V even_edge(double first, double last, V i) const {
    if (first == last && !right) first -= 0.5, last += 0.5;
    const double scale = last - first == HUGE_VAL ? 0.5 : 1;
    // Volatile, so that no device fuses it with the sum.
    const volatile V distance = i * ((last * scale - first * scale) / count);
    const V edge = (first * scale + distance) * (1 / scale);
    const V up_to_last = (edge < last) & (i < double(count)) ? edge : last - V{};
    return i == 0 ? first - V{} : up_to_last;
  }

  // A key that every key compares with as it does with edge i itself.
  template <class K, class Edge>
  TX_SHARED K key_of_edge(Edge edge, int i) const {
    if constexpr (std::is_same_v<K, float>) {
      const float nearest = edge;
      const bool round_up = i == 0 || (!right && i < count);
      if (round_up ? nearest < edge : nearest > edge) {
        return nextafterf(nearest, round_up ? HUGE_VALF : -HUGE_VALF);
      }
    }
    return edge;
  }
};

// The type in which given edges are read for keys of type K.
template <class K>
using ExactEdge = std::conditional_t<std::is_integral_v<K>, K, double>;

// Calls body(K{}) with a type that holds every input exactly, except that 64-bit integers become
// float64 beside edges of another kind, as in NumPy.
template <class Body>
void with_key_type(Dtype input, Dtype edges, Body body) {
  if (input == Dtype::UInt64 && edges == Dtype::UInt64) return body(uint64_t{});
  if (input == Dtype::Int64 && !is_floating(edges) && edges != Dtype::UInt64)
    return body(int64_t{});
  input == Dtype::Float32 || size_of(input) <= 2 ? body(float{}) : body(double{});
}

}  // namespace tx

#define TX_UNSORTED_EDGES "the edges must be sorted, and hold no NaN"
#define TX_NO_RANGE "the input holds inf or NaN, so it has no range of its own; give range="
