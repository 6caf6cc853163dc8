// The recurrent cells and their derivatives, for a scan on either device.
//
// A cell's run<Stage>(p, at) sees a few units of a few sequences at one step, as values of type
// At::Value. Columns count from the first of those units. `at` has:
//   load(array, column), store(array, column, value)   an absent array reads as 0, and ignores
//   stores state(i), set_state(i, value)                      h and c, or what backward carries in
//   their place product()                                          this stage's weights times what
//   was passed on pass(column, value)                                to the next stage
//   add_total(block, value)
//   sigmoid(x), tanh(x), unless_off(x, value)          the last is 0 where x <= 0
// Loads come before product(), so that a GPU can overlap them. In backward, the scan itself adds
// the first stage's product to the state kH, and does so once more after a sequence's last step.
#pragma once

#include "recurrent.h"

namespace tx {

enum Array {
  kOutput,
  kGates,
  kKeptGates,
  kExtras,
  kGrads,
  kInputBias,
  kHiddenBias,
  kPeephole,
  kArrays
};
enum State { kH, kC };

// A token's row of an array, or null: an absent one has no strides. The type is p's, from a caller
// that may know it as a constant.
TX_SHARED Row row_of(const ScanParams& p, Array array, int64_t token, Dtype dtype) {
  const auto dense = [&](const Strided& tokens) {
    return Row{tokens.data, 1, dtype}.at(token * tokens.row_stride);
  };
  switch (array) {
    case kOutput:
      return Row{p.output.data, p.output.column_stride, dtype}.at(token * p.output.row_stride);
    case kGates:
      return dense(p.gates);
    case kKeptGates:
      return p.extras.data ? dense(p.gates) : Row{};
    case kExtras:
      return dense(p.extras);
    case kGrads:
      return dense(p.grads);
    case kInputBias:
      return {p.input_bias, 1, dtype};
    case kHiddenBias:
      return {p.hidden_bias, 1, dtype};
    default:
      return {p.peephole, 1, dtype};
  }
}

template <class V, int Gates>
struct Products {
  V of[Gates];
};

// What a cell needs to know of the call.
struct CellShape {
  int64_t hidden, outputs;
  bool peepholes, relu;

  TX_SHARED explicit CellShape(const ScanParams& p)
      : hidden(p.hidden),
        outputs(p.outputs),
        peepholes(p.peephole),
        relu(p.cell == Cell::RnnRelu) {}

  TX_SHARED int64_t gate(int index) const { return index * hidden; }
  TX_SHARED int64_t extra(int index) const { return outputs + index * hidden; }
};

template <class At>
TX_SHARED auto biased_input(const At& at, int64_t column) {
  return at.load(kGates, column) + (at.load(kInputBias, column) + at.load(kHiddenBias, column));
}

// Ends a forward step.
template <class At, class V>
TX_SHARED void emit(At& at, V h) {
  at.store(kExtras, 0, at.state(kH));
  at.store(kOutput, 0, h);
  at.set_state(kH, h);
  at.pass(0, h);
}

// Starts a backward step.
template <class At>
TX_SHARED auto gradient_of_h(At& at) {
  const auto from_output = at.load(kOutput, 0);
  at.product();
  return at.state(kH) + from_output;
}

template <class At, class V>
TX_SHARED void keep_gradient(const CellShape& p, At& at, int gate, V grad) {
  at.store(kGrads, p.gate(gate), grad);
  at.add_total(gate, grad);
}

// Derivatives, from an activation's result.
template <class V>
TX_SHARED V sigmoid_slope(V y) {
  return y - y * y;
}
template <class V>
TX_SHARED V tanh_slope(V y) {
  return 1 - y * y;
}

// Extras: c before the step, and with a projection, its input.
template <bool Projects>
struct Lstm {
  static constexpr bool kBackward = false;
  static constexpr int kStages = 1 + Projects;
  static constexpr int gates(int stage) { return stage ? 1 : 4; }

