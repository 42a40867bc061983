// A vector path: every compute kernel, compiled for one instruction set. All give the same bits.
// A kernel is one thread's piece of an operation; ops.h cuts operations into pieces.
#pragma once

#include "layout.h"

namespace tensorfold {

constexpr int kMaxQueries = 48;

// Query vectors that read one KV head of one lane, in order of position.
struct QueryGroup {
    const uint16_t* head;  // this head's keys and values in page 0
    ptrdiff_t page_stride;
    const int32_t* page_table;
    int head_dim;
    float scale;
    int reach;  // how many of its visible keys a query attends to, counting back
    int count;
    const float* query[kMaxQueries];
    float* out[kMaxQueries];
    int visible_keys[kMaxQueries];
};

struct VectorPath {
    const char* name;
    int tile_rows;
    // out = x * weights^T + bias, for `rows` rows and the panels from `first_panel` to `end_panel`.
    void (*product)(Rows x, int rows, const Matrix& weights, int first_panel, int end_panel, Rows out);
    void (*read_weight_row)(const Matrix& weights, int output, float* out);
    void (*add)(float* sum, const float* addend, int width);
    void (*rms_norm)(const float* x, const float* weight, float epsilon, int width, float* out);
    void (*silu_gate)(const float* gate, const float* up, int width, float* out);
    void (*rotate)(float* head, const float* cos_sin, int head_dim);
    void (*store_key_value)(const float* key, const float* value, int head_dim, int page_row, uint16_t* head_page);
    void (*attend)(const QueryGroup& group);
    float (*max)(const float* x, int width);
    // out = exp((x - shift) * scale). Returns their sum.
    double (*exp_sum)(const float* x, float shift, float scale, int width, float* out);
};

extern const VectorPath scalar_path, avx2_path, avx512_path, neon_path;

}  // namespace tensorfold
