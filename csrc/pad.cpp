#include "pad.h"

#include "binding.h"

namespace tx::binding {
namespace {

using Widths = std::vector<int64_t>;

// The sizes after adding `sign` times the widths.
std::vector<int64_t> resized(const Call& call, const Tensor& tensor, const Widths& pad, int sign) {
  constexpr int64_t kWidest = int64_t{1} << 48;  // keeps all index arithmetic from overflowing
  call.require(pad.size() % 2 == 0 && int64_t(pad.size()) <= 2 * tensor.dim(),
               "needs two widths for each padded axis of shape ", shape(tensor), ", got ",
               ShapeOf{pad});
  std::vector<int64_t> sizes(tensor.sizes().begin(), tensor.sizes().end());
  for (size_t i = 0; i < pad.size(); ++i) {
    call.require(pad[i] > -kWidest && pad[i] < kWidest, "widths must be below 2^48, got ", pad[i]);
    int64_t& size = sizes[sizes.size() - 1 - i / 2];
    size += sign * pad[i];
    call.require(size >= 0 || i % 2 == 0, "widths ", ShapeOf{pad}, " crop more than shape ",
                 shape(tensor), " has");
  }
  return sizes;
}

// The order of a result's axes in memory, which keeps an operand's channels last.
class Order {
 public:
  explicit Order(const Tensor& operand) : rank_(operand.dim()) {
    const Sizes strides = operand.strides();
    channels_last_ = (rank_ == 4 || rank_ == 5) && 0 < strides[1] &&
                     strides[1] < strides[rank_ - 1] && strides[rank_ - 1] <= strides[rank_ - 2];
  }

  // The axis that is i-th from the innermost.
  size_t operator[](size_t i) const {
    if (!channels_last_ || i + 1 == rank_) return rank_ - 1 - i;
    return i == 0 ? 1 : rank_ - i;
  }

  std::vector<int64_t> strides(Sizes sizes) const {
    std::vector<int64_t> strides(channels_last_ ? rank_ : 0);
    uint64_t stride = 1;
    for (size_t i = 0; i < strides.size(); stride *= std::max<int64_t>(sizes[(*this)[i++]], 1))
      strides[(*this)[i]] = stride;
    return strides;
  }

 private:
  size_t rank_;
  bool channels_last_;
};

PadParams plan(const Call& call, const Tensor& plain, const Tensor& padded, const Widths& pad,
               PadMode mode, Order order) {
  PadParams p{.plain = data_of(plain),
              .padded = data_of(padded),
              .element_bytes = int(plain.element_size())};
  const Sizes sizes = plain.sizes(), padded_sizes = padded.sizes();
  const Sizes strides = plain.strides(), padded_strides = padded.strides();
  for (size_t inner = 0; inner < sizes.size(); ++inner) {
    const size_t d = order[inner], i = sizes.size() - 1 - d;
    const int64_t before = 2 * i < pad.size() ? pad[2 * i] : 0;
    const int64_t after = 2 * i < pad.size() ? pad[2 * i + 1] : 0;
    PadAxis axis{mode, sizes[d], padded_sizes[d], strides[d], padded_strides[d],
                 0,    sizes[d], before};
    if (mode == PadMode::Circular) {
      axis.start = std::max<int64_t>(-before, 0);
      axis.length += std::min<int64_t>(after, 0) - axis.start;
      axis.origin += axis.start;
    }
    call.require(mode == PadMode::Constant || axis.length > 0,
                 "only constant padding can fill an empty axis, got shape ", shape(plain),
                 " and widths ", ShapeOf{pad});
    if (axis.unpadded()) {
      if (axis.size == 1) continue;
      PadAxis* const last = p.count ? &p.axes[p.count - 1] : nullptr;
      if (last && last->unpadded() && axis.stride == last->size * last->stride &&
          axis.padded_stride == last->size * last->padded_stride) {
        last->size = last->padded_size = last->length = last->size * axis.size;
        continue;
      }
    }
    call.require_room_for_axis(p.count);
    p.axes[p.count++] = axis;
  }
  if (p.count == 0) p.axes[p.count++] = {mode, 1, 1, 1, 1, 0, 1, 0};
  return p;
}

PadMode mode_from(const Call& call, int64_t mode, PadMode lowest) {
  call.require(mode >= int(lowest) && mode <= int(PadMode::Symmetric), "the mode must be from ",
               int(lowest), " to ", int(PadMode::Symmetric), ", got ", mode);
  return PadMode(mode);
}

Tensor pad(Tensor input, Widths pad, int64_t mode, OptionalTensor value) {
  Call call("pad", input);
  const PadMode checked = mode_from(call, mode, PadMode::Constant);
  if (value) {
    call.require_device("value", *value);
    call.require(value->dim() == 0 && value->scalar_type() == input.scalar_type(),
                 "value must be one ", TypeOf{input}, ", got ", TypeOf{*value}, " of shape ",
                 shape(*value));
  }
  const Order order(input);
  const auto sizes = resized(call, input, pad, 1);
  const Tensor output = call.empty_of_type(input, sizes, order.strides(sizes));
  if (output.numel() == 0) return output;
  PadParams p = plan(call, input, output, pad, checked, order);
  p.value = value ? data_of(*value) : nullptr;
  pad_forward(p, call.device());
  return output;
}

Tensor pad_backward(Tensor grad, Widths pad, int64_t mode) {
  Call call("pad_backward", grad);
  const PadMode checked = mode_from(call, mode, PadMode::Reflect);
  const Dtype dtype = call.floating("grad", grad);
  const Order order(grad);
  const auto sizes = resized(call, grad, pad, -1);
  const Tensor grad_input = call.empty(sizes, dtype, order.strides(sizes));
  if (grad.numel() == 0) return call.clear(grad_input), grad_input;
  PadParams p = plan(call, grad_input, grad, pad, checked, order);
  p.dtype = dtype;
  tx::pad_backward(p, call.device());
  return grad_input;
}

}  // namespace
}  // namespace tx::binding

TX_REGISTER(pad, "(Tensor input, SymInt[] pad, int mode, Tensor? value) -> Tensor")
TX_REGISTER(pad_backward, "(Tensor grad, SymInt[] pad, int mode) -> Tensor")
