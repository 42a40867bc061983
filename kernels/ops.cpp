#include "ops.h"

#include <cstring>

#include "fixed_math.h"

namespace tensorfold {
namespace {

// Moves whole units: a weight, or in bf16 a pair of them.
template <class Unit>
void pack_row(const std::byte* source, size_t row_bytes, int column, std::byte* panel) {
    std::byte* to = panel + column * sizeof(Unit);
    size_t done = 0;
    for (; done + sizeof(Unit) <= row_bytes; done += sizeof(Unit), to += kPanelWidth * sizeof(Unit)) {
        std::memcpy(to, source + done, sizeof(Unit));
    }
    std::memcpy(to, source + done, row_bytes - done);
}

// A stretch of one lane's query vectors for one KV head, counted along [row][query head].
struct AttentionTask {
    int kv_head, first_head, heads;
    int begin, end;
};

std::vector<AttentionTask> plan_attention(int rows, QueryHeads heads, int kv_heads, const int32_t* lanes) {
    std::vector<AttentionTask> tasks;
    for (int first_row = 0, end_row = 0; first_row < rows; first_row = end_row) {
        while (end_row < rows && lanes[end_row] == lanes[first_row]) ++end_row;
        for (int kv_head = 0; kv_head < kv_heads; ++kv_head) {
            const int first_head = std::max(0, kv_head * heads.per_kv_head - heads.skipped);
            const int count = std::min(heads.count, (kv_head + 1) * heads.per_kv_head - heads.skipped) - first_head;
            for (int begin = first_row * count; begin < end_row * count; begin += kMaxQueries) {
                tasks.push_back({kv_head, first_head, count, begin, std::min(begin + kMaxQueries, end_row * count)});
            }
        }
    }
    return tasks;
}

}  // namespace

void pack(const std::byte* source, int first_output, int outputs, const Matrix& weights) {
    const size_t row_bytes = size_t{1} * weights.inputs * element_bytes(weights.type);
    const auto pack_one = weights.type == WeightType::f16 ? pack_row<uint16_t> : pack_row<uint32_t>;
    for (int i = 0; i < outputs; ++i) {
        const int output = first_output + i;
        std::byte* panel = weights.panels + output / kPanelWidth * panel_bytes(weights.type, weights.inputs);
        pack_one(source + i * row_bytes, row_bytes, output % kPanelWidth, panel);
    }
}

void embed(Cpu& cpu, int rows, const int32_t* tokens, const Matrix& table, int first_token, Rows out) {
    cpu.each_row(rows, out.width, [&](int row) {
        const int output = tokens[row] - first_token;
        if (output >= 0 && output < table.outputs) {
            cpu.path.read_weight_row(table, output, row_of(out, row));
        } else {
            std::fill_n(row_of(out, row), out.width, 0.0f);
        }
    });
}

void keep_owned(Cpu& cpu, int rows, const int32_t* tokens, std::span<const int> token_bounds, Rows offers, Rows out) {
    const auto inner_bounds = token_bounds.subspan(1, token_bounds.size() - 2);
    cpu.each_row(rows, out.width, [&](int row) {
        const auto owner = std::ranges::upper_bound(inner_bounds, tokens[row]) - inner_bounds.begin();
        std::copy_n(row_of(offers, row) + owner * out.width, out.width, row_of(out, row));
    });
}

void select_rows(Cpu& cpu, int rows, const int32_t* sources, Rows x, Rows out) {
    cpu.each_row(rows, out.width, [&](int row) { std::copy_n(row_of(x, sources[row]), out.width, row_of(out, row)); });
}

void linear(Cpu& cpu, int rows, Rows x, const Matrix& weights, Rows out) {
    constexpr int kBlockFloats = 512 * 1024 / sizeof(float);  // a block of rows stays in L2
    constexpr int kTasksPerThread = 4;                        // evens out threads that start late
    constexpr int kStripPanels = 4;                           // the widest tile
    const int panels = ceil_div(weights.outputs, kPanelWidth);
    if (rows == 0 || panels == 0) return;

    const int tile_rows = cpu.path.tile_rows;
    const int most_rows = std::max(4, kBlockFloats / weights.inputs / tile_rows) * tile_rows;
    const int block_rows = round_up(ceil_div(rows, ceil_div(rows, most_rows)), tile_rows);
    const int task_panels = round_up(ceil_div(panels, cpu.pool.threads() * kTasksPerThread), kStripPanels);
    const int tasks_per_block = ceil_div(panels, task_panels);
    cpu.pool.run(ceil_div(rows, block_rows) * tasks_per_block, [&](int task) {
        const int row = task / tasks_per_block * block_rows;
        const int panel = task % tasks_per_block * task_panels;
        cpu.path.product({row_of(x, row), x.width, x.stride}, std::min(block_rows, rows - row), weights, panel,
                         std::min(panels, panel + task_panels), {row_of(out, row), out.width, out.stride});
    });
}

void add(Cpu& cpu, int rows, Rows sum, Rows addend) {
    cpu.each_row(rows, sum.width, [&](int row) { cpu.path.add(row_of(sum, row), row_of(addend, row), sum.width); });
}

void rms_norm(Cpu& cpu, int rows, Rows x, const float* weight, float epsilon, Rows out) {
    cpu.each_row(rows, x.width,
                 [&](int row) { cpu.path.rms_norm(row_of(x, row), weight, epsilon, x.width, row_of(out, row)); });
}

void norm_heads(Cpu& cpu, int rows, Rows x, int first_column, int heads, int head_dim, const float* weight,
                float epsilon) {
    cpu.each_row(rows, heads * head_dim, [&](int row) {
        float normed[kMaxHeadDim];  // the kernel writes whole panels, which would run into the next head
        for (int head = 0; head < heads; ++head) {
            float* values = row_of(x, row) + first_column + head * head_dim;
            cpu.path.rms_norm(values, weight, epsilon, head_dim, normed);
            std::copy_n(normed, head_dim, values);
        }
    });
}

void silu_gate(Cpu& cpu, int rows, Rows gate_up, Rows out) {
    cpu.each_row(rows, gate_up.width, [&](int row) {
        cpu.path.silu_gate(row_of(gate_up, row), row_of(gate_up, row) + out.width, out.width, row_of(out, row));
    });
}

void rope_angles(Cpu& cpu, int rows, const int32_t* positions, const float* frequencies, float scale, Rows out) {
    const int half = out.width / 2;
    cpu.each_row(rows, out.width, [&](int row) {
        for (int i = 0; i < half; ++i) {
            // The angle is rounded to float32, as it was when the model was trained.
            const CosSin turn = fixed_cos_sin(static_cast<float>(positions[row]) * frequencies[i]);
            row_of(out, row)[i] = static_cast<float>(turn.cos) * scale;
            row_of(out, row)[half + i] = static_cast<float>(turn.sin) * scale;
        }
    });
}

void attention(Cpu& cpu, int rows, Rows qkv, Rows angles, QueryHeads heads, const RowPlaces& places, KvPages pages,
               Rows out) {
    const int head_dim = pages.head_dim;
    const ptrdiff_t head_stride = head_page_elements(head_dim);
    const ptrdiff_t page_stride = pages.kv_heads * head_stride;
    const auto page_table_of = [&](int row) {
        return places.page_tables + places.lanes[row] * places.page_table_stride;
    };

    cpu.each_row(rows, qkv.width, [&](int row) {
        float* queries = row_of(qkv, row);
        for (int head = 0; head < heads.count + pages.kv_heads; ++head) {
            cpu.path.rotate(queries + head * head_dim, row_of(angles, row), head_dim);
        }
        const int position = places.positions[row];
        uint16_t* page = pages.data + page_table_of(row)[position / kPageRows] * page_stride;
        for (int head = 0; head < pages.kv_heads; ++head) {
            const float* key = queries + (heads.count + head) * head_dim;
            cpu.path.store_key_value(key, key + pages.kv_heads * head_dim, head_dim, position % kPageRows,
                                     page + head * head_stride);
        }
    });

    const std::vector<AttentionTask> tasks = plan_attention(rows, heads, pages.kv_heads, places.lanes);
    cpu.pool.run(static_cast<int>(tasks.size()), [&](int index) {
        const AttentionTask& task = tasks[index];
        QueryGroup group;
        group.head = pages.data + task.kv_head * head_stride;
        group.page_stride = page_stride;
        group.page_table = page_table_of(task.begin / task.heads);
        group.head_dim = head_dim;
        group.scale = 1.0f / std::sqrt(static_cast<float>(head_dim));
        group.reach = heads.reach;
        group.count = task.end - task.begin;
        for (int q = 0; q < group.count; ++q) {
            const int row = (task.begin + q) / task.heads;
            const int column = (task.first_head + (task.begin + q) % task.heads) * head_dim;
            group.query[q] = row_of(qkv, row) + column;
            group.out[q] = row_of(out, row) + column;
            group.visible_keys[q] = places.positions[row] + 1;
        }
        cpu.path.attend(group);
    });
}

void gather(Cpu& cpu, int rows, Exchange& exchange, Rows piece, std::span<const int> bounds, Rows out) {
    const size_t row_bytes = piece.width * sizeof(float);
    if (rows * row_bytes > exchange.piece_bytes)
        throw std::length_error("a gather's piece is larger than the transport's");
    std::byte* outbox = exchange.outbox();
    cpu.each_row(rows, piece.width,
                 [&](int row) { std::memcpy(outbox + row * row_bytes, row_of(piece, row), row_bytes); });
    exchange.start(rows * row_bytes);
    exchange.wait();
    cpu.each_row(rows, out.width, [&](int row) {
        for (int rank = 0; rank < exchange.ranks; ++rank) {
            const size_t bytes = (bounds[rank + 1] - bounds[rank]) * sizeof(float);
            std::memcpy(row_of(out, row) + bounds[rank], exchange.piece(rank) + row * bytes, bytes);
        }
    });
}

}  // namespace tensorfold
