"""A convolution in one or two dimensions, with any pointwise epilogue.

    y = epilogue(conv(x, weight))

For each image this is the product of the weights, [filters, taps * channels], with a matrix that has a column for
each output pixel. That matrix is never made whole: each panel of it is gathered from the image just before its use.
"""

import torch

from ..cpp_common import build
from ..cpp_product import epilogue_arguments, product_code

TUNE = {"BLOCK_M": [512, 256], "BLOCK_K": [1024, 384], "STRIP": [64, 128]}

KERNEL = r"""
typedef ELEMENT T;
// One dimension of the image.
struct Axis {
  int size, out, taps, stride, padding, dilation;
  Mask holds(Mask at) const { return (at >= 0) & (at < size); }
};

// A vector of pixels from each of `count` planes, 0 in lanes that are not `inside`. `at` lies in [low, high].
INLINE void gather_pixels(float* to, const T* from, int plane, int count, Mask at, Mask inside, int low, int high) {
  const int first = most(0, least(low, plane - W)), second = most(0, least(high + 1, plane) - W);
  auto each_plane = [&](auto read) __attribute__((always_inline)) {
    for (Size c = 0; c < count; c++) put(to + c * PANEL, (Floats)((Mask)read(from + c * plane) & inside));
  };
  if (plane >= W && second <= first) {
    const Mask lanes = (at - first) & (W - 1);
    each_plane([=](const T* x) { return permuted(get(x + first), lanes); });
  } else if (plane >= W && second <= first + W) {
    const Mask early = at - first < W, lanes = (early ? at - first : at - second) & (W - 1);
    each_plane([=](const T* x) { return early ? permuted(get(x + first), lanes) : permuted(get(x + second), lanes); });
  } else {
    int offsets[W];
    store(offsets, at & inside, W);
    for (Size c = 0; c < count; c++) {
#pragma GCC unroll 16
      for (int lane = 0; lane < W; lane++) to[c * PANEL + lane] = get_one(from + c * plane + offsets[lane]);
    }
    for (Size c = 0; c < count; c++) put(to + c * PANEL, (Floats)((Mask)get(to + c * PANEL) & inside));
  }
}

#define AXIS_PARAMETERS(x) int x##size, int x##out, int x##taps, int x##stride, int x##padding, int x##dilation
#define AXIS(x) {x##size, x##out, x##taps, x##stride, x##padding, x##dilation}
extern "C" void convolution(
    const T* x, const float* weights, Size batches, Size channels, Size filters, AXIS_PARAMETERS(down_),
    AXIS_PARAMETERS(across_), EPILOGUE_PARAMETERS) {
  const Axis down AXIS(down_), across AXIS(across_);
  const Size plane = down.size * across.size, pixels = down.out * across.out, k = down.taps * across.taps * channels;
  const Product product{batches, filters, pixels, k, weights, 0, k};
  const Epilogue epilogue = EPILOGUE(filters, pixels);
  epilogue.prepare(batches * filters * pixels);
#pragma omp parallel if (is_worth_threads(product))
  {
    alignas(64) float room[BLOCK_K * PANEL];
    auto panel = [&](Size batch, Size index, int, Size from, Size depth) {
      for (Size column = 0; column < PANEL && index * PANEL + column < pixels; column += W) {
        const auto lower = [](Mask a, Mask b) { return a < b ? a : b; };
        const Mask pixel = lower(lane_numbers() + (int)(index * PANEL + column), splat((int)pixels - 1));
        const Mask row = pixel / across.out, top = row * down.stride - down.padding;
        const Mask left = (pixel - row * across.out) * across.stride - across.padding;
        const Mask corner = top * across.size + left;
        const int low = fold(corner, lower)[0], high = -fold(-corner, lower)[0];
        int channel = from % channels, i = from / channels / across.taps, j = from / channels % across.taps;
        for (Size at = 0, count; at < depth; at += count, channel = 0) {
          const int below = i * down.dilation, beside = j * across.dilation, shift = below * across.size + beside;
          const Mask inside = down.holds(top + below) & across.holds(left + beside);
          count = least(channels - channel, depth - at);
          gather_pixels(room + at * PANEL + column, x + (batch * channels + channel) * plane, plane, count,
                        corner + shift, inside, low + shift, high + shift);
          if (++j == across.taps) j = 0, i++;
        }
      }
      return room;
    };
    share_of_product<false>(product, panel, epilogue);
  }
}
"""


class Convolution:
    """Call it with x, a list of the filters, and the epilogue's operands. It returns a list of outputs.

    See `product_code` for the epilogue and its dtypes. With `weights`, which then are the filters, pass None as the
    list. `steps` holds the stride, the padding and the dilation of each dimension.
    """

    def __init__(self, epilogue, dtype, operands, outputs, steps, weights=None):
        tuned = {name: values[0] for name, values in TUNE.items()}
        self.kernel = build(
            product_code(epilogue, operands, outputs) + KERNEL, "convolution", ELEMENT=dtype, PARTS=1, **tuned
        )
        self.outputs, self.steps, self.filters = outputs, steps, weights and _by_tap(weights[0])

    def __call__(self, x, filters, *operands):
        weights = _by_tap(filters[0]) if filters else self.filters
        (batches, channels, *sizes), (count, *taps, _) = x.shape, weights.shape
        axes = [
            (size, (size + 2 * padding - dilation * (tap - 1) - 1) // stride + 1, tap, stride, padding, dilation)
            for size, tap, (stride, padding, dilation) in zip(sizes, taps, self.steps, strict=True)
        ]
        shape = (batches, count, *(axis[1] for axis in axes))
        down, across = ((1, 1, 1, 1, 0, 1), *axes)[-2:]
        outputs = [x.new_empty(shape, dtype=dtype) for dtype in self.outputs]
        extra = epilogue_arguments(operands, shape, batches, count, down[1] * across[1])
        self.kernel(x.contiguous(), weights, batches, channels, count, *down, *across, *extra, *outputs)
        return outputs


def _by_tap(weight):
    """As float32 [filters, *taps, channels], so that neighbouring rows of a panel are gathered alike."""
    return weight.movedim(1, -1).to(torch.float32).contiguous()
