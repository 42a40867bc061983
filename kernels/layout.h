// How activations, weights and the KV pool lie in memory.
#pragma once

#include <cstddef>
#include <cstdint>

namespace tensorfold {

constexpr int kPanelWidth = 16;  // outputs that one vector computes side by side
constexpr int kPageRows = kPanelWidth;
constexpr int kMaxHeadDim = 256;

// `static`, so that each vector path keeps its own copy (see simd/vec.h).
static constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
static constexpr int round_up(int a, int multiple) { return ceil_div(a, multiple) * multiple; }

// Activations. At least kPanelWidth floats of padding follow each row: kernels may read and
// overwrite them, and nothing depends on what they hold.
struct Rows {
    float* data;
    int width;
    ptrdiff_t stride;
};

enum class WeightType { bf16, f16, f32 };

static constexpr int element_bytes(WeightType type) { return type == WeightType::f32 ? 4 : 2; }

// A weight matrix in its stored type, packed in panels of kPanelWidth outputs. A panel holds its
// outputs' weights for input 0, then for input 1, and so on. In bf16 each two inputs are
// interleaved instead, so that one load and a shift or a mask widens either.
struct Matrix {
    std::byte* panels;
    WeightType type;
    int outputs;
    int inputs;
    const float* bias;  // null, or padded to whole panels
};

static constexpr size_t panel_bytes(WeightType type, int inputs) {
    return size_t{kPanelWidth} * round_up(inputs, 2) * element_bytes(type);
}

// One layer's keys and values in float16, as [page][KV head][keys, values]. Both are panels: keys
// as [dimension][position], values as [16 dimensions][position][dimension].
struct KvPages {
    uint16_t* data;
    int kv_heads;
    int head_dim;
};

static constexpr int key_elements(int head_dim) { return head_dim * kPageRows; }
static constexpr int head_page_elements(int head_dim) {
    return key_elements(head_dim) + round_up(head_dim, kPanelWidth) * kPageRows;
}

}  // namespace tensorfold
