// Sixteen floats a register (AVX-512F). scalar.h states what each operation means.
#pragma once

// GCC 12 warns about the placeholder operands inside its own intrinsics.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#include <cstdint>

namespace tensorfold {
namespace {

struct Register {
    using Floats = __m512;
    static constexpr const char* kName = "avx512";
    static constexpr int kLanes = 16;
    static constexpr int kTileVectors = 24;
    static constexpr int kTileRows = 6;  // by four panels: 12 by two is a tenth slower on Zen 4

    static Floats splat(float a) { return _mm512_set1_ps(a); }
    static Floats load(const float* from) { return _mm512_loadu_ps(from); }
    static void store(float* to, Floats a) { _mm512_storeu_ps(to, a); }
    static Floats add(Floats a, Floats b) { return _mm512_add_ps(a, b); }
    static Floats sub(Floats a, Floats b) { return _mm512_sub_ps(a, b); }
    static Floats mul(Floats a, Floats b) { return _mm512_mul_ps(a, b); }
    static Floats div(Floats a, Floats b) { return _mm512_div_ps(a, b); }
    static Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
    static Floats max(Floats a, Floats b) { return _mm512_max_ps(a, b); }
    static Floats min(Floats a, Floats b) { return _mm512_min_ps(a, b); }
    static Floats if_less(Floats a, Floats b, Floats yes, Floats no) {
        return _mm512_mask_blend_ps(_mm512_cmp_ps_mask(a, b, _CMP_LT_OQ), no, yes);
    }
    static Floats low_bits_to_exponent(Floats a) {
        return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_castps_si512(a), 23));
    }
    static Floats load_bf16_first(const uint16_t* pairs) {
        return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_loadu_si512(pairs), 16));
    }
    static Floats load_bf16_second(const uint16_t* pairs) {
        return _mm512_castsi512_ps(_mm512_and_si512(_mm512_loadu_si512(pairs), _mm512_set1_epi32(~0xffff)));
    }
    static Floats load_f16(const uint16_t* from) {
        return _mm512_cvtph_ps(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(from)));
    }
    static __m128i load_bytes(const uint8_t* from) { return _mm_loadu_si128(reinterpret_cast<const __m128i*>(from)); }
    static Floats load_i8(const uint8_t* from) { return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(load_bytes(from))); }
    static Floats load_bits(const uint8_t* from, int shift, int mask) {
        const __m512i shifted = _mm512_srli_epi32(_mm512_cvtepu8_epi32(load_bytes(from)), shift);
        return _mm512_cvtepi32_ps(_mm512_and_si512(shifted, _mm512_set1_epi32(mask)));
    }
    static Floats load_as_f16(const uint8_t* from, int up, int down, uint16_t mask) {
        const __m256i moved = _mm256_srai_epi16(_mm256_slli_epi16(_mm256_cvtepu8_epi16(load_bytes(from)), up), down);
        return _mm512_cvtph_ps(_mm256_and_si256(moved, _mm256_set1_epi16(mask)));
    }
    static void store_f16(uint16_t* to, Floats a) {
        _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), _mm512_cvtps_ph(a, _MM_FROUND_TO_NEAREST_INT));
    }
};

}  // namespace
}  // namespace tensorfold
