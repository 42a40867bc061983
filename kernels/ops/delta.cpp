// The gated delta rule, with a task for each head of each lane.
#include "../ops.h"

namespace tensorfold {

void delta_rule(Cpu& cpu, int rows, Rows inputs, QueryHeads heads, DeltaShape shape, const float* weights,
                const RowPlaces& places, const LaneState* lanes, float* slots, Rows out) {
    const int keys = ceil_div(heads.skipped + heads.count, heads.per_kv_head) * shape.key_dim;
    const int channels = 2 * keys + heads.count * shape.value_dim;
    const float* log_rates = weights + shape.taps * channels;
    const std::vector<Stretch> stretches = stretches_of(rows, places.lanes);
    cpu.pool.run(static_cast<int>(stretches.size()) * heads.count, [&](int task) {
        const auto [first_row, end_row] = stretches[task / heads.count];
        const int head = task % heads.count, query = (heads.skipped + head) / heads.per_kv_head * shape.key_dim;
        const LaneState lane = lanes[places.lanes[first_row]];
        cpu.path.scan_delta({
            .shape = shape,
            .settled = lane.settled,
            .settles = lane.settles,
            .first = places.positions[first_row],
            .end = places.positions[end_row - 1] + 1,
            .state = slots + (ptrdiff_t{lane.slot} * heads.count + head) * slot_head_floats(shape),
            .scratch = thread_scratch(state_floats(shape)),
            .inputs = row_of(inputs, first_row),
            .input_stride = inputs.stride,
            .columns = {query, keys + query, 2 * keys + head * shape.value_dim, channels + head,
                        channels + heads.count + head * shape.decays},
            .filters = weights,
            .filter_stride = channels,
            .log_rate = log_rates[head],
            .decay_bias = log_rates + heads.count + head * shape.decays,
            .out = row_of(out, first_row) + head * shape.value_dim,
            .out_stride = out.stride,
        });
    });
}

}  // namespace tensorfold
