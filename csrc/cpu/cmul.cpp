// Threads take even shares of the rows' chunks. Real and imaginary parts are shuffled into vectors
// of their own, so one product serves every layout. Sums are kept in float64, a chunk at a time.
#include "cmul.h"

#include "cpu/elements.h"
#include "cpu/walk.h"

namespace tx::cpu {
namespace {

constexpr int64_t kChunk = 1024;  // pairs

template <class T>
struct Complex {
  Vec<T> real, imag;
};

// How one tensor's rows lie in memory.
struct Format {
  Dtype dtype;
  int64_t step;
  bool interleaved;

  bool operator==(const Format&) const = default;
};

struct Formats {
  Format left, right, result;

  bool operator==(const Formats&) const = default;
};

Formats formats_of(const CmulParams& p) {
  const auto of = [](const Pairs& pairs, int64_t step) {
    return Format{pairs.dtype, step, pairs.interleaved(step)};
  };
  const Offsets steps = p.walk.inner.strides;
  return {of(p.left, steps.left), of(p.right, steps.right), of(p.result, steps.result)};
}

template <class T>
class PairRow {
 public:
  TX_INLINE PairRow(const Pairs& pairs, int64_t offset, Format format)
      : pairs_(Pairs{pairs.real, pairs.imag, format.dtype}.from(offset)),
        step_(format.step),
        interleaved_(format.interleaved) {}

  template <class Extent>
  TX_INLINE Complex<T> load(int64_t i, Extent extent) const {
    if (!interleaved_) return {load_as<T>(real(), i, extent), load_as<T>(imag(), i, extent)};
    if constexpr (std::is_same_v<T, float>) {
      if (pairs_.dtype == Dtype::BFloat16) {
        const FloatBits pairs = cpu::load(reinterpret_cast<uint32_t*>(pairs_.real) + i, extent);
        return {BFloat16::first_of(pairs), BFloat16::second_of(pairs)};
      }
    }
    Vec<T> halves[2] = {};
    for_both_halves(i, extent, [&](int half, int64_t at, auto part) TX_INLINE_LAMBDA {
      halves[half] = load_as<T>(flat(), at, part);
    });
    return {shuffle<kEven>(halves[0], halves[1]), shuffle<kOdd>(halves[0], halves[1])};
  }

  template <class Extent>
  TX_INLINE void store(int64_t i, Complex<T> z, Extent extent) const {
    if (!interleaved_) {
      store_as(real(), i, z.real, extent);
      return store_as(imag(), i, z.imag, extent);
    }
    if constexpr (std::is_same_v<T, float> && std::is_same_v<Extent, Whole>) {
      if (pairs_.dtype == Dtype::BFloat16)
        return store_stored(flat(), 2 * i, (Vec<uint16_t>)BFloat16::pair(z.real, z.imag), extent);
    }
    const Vec<T> halves[2] = {shuffle<kZipLow>(z.real, z.imag), shuffle<kZipHigh>(z.real, z.imag)};
    for_both_halves(i, extent, [&](int half, int64_t at, auto part) TX_INLINE_LAMBDA {
      store_as(flat(), at, halves[half], part);
    });
  }

 private:
  static constexpr auto kEven = [](int i) { return 2 * i; };
  static constexpr auto kOdd = [](int i) { return 2 * i + 1; };
  static constexpr auto kZipLow = [](int i) { return i / 2 + i % 2 * kLanes<T>; };
  static constexpr auto kZipHigh = [](int i) { return (i + kLanes<T>) / 2 + i % 2 * kLanes<T>; };

  // The two vectors of reals that hold one vector of interleaved pairs.
  template <class Extent, class Body>
  static TX_INLINE void for_both_halves(int64_t i, Extent extent, Body body) {
    const int64_t reals = 2 * lanes_in(extent, kLanes<T>);
    if (reals < kLanes<T>) return body(0, 2 * i, Part{reals});
    body(0, 2 * i, Whole{});
    if constexpr (std::is_same_v<Extent, Whole>) {
      body(1, 2 * i + kLanes<T>, Whole{});
    } else if (reals > kLanes<T>) {
      body(1, 2 * i + kLanes<T>, Part{reals - kLanes<T>});
    }
  }

  TX_INLINE Row real() const { return {pairs_.real, step_, pairs_.dtype}; }
  TX_INLINE Row imag() const { return {pairs_.imag, step_, pairs_.dtype}; }
  TX_INLINE Row flat() const { return {pairs_.real, 1, pairs_.dtype}; }

