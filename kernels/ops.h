// The operations that models call, each over a step's first `rows` rows. They cut the work into
// tasks for a vector path's kernels. No sum crosses a task's edge, so the cut never changes a bit.
#pragma once

#include <span>

#include "cpu.h"
#include "exchange.h"

namespace tensorfold {

// Where each row of a step sits. A lane's rows are adjacent and in order of position.
struct RowPlaces {
    const int32_t* lanes;
    const int32_t* positions;
    const int32_t* page_tables;  // one a lane
    ptrdiff_t page_table_stride;
};

// A rank's query heads. Its activations hold them, then its key heads, then its value heads.
struct QueryHeads {
    int count;
    int per_kv_head;  // in the whole model
    int skipped;      // the first KV head's query heads that earlier ranks own
    int reach;        // how many keys each attends to, counting back from its own
};

// Copies row-major weights, in their stored type, into `weights` from `first_output` on.
void pack(const std::byte* source, int first_output, int outputs, const Matrix& weights);

// Each token's row of `table`, which starts at `first_token`. Other ranks' tokens get zeros.
void embed(Cpu& cpu, int rows, const int32_t* tokens, const Matrix& table, int first_token, Rows out);
// `offers` holds each rank's embed() side by side. Keeps that of the rank that owns the token.
void keep_owned(Cpu& cpu, int rows, const int32_t* tokens, std::span<const int> token_bounds, Rows offers, Rows out);
void select_rows(Cpu& cpu, int rows, const int32_t* sources, Rows x, Rows out);
void linear(Cpu& cpu, int rows, Rows x, const Matrix& weights, Rows out);
void add(Cpu& cpu, int rows, Rows sum, Rows addend);
void rms_norm(Cpu& cpu, int rows, Rows x, const float* weight, float epsilon, Rows out);
// In place, each of `heads` heads that lie side by side from `first_column` on.
void norm_heads(Cpu& cpu, int rows, Rows x, int first_column, int heads, int head_dim, const float* weight,
                float epsilon);
// `gate_up` holds the gate's columns, then as many of the up projection's.
void silu_gate(Cpu& cpu, int rows, Rows gate_up, Rows out);
// Each position's cosines, then its sines, times `scale`.
void rope_angles(Cpu& cpu, int rows, const int32_t* positions, const float* frequencies, float scale, Rows out);
// Rotates the queries and keys in `qkv`, stores keys and values, and attends to them as stored.
void attention(Cpu& cpu, int rows, Rows qkv, Rows angles, QueryHeads heads, const RowPlaces& places, KvPages pages,
               Rows out);
// Joins every rank's columns. Rank r's are those from bounds[r] to bounds[r + 1].
void gather(Cpu& cpu, int rows, Exchange& exchange, Rows piece, std::span<const int> bounds, Rows out);

}  // namespace tensorfold
