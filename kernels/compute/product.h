// Matrix products over packed weights.
#pragma once

#include "tile.h"

namespace tensorfold {
namespace {

// How far ahead a lone tile of rows, which waits on memory, fetches each panel.
constexpr ptrdiff_t kStreamingLookaheadBytes = 2048;

// Weights that a tile fetches for later tiles while it computes.
struct Lookahead {
    const std::byte* next;
    ptrdiff_t bytes_per_input;
};

template <class Weight>
const typename Weight::Stored* panel_of(const Matrix& weights, int panel) {
    const std::byte* start = weights.panels + panel * panel_bytes(weights.type, weights.inputs);
    return reinterpret_cast<const typename Weight::Stored*>(start);
}

template <class Weight, int R, int P>
__attribute__((noinline)) void product_tile(Rows x, const Matrix& weights, int first_panel, Rows out, Lookahead ahead) {
    const int first_output = first_panel * kPanelWidth;
    Tile<Weight, R, P> tile;
    TF_UNROLL for (int p = 0; p < P; ++p)
        tile.panel[p] = panel_of<Weight>(weights, first_panel + p);
    tile.each_sum([&](Vec& sum, int, int column) {
        sum = weights.bias ? load(weights.bias + first_output + column) : splat(0.0f);
    });
    const ptrdiff_t panel_stride = panel_bytes(weights.type, weights.inputs);
    tile.accumulate(x.data, x.stride, 0, weights.inputs, [&](ptrdiff_t input) {
        TF_UNROLL for (int p = 0; p < P; ++p)
            prefetch_to_l2(ahead.next + p * panel_stride + input * ahead.bytes_per_input);
    });
    tile.each_sum(
        [&](Vec& sum, int row, int column) { store(out.data + row * out.stride + first_output + column, sum); });
}

template <class Weight>
void product_of(Rows x, int rows, const Matrix& weights, int first_panel, int end_panel, Rows out) {
    const int row_tiles = ceil_div(rows, Register::kTileRows);
    const int strip_panels = tile_panels(ceil_div(rows, row_tiles));
    const ptrdiff_t panel_stride = panel_bytes(weights.type, weights.inputs);
    const ptrdiff_t bytes_per_input = ceil_div(kPanelWidth * sizeof(typename Weight::Stored), row_tiles);
    // A strip of panels stays in cache while every row passes over it, and the tiles share the
    // fetching of the next strip between them.
    for (int strip = first_panel; strip < end_panel; strip += strip_panels) {
        ptrdiff_t fetched = row_tiles > 1 ? strip_panels * panel_stride : kStreamingLookaheadBytes;
        down_rows(rows, [&](auto height, int row) {
            constexpr int R = decltype(height)::value;
            const Rows x_tile{x.data + row * x.stride, x.width, x.stride};
            const Rows out_tile{out.data + row * out.stride, out.width, out.stride};
            across_panels<R>(least(strip_panels, end_panel - strip), [&](auto width, int offset) {
                const int panel = strip + offset;
                const Lookahead ahead{weights.panels + panel * panel_stride + fetched, bytes_per_input};
                product_tile<Weight, R, decltype(width)::value>(x_tile, weights, panel, out_tile, ahead);
            });
            fetched += bytes_per_input * weights.inputs;
        });
    }
}

template <class Body>
TF_INLINE void with_weight_type(WeightType type, Body body) {
    switch (type) {
        case WeightType::bf16:
            return body(Bf16{});
        case WeightType::f16:
            return body(F16{});
        case WeightType::f32:
            return body(F32{});
    }
}

void product(Rows x, int rows, const Matrix& weights, int first_panel, int end_panel, Rows out) {
    with_weight_type(weights.type,
                     [&](auto weight) { product_of<decltype(weight)>(x, rows, weights, first_panel, end_panel, out); });
}

void read_weight_row(const Matrix& weights, int output, float* out) {
    with_weight_type(weights.type, [&](auto weight) {
        const auto* panel = panel_of<decltype(weight)>(weights, output / kPanelWidth);
        for (int input = 0; input < weights.inputs; ++input) {
            float column[kPanelWidth];
            store(column, weight.read(panel + (input & ~1) * kPanelWidth, input & 1));
            out[input] = column[output % kPanelWidth];
        }
    });
}

}  // namespace
}  // namespace tensorfold