  template <int Stage, class At>
  static TX_SHARED void run(const CellShape& p, At& at) {
    using V = typename At::Value;
    if constexpr (Stage == 1) {
      emit(at, at.product().of[0]);
    } else {
      V i = biased_input(at, p.gate(0)), f = biased_input(at, p.gate(1));
      V g = biased_input(at, p.gate(2)), o = biased_input(at, p.gate(3));
      const V old = at.state(kC);
      if (p.peepholes) {
        i = i + at.load(kPeephole, p.gate(0)) * old;
        f = f + at.load(kPeephole, p.gate(1)) * old;
      }
      const auto sums = at.product();
      i = At::sigmoid(i + sums.of[0]), f = At::sigmoid(f + sums.of[1]),
      g = At::tanh(g + sums.of[2]);
      const V c = f * old + i * g;
      if (p.peepholes) o = o + at.load(kPeephole, p.gate(2)) * c;
      o = At::sigmoid(o + sums.of[3]);
      const V h = o * At::tanh(c);
      at.store(kKeptGates, p.gate(0), i), at.store(kKeptGates, p.gate(1), f);
      at.store(kKeptGates, p.gate(2), g), at.store(kKeptGates, p.gate(3), o);
      at.store(kExtras, p.extra(0), old);
      at.set_state(kC, c);
      if constexpr (Projects) {
        at.store(kExtras, p.extra(1), h);
        at.pass(0, h);
      } else {
        emit(at, h);
      }
    }
  }
};

// After the gates' gradients comes that of a projection's output. Totals 4 to 6 are the peepholes'.
template <bool Projects>
struct LstmBackward {
  static constexpr bool kBackward = true;
  static constexpr int kStages = 1 + Projects;
  static constexpr int gates(int) { return 1; }

  template <int Stage, class At>
  static TX_SHARED void run(const CellShape& p, At& at) {
    using V = typename At::Value;
    if constexpr (Projects && Stage == 0) {
      const V dh = gradient_of_h(at);
      at.store(kGrads, p.gate(4), dh);
      at.pass(0, dh);
    } else {
      const V i = at.load(kGates, p.gate(0)), f = at.load(kGates, p.gate(1));
      const V g = at.load(kGates, p.gate(2)), o = at.load(kGates, p.gate(3));
      const V old = at.load(kExtras, p.extra(0));
      const V dh = Projects ? at.product().of[0] : gradient_of_h(at);
      const V c = f * old + i * g, squashed = At::tanh(c);
      const V d_o = dh * squashed * sigmoid_slope(o);
      V dc = at.state(kC) + dh * o * tanh_slope(squashed);
      if (p.peepholes) dc = dc + d_o * at.load(kPeephole, p.gate(2));
      const V grads[4] = {dc * g * sigmoid_slope(i), dc * old * sigmoid_slope(f),
                          dc * i * tanh_slope(g), d_o};
      dc = dc * f;
      if (p.peepholes) {
        dc = dc + grads[0] * at.load(kPeephole, p.gate(0)) +
             grads[1] * at.load(kPeephole, p.gate(1));
        at.add_total(4, grads[0] * old), at.add_total(5, grads[1] * old), at.add_total(6, d_o * c);
      }
      at.set_state(kC, dc);
      TX_UNROLL
      for (int gate = 0; gate < 4; ++gate) {
        keep_gradient(p, at, gate, grads[gate]);
        at.pass(p.gate(gate), grads[gate]);
      }
    }
    if constexpr (Stage == 0) at.set_state(kH, V{});
  }
};

// The one extra is what the new gate's weights give, or with ResetBefore, what they take. The state
// kC carries z to the second stage.
template <bool ResetBefore>
struct Gru {
  static constexpr bool kBackward = false;
  static constexpr int kStages = 1 + ResetBefore;
  static constexpr int gates(int stage) { return stage ? 1 : 3 - ResetBefore; }