  const Pairs pairs_;
  const int64_t step_;
  const bool interleaved_;
};

// Calls use(i, product, extent) on each vector of a chunk.
template <class T, class Use>
TX_INLINE void for_each_product(const CmulParams& p, Formats formats, Offsets at, int64_t size,
                                Use use) {
  const PairRow<T> left(p.left, at.left, formats.left);
  const PairRow<T> right(p.right, at.right, formats.right);
  const T sign = p.conjugate ? -1 : 1;
  for_each_vector<T>(size, [&](int64_t i, auto extent) TX_INLINE_LAMBDA {
    const Complex<T> a = left.load(i, extent), b = right.load(i, extent);
    const Vec<T> b_imag = b.imag * sign;
    use(i,
        Complex<T>{fma(a.real, b.real, -(a.imag * b_imag)), fma(a.real, b_imag, a.imag * b.real)},
        extent);
  });
}

// Moves bits, so NaN payloads survive.
template <class Word>
TX_INLINE void pass_through(Row from, Row to, int64_t size) {
  for_each_vector<Word>(size, [&](int64_t i, auto extent) TX_INLINE_LAMBDA {
    store_stored(to, i, load_stored<Word, kLanes<Word>>(from, i, extent), extent);
  });
}

template <class T>
__attribute__((noinline)) void pass_rest(const CmulParams& p, Offsets row) {
  const int64_t rotated = 2 * p.walk.inner.size;
  const Row from = Row{p.left.real, p.passed_step, p.left.dtype}.at(row.left).from(rotated);
  const Row to = Row{p.result.real, 1, p.result.dtype}.at(row.result + rotated);
  size_of(to.dtype) == 2 ? pass_through<uint16_t>(from, to, p.passed)
                         : pass_through<T>(from, to, p.passed);
}

template <class T>
TX_INLINE void multiply(const CmulParams& p, Formats formats, const Chunks& chunks, int64_t begin,
                        int64_t end) {
  chunks.for_each(begin, end, [&](Offsets at, int64_t size, bool ends_row) TX_INLINE_LAMBDA {
    const PairRow<T> result(p.result, at.result, formats.result);
    for_each_product<T>(p, formats, at, size,
                        [&](int64_t i, Complex<T> z, auto extent)
                            TX_INLINE_LAMBDA { result.store(i, z, extent); });
    if (p.passed && ends_row)
      pass_rest<T>(p, at.plus(p.walk.inner.strides, size - p.walk.inner.size));
  });
}

template <class T>
__attribute__((noinline)) void multiply_any(const CmulParams& p, const Chunks& chunks,
                                            int64_t begin, int64_t end) {
  multiply<T>(p, formats_of(p), chunks, begin, end);
}

// On rows as short as a head, the formats' branches cost as much as the arithmetic. So the usual
// formats get a copy of the loop in which they are constants.
template <class T, Dtype Data, Dtype Table, int DataStep, int TableStep>
bool multiply_as(const CmulParams& p, const Chunks& chunks, int64_t begin, int64_t end) {
  constexpr Format kData{Data, DataStep, DataStep == 2};
  constexpr Formats kFormats{kData, {Table, TableStep, TableStep == 2}, kData};
  if (formats_of(p) != kFormats) return false;
  multiply<T>(p, kFormats, chunks, begin, end);
  return true;
}

// cmul by rows and by numbers, and both kinds of rope.
template <class T, Dtype Data>
bool multiply_usual(const auto&... call) {
  return multiply_as<T, Data, Data, 2, 2>(call...) || multiply_as<T, Data, Data, 2, 0>(call...) ||
         multiply_as<T, Data, kDtype<T>, 2, 1>(call...) ||
         multiply_as<T, Data, kDtype<T>, 1, 1>(call...);
}

// The sums for one chunk of the result, or for one number if the inner axis is summed too.
template <class T>
class Sums {
 public:
  static int64_t width(const CmulParams& p) {
    return round_up(p.walk.inner.summed() ? 1 : std::min(p.walk.inner.size, kChunk), kLanes<T>);
  }

  Sums(const CmulParams& p, double* memory)
      : p_(p), formats_(formats_of(p)), width_(width(p)), real_(memory), imag_(memory + width_) {}

  void compute(Offsets at, int64_t size, const Chunks& terms, int64_t begin, int64_t end) {
    if (p_.walk.inner.summed()) return compute_number(at, terms, begin, end);
    std::fill_n(real_, 2 * width_, 0.0);
    const auto add = [&](int64_t i, Complex<T> z, auto extent) TX_INLINE_LAMBDA {
      store(real_ + i, wide(real_ + i) + widened(fill_missing(z.real, extent, 0)));
      store(imag_ + i, wide(imag_ + i) + widened(fill_missing(z.imag, extent, 0)));
    };
    terms.for_each(begin, end, [&](Offsets term, int64_t, bool) TX_INLINE_LAMBDA {
      for_each_product<T>(p_, formats_, at.plus(term), size, add);
    });
  }

