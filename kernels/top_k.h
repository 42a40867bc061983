#pragma once

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

namespace tensorfold {

// The indices of the `wanted` highest values, in order of index. Ties go to the lower one, and NaN comes last.
inline std::vector<int> highest(const float* values, int count, int wanted) {
    const auto value = [&](int index) { return std::isnan(values[index]) ? -INFINITY : values[index]; };
    std::vector<int> indices(count);
    std::iota(indices.begin(), indices.end(), 0);
    if (wanted < count) {
        std::ranges::nth_element(indices, indices.begin() + wanted,
                                 [&](int a, int b) { return value(a) != value(b) ? value(a) > value(b) : a < b; });
        indices.resize(wanted);
        std::ranges::sort(indices);
    }
    return indices;
}

}  // namespace tensorfold
