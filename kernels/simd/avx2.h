// Eight floats a register, with FMA and F16C. scalar.h states what each operation means.
#pragma once

#include <immintrin.h>

#include <cstdint>

namespace tensorfold {
namespace {

struct Register {
    using Floats = __m256;
    static constexpr const char* kName = "avx2";
    static constexpr int kLanes = 8;
    static constexpr int kTileVectors = 6;
    static constexpr int kTileRows = 6;

    static Floats splat(float a) { return _mm256_set1_ps(a); }
    static Floats load(const float* from) { return _mm256_loadu_ps(from); }
    static void store(float* to, Floats a) { _mm256_storeu_ps(to, a); }
    static Floats add(Floats a, Floats b) { return _mm256_add_ps(a, b); }
    static Floats sub(Floats a, Floats b) { return _mm256_sub_ps(a, b); }
    static Floats mul(Floats a, Floats b) { return _mm256_mul_ps(a, b); }
    static Floats div(Floats a, Floats b) { return _mm256_div_ps(a, b); }
    static Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
    static Floats max(Floats a, Floats b) { return _mm256_max_ps(a, b); }
    static Floats min(Floats a, Floats b) { return _mm256_min_ps(a, b); }
    static Floats if_less(Floats a, Floats b, Floats yes, Floats no) {
        return _mm256_blendv_ps(no, yes, _mm256_cmp_ps(a, b, _CMP_LT_OQ));
    }
    static Floats low_bits_to_exponent(Floats a) {
        return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_castps_si256(a), 23));
    }
    static __m256i load_pairs(const uint16_t* pairs) {
        return _mm256_loadu_si256(reinterpret_cast<const __m256i*>(pairs));
    }
    static Floats load_bf16_first(const uint16_t* pairs) {
        return _mm256_castsi256_ps(_mm256_slli_epi32(load_pairs(pairs), 16));
    }
    static Floats load_bf16_second(const uint16_t* pairs) {
        // The mask has to stay in memory: the largest tile needs every register, and would spill a sum.
        static constexpr __v8si kHighHalves = __v8si{} | ~0xffff;
        Floats high;
        asm("vpand %2, %1, %0" : "=x"(high) : "x"(load_pairs(pairs)), "m"(kHighHalves));
        return high;
    }
    static Floats load_f16(const uint16_t* from) {
        return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
    }
    static __m128i load_bytes(const uint8_t* from) { return _mm_loadl_epi64(reinterpret_cast<const __m128i*>(from)); }
    static Floats load_i8(const uint8_t* from) { return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(load_bytes(from))); }
    static Floats load_bits(const uint8_t* from, int shift, int mask) {
        const __m256i shifted = _mm256_srli_epi32(_mm256_cvtepu8_epi32(load_bytes(from)), shift);
        return _mm256_cvtepi32_ps(mask << shift >= 0x80 ? shifted : _mm256_and_si256(shifted, _mm256_set1_epi32(mask)));
    }
    static Floats load_as_f16(const uint8_t* from, int up, int down, uint16_t mask) {
        const __m128i moved = _mm_srai_epi16(_mm_slli_epi16(_mm_cvtepu8_epi16(load_bytes(from)), up), down);
        return _mm256_cvtph_ps(_mm_and_si128(moved, _mm_set1_epi16(mask)));
    }
    static void store_f16(uint16_t* to, Floats a) {
        _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm256_cvtps_ph(a, _MM_FROUND_TO_NEAREST_INT));
    }
};

}  // namespace
}  // namespace tensorfold