  void add(const double* others, int64_t size) {
    add_row(others, size, real_);
    add_row(others + width_, size, imag_);
  }

  void write(int64_t offset, int64_t size) {
    const PairRow<T> result(p_.result, offset, formats_.result);
    if (size == 1) return result.store(0, {splat(T(*real_)), splat(T(*imag_))}, Part{1});
    for_each_vector<T>(size, [&](int64_t i, auto extent) {
      const Complex<T> z{__builtin_convertvector(wide(real_ + i), Vec<T>),
                         __builtin_convertvector(wide(imag_ + i), Vec<T>)};
      result.store(i, z, extent);
    });
  }

 private:
  void compute_number(Offsets at, const Chunks& terms, int64_t begin, int64_t end) {
    Vec<double> real{}, imag{};
    terms.for_each(begin, end, [&](Offsets term, int64_t size, bool) TX_INLINE_LAMBDA {
      for_each_product<T>(p_, formats_, at.plus(term), size,
                          [&](int64_t, Complex<T> z, auto extent) TX_INLINE_LAMBDA {
                            real += folded(fill_missing(z.real, extent, 0));
                            imag += folded(fill_missing(z.imag, extent, 0));
                          });
    });
    *real_ = sum_lanes(real), *imag_ = sum_lanes(imag);
  }

  // One vector of float64 with the same sum.
  static TX_INLINE Vec<double> folded(Vec<T> x) {
    if constexpr (std::is_same_v<T, double>) {
      return x;
    } else {
      const auto wide = widened(x);
      return half<0>(wide) + half<1>(wide);
    }
  }

  using Wide = Vec<double, kLanes<T>>;
  static TX_INLINE Wide wide(const double* from) { return load<double, kLanes<T>>(from); }
  static TX_INLINE Wide widened(Vec<T> x) { return __builtin_convertvector(x, Wide); }

  const CmulParams& p_;
  const Formats formats_;
  const int64_t width_;
  double *const real_, *const imag_;
};

template <class T>
void sum_products(const CmulParams& p, int64_t workers) {
  const Walk& walk = p.walk;
  const bool across = walk.inner.summed();
  const Chunks results(walk.kept, across ? Axis{1} : walk.inner, kChunk);
  const Chunks terms(walk.summed, across ? walk.inner : Axis{1}, kChunk);
  const int64_t splits = splits_for(results.count(), workers), stride = 2 * Sums<T>::width(p);
  if (splits == 1) {
    return share_rows(workers, results.count(), [&](int64_t, int64_t begin, int64_t end) {
      alignas(64) double memory[2 * kChunk];
      Sums<T> sums(p, memory);
      results.for_each(begin, end, [&](Offsets at, int64_t size, bool) {
        sums.compute(at, size, terms, 0, terms.count());
        sums.write(at.result, size);
      });
    });
  }
  const Buffer<double> partials(results.count() * splits * stride);
  share_rows(workers, results.count() * splits, [&](int64_t, int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t split = task % splits, count = terms.count();
      results.for_each(task / splits, task / splits + 1, [&](Offsets at, int64_t size, bool) {
        Sums<T>(p, partials + task * stride)
            .compute(at, size, terms, count * split / splits, count * (split + 1) / splits);
      });
    }
  });
  double* partial = partials;
  results.for_each(0, results.count(), [&](Offsets at, int64_t size, bool) {
    Sums<T> sums(p, partial);
    for (int64_t split = 1; split < splits; ++split) sums.add(partial + split * stride, size);
    sums.write(at.result, size);
    partial += splits * stride;
  });
}

}  // namespace
}  // namespace tx::cpu

void tx::multiply_pairs(const CmulParams& p, const Device&) {
  using namespace cpu;
  const Walk& walk = p.walk;
  const Chunks chunks(walk.kept, walk.inner, kChunk);
  const int64_t count = chunks.count() * walk.summed.size;
  const int64_t workers = row_workers(count, 2 * std::min(walk.inner.size, kChunk) + p.passed);
  with_compute_type(p.result.dtype, [&]<class T>(T) {
    if (walk.sums()) return sum_products<T>(p, workers);
    share_rows(workers, count, [&](int64_t, int64_t begin, int64_t end) {
      with_constant_type<T>(p.result.dtype, [&](auto dtype) {
        if (multiply_usual<T, dtype.value>(p, chunks, begin, end)) return;
        multiply_any<T>(p, chunks, begin, end);
      });
    });
  });
}
