// Logarithm, sine and cosine as fixed series in float64, since libm's bits vary between machines.
#pragma once

#include <cmath>
#include <cstdint>
#include <numbers>

namespace tensorfold {

// For positive, normal x.
inline double fixed_log(double x) {
    int exponent;
    double mantissa = std::frexp(x, &exponent);
    if (mantissa < std::numbers::sqrt2 / 2) {
        mantissa *= 2;
        --exponent;
    }
    // log m = 2 atanh z, and |z| < 0.172.
    const double z = (mantissa - 1) / (mantissa + 1);
    double series = 0;
    for (int power = 21; power > 0; power -= 2) series = series * z * z + 1.0 / power;
    return 2 * z * series + exponent * std::numbers::ln2;
}

struct CosSin {
    double cos, sin;
};

// Within 1e-8 for angles up to 1e7, which is finer than float32 can show.
inline CosSin fixed_cos_sin(double angle) {
    const double quarter_turns = std::floor(angle * (2 / std::numbers::pi) + 0.5);
    const double r = angle - quarter_turns * (std::numbers::pi / 2);
    double cos = 1, sin = 1;
    for (int n = 14; n > 0; n -= 2) {
        cos = 1 - cos * r * r * (1.0 / (n * (n - 1)));
        sin = 1 - sin * r * r * (1.0 / (n * (n + 1)));
    }
    sin *= r;
    switch (static_cast<int64_t>(quarter_turns) & 3) {
        case 0:
            return {cos, sin};
        case 1:
            return {-sin, cos};
        case 2:
            return {-cos, -sin};
        default:
            return {sin, -cos};
    }
}

}  // namespace tensorfold
