#include "cpu/rows.h"

#include "cpu/half.h"

namespace tx::cpu {
namespace {

// Applies decode to vectors of the row's stored elements, gathering them first if they are strided.
template <class Stored, int Lanes, class T, class Decode>
TX_INLINE void decode_row(const Row& row, int64_t size, T* to, Decode decode) {
  const auto* from = reinterpret_cast<const Stored*>(row.data);
  const int64_t step = row.step;
  const auto decode_at = [&](int64_t i) {
    Vec<Stored, Lanes> stored;
    if (step == 1) {
      stored = load<Stored, Lanes>(from + i);
    } else {
      for (int lane = 0; lane < Lanes; ++lane) stored[lane] = from[(i + lane) * step];
    }
    store(to + i, __builtin_convertvector(decode(stored), Vec<T, Lanes>));
  };
  if (size == 0) return;
  if (size >= Lanes) {
    for (int64_t i = 0; i + Lanes < size; i += Lanes) decode_at(i);
    return decode_at(size - Lanes);  // may overlap the one before
  }
  const auto stored = load_stored<Stored, Lanes>(row, 0, Part{size});
  store(to, __builtin_convertvector(decode(stored), Vec<T, Lanes>), Part{size});
}

template <class Codec, class T>
TX_INLINE void encode_row(const Row& row, int64_t size, const T* from) {
  auto* to = reinterpret_cast<uint16_t*>(row.data);
  for_each_vector<float>(size, [&](int64_t i, auto extent) {
    const Floats values =
        __builtin_convertvector((load<T, kLanes<float>>(from + i, extent)), Floats);
    store(to + i, Codec::encode(values), extent);
  });
}

}  // namespace

template <class T>
void convert_from(Row row, int64_t size, T* to) {
  if (row.step == 0 && size > 1) {
    convert_from(row, 1, to);
    std::fill_n(to + 1, size - 1, T(*to));
    return;
  }
  constexpr int kFloats = kLanes<float>;
  const auto unchanged = [](auto stored) { return stored; };
  switch (row.dtype) {
    case Dtype::Float32:
      return decode_row<float, kLanes<T>>(row, size, to, unchanged);
    case Dtype::Float64:
      return decode_row<double, kLanes<double>>(row, size, to, unchanged);
    case Dtype::BFloat16:
      return decode_row<uint16_t, kFloats>(row, size, to,
                                           [](auto h) { return BFloat16::decode(h); });
    case Dtype::Float16:
      return decode_row<uint16_t, kFloats>(row, size, to,
                                           [](auto h) { return Float16::decode(h); });
    default:  // Bool
      return decode_row<uint8_t, kFloats>(row, size, to, [](auto keep) {
        return widen<float>(keep) == 0 ? splat(-kInfinity<float>) : Floats{};
      });
  }
}

template <class T>
void convert_to(Row row, int64_t size, const T* from) {
  if (row.dtype == Dtype::BFloat16) return encode_row<BFloat16>(row, size, from);
  if (row.dtype == Dtype::Float16) return encode_row<Float16>(row, size, from);
  with_compute_type(row.dtype, [&]<class Stored>(Stored) {
    std::copy_n(from, size, reinterpret_cast<Stored*>(row.data));
  });
}

template void convert_from(Row, int64_t, float*);
template void convert_from(Row, int64_t, double*);
template void convert_to(Row, int64_t, const float*);
template void convert_to(Row, int64_t, const double*);

}  // namespace tx::cpu
