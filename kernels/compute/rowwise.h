// Kernels that work on one row. They may run up to 15 floats past its end, into its padding.
#pragma once

#include "../simd/vec.h"

namespace tensorfold {
namespace {

void add_row(float* sum, const float* addend, int width) {
    for (int i = 0; i < width; i += kPanelWidth) store(sum + i, load(sum + i) + load(addend + i));
}

void rms_norm(const float* x, const float* weight, float epsilon, int width, float* out) {
    Vec squares = splat(0.0f);
    for (int i = 0; i < width; i += kPanelWidth) {
        const Vec value = keep_first(width - i, load(x + i), 0.0f);
        squares = fma(value, value, squares);
    }
    const Vec scale = splat(1.0f / __builtin_sqrtf(sum_lanes(squares) / static_cast<float>(width) + epsilon));
    for (int i = 0; i < width; i += kPanelWidth) store(out + i, load(x + i) * scale * load(weight + i));
}

void gate(const float* gates, const float* x, bool with_silu, float limit, int width, float* out) {
    for (int i = 0; i < width; i += kPanelWidth) {
        const Vec opening = min(splat(limit), load(gates + i));
        const Vec value = max(splat(-limit), min(splat(limit), load(x + i)));
        store(out + i, (with_silu ? silu(opening) : sigmoid(opening)) * value);
    }
}

void add_scaled(const float* x, float weight, int width, float* sum) {
    for (int i = 0; i < width; i += kPanelWidth) store(sum + i, fma(splat(weight), load(x + i), load(sum + i)));
}

void sigmoid_of_row(const float* x, int width, float* out) {
    for (int i = 0; i < width; i += kPanelWidth) store(out + i, sigmoid(load(x + i)));
}

// RoPE in place: dimension i turns with dimension i + dims / 2. Heads lie side by side, so
// this one stays within its head.
void rotate(float* __restrict head, const float* __restrict cos_sin, int dims) {
    const int half = dims / 2;
    for (int i = 0; i < half; ++i) {
        const float first = head[i], second = head[half + i];
        const float cos = cos_sin[i], sin = cos_sin[half + i];
        head[i] = first * cos - second * sin;
        head[half + i] = second * cos + first * sin;
    }
}

float max_of_row(const float* x, int width) {
    Vec best = splat(-kInfinity);
    for (int i = 0; i < width; i += kPanelWidth) best = max(keep_first(width - i, load(x + i), -kInfinity), best);
    return max_lane(best);
}

double exp_sum(const float* x, float shift, float scale, int width, float* out) {
    constexpr int kBlock = 256;  // summed in float32; the blocks are summed in float64
    double total = 0;
    for (int block = 0; block < width; block += kBlock) {
        Vec sum = splat(0.0f);
        for (int i = block; i < least(block + kBlock, width); i += kPanelWidth) {
            const Vec value = keep_first(width - i, exp((load(x + i) - splat(shift)) * splat(scale)), 0.0f);
            store(out + i, value);
            sum = sum + value;
        }
        total += sum_lanes(sum);
    }
    return total;
}

}  // namespace
}  // namespace tensorfold