  template <int Stage, class At>
  static TX_SHARED void run(const CellShape& p, At& at) {
    using V = typename At::Value;
    const auto finish = [&](V n, V z) TX_INLINE_LAMBDA {
      at.store(kKeptGates, p.gate(2), n);
      emit(at, n + z * (at.state(kH) - n));
    };
    if constexpr (Stage == 1) {
      const V n = biased_input(at, p.gate(2));
      finish(At::tanh(n + at.product().of[0]), at.state(kC));
    } else {
      V r = biased_input(at, p.gate(0)), z = biased_input(at, p.gate(1)), n{}, bias{};
      if constexpr (!ResetBefore) {
        n = at.load(kGates, p.gate(2)) + at.load(kInputBias, p.gate(2));
        bias = at.load(kHiddenBias, p.gate(2));
      }
      const auto sums = at.product();
      r = At::sigmoid(r + sums.of[0]), z = At::sigmoid(z + sums.of[1]);
      at.store(kKeptGates, p.gate(0), r), at.store(kKeptGates, p.gate(1), z);
      if constexpr (ResetBefore) {
        const V reset = r * at.state(kH);
        at.store(kExtras, p.extra(0), reset);
        at.pass(0, reset);
        at.set_state(kC, z);
      } else {
        const V recurrent = sums.of[2] + bias;
        at.store(kExtras, p.extra(0), recurrent);
        finish(At::tanh(n + r * recurrent), z);
      }
    }
  }
};

// Without ResetBefore, a fourth block holds the gradient of what the new gate's weights gave.
template <bool ResetBefore>
struct GruBackward {
  static constexpr bool kBackward = true;
  static constexpr int kStages = 1 + ResetBefore;
  static constexpr int gates(int) { return 1; }

  template <int Stage, class At>
  static TX_SHARED void run(const CellShape& p, At& at) {
    using V = typename At::Value;
    const V r = at.load(kGates, p.gate(0)), old = at.load(kExtras, 0);
    const auto finish = [&](V dr, V dz) TX_INLINE_LAMBDA {
      keep_gradient(p, at, 0, dr), keep_gradient(p, at, 1, dz);
      at.pass(p.gate(0), dr), at.pass(p.gate(1), dz);
    };
    if constexpr (Stage == 1) {
      const V d_reset = at.product().of[0];
      at.set_state(kH, at.state(kH) + d_reset * r);
      finish(d_reset * old * sigmoid_slope(r), at.state(kC));
    } else {
      const V z = at.load(kGates, p.gate(1)), n = at.load(kGates, p.gate(2));
      const V recurrent = ResetBefore ? V{} : at.load(kExtras, p.extra(0));
      const V dh = gradient_of_h(at);
      const V dn = dh * (1 - z) * tanh_slope(n), dz = dh * (old - n) * sigmoid_slope(z);
      at.set_state(kH, dh * z);
      keep_gradient(p, at, 2, dn);
      if constexpr (ResetBefore) {
        at.pass(0, dn);
        at.set_state(kC, dz);
      } else {
        keep_gradient(p, at, 3, dn * r);
        at.pass(p.gate(2), dn * r);
        finish(dn * recurrent * sigmoid_slope(r), dz);
      }
    }
  }
};

struct Rnn {
  static constexpr bool kBackward = false;
  static constexpr int kStages = 1;
  static constexpr int gates(int) { return 1; }

  template <int, class At>
  static TX_SHARED void run(const CellShape& p, At& at) {
    auto h = biased_input(at, 0);
    h = h + at.product().of[0];
    h = p.relu ? At::unless_off(h, h) : At::tanh(h);
    at.store(kKeptGates, 0, h);
    emit(at, h);
  }
};

struct RnnBackward {
  static constexpr bool kBackward = true;
  static constexpr int kStages = 1;
  static constexpr int gates(int) { return 1; }

  template <int, class At>
  static TX_SHARED void run(const CellShape& p, At& at) {
    const auto h = at.load(kGates, 0), dh = gradient_of_h(at);
    const auto grad = p.relu ? At::unless_off(h, dh) : dh * tanh_slope(h);
    at.set_state(kH, typename At::Value{});
    keep_gradient(p, at, 0, grad);
    at.pass(0, grad);
  }
};

// Calls body(cell) with the type above that a call needs.
template <class Body>
void with_cell(const ScanParams& p, Body body) {
  const auto either = [&](auto forward, auto backward) {
    p.backward ? body(backward) : body(forward);
  };
  if (p.cell == Cell::Gru) return either(Gru<false>{}, GruBackward<false>{});
  if (p.cell == Cell::GruResetBefore) return either(Gru<true>{}, GruBackward<true>{});
  if (p.cell != Cell::Lstm) return either(Rnn{}, RnnBackward{});
  p.stages == 2 ? either(Lstm<true>{}, LstmBackward<true>{})
                : either(Lstm<false>{}, LstmBackward<false>{});
}

}  // namespace tx
