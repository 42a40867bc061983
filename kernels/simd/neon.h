// Four floats a register (AArch64). scalar.h states what each operation means.
#pragma once

#include <arm_neon.h>

#include <cstdint>

namespace tensorfold {
namespace {

struct Register {
    using Floats = float32x4_t;
    static constexpr const char* kName = "neon";
    static constexpr int kLanes = 4;
    static constexpr int kTileVectors = 5;
    static constexpr int kTileRows = 5;

    static Floats splat(float a) { return vdupq_n_f32(a); }
    static Floats load(const float* from) { return vld1q_f32(from); }
    static void store(float* to, Floats a) { vst1q_f32(to, a); }
    static Floats add(Floats a, Floats b) { return vaddq_f32(a, b); }
    static Floats sub(Floats a, Floats b) { return vsubq_f32(a, b); }
    static Floats mul(Floats a, Floats b) { return vmulq_f32(a, b); }
    static Floats div(Floats a, Floats b) { return vdivq_f32(a, b); }
    static Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
    // Not vmaxq and vminq, which treat NaN and signed zeros differently from the other paths.
    static Floats max(Floats a, Floats b) { return if_less(b, a, a, b); }
    static Floats min(Floats a, Floats b) { return if_less(a, b, a, b); }
    static Floats if_less(Floats a, Floats b, Floats yes, Floats no) { return vbslq_f32(vcltq_f32(a, b), yes, no); }
    static Floats low_bits_to_exponent(Floats a) {
        return vreinterpretq_f32_u32(vshlq_n_u32(vreinterpretq_u32_f32(a), 23));
    }
    static uint32x4_t load_pairs(const uint16_t* pairs) { return vreinterpretq_u32_u16(vld1q_u16(pairs)); }
    static Floats load_bf16_first(const uint16_t* pairs) {
        return vreinterpretq_f32_u32(vshlq_n_u32(load_pairs(pairs), 16));
    }
    static Floats load_bf16_second(const uint16_t* pairs) {
        return vreinterpretq_f32_u32(vandq_u32(load_pairs(pairs), vdupq_n_u32(0xffff0000)));
    }
    static Floats load_f16(const uint16_t* from) { return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from))); }
    static uint16x4_t load_bytes(const uint8_t* from) {
        uint32_t four;
        __builtin_memcpy(&four, from, sizeof four);
        return vget_low_u16(vmovl_u8(vcreate_u8(four)));
    }
    static int16x4_t up_and_down(const uint8_t* from, int up, int down) {
        return (vreinterpret_s16_u16(load_bytes(from) << up)) >> down;
    }
    static Floats load_i8(const uint8_t* from) { return vcvtq_f32_s32(vmovl_s16(up_and_down(from, 8, 8))); }
    static Floats load_bits(const uint8_t* from, int shift, int mask) {
        return vcvtq_f32_u32(vmovl_u16(vand_u16(load_bytes(from) >> shift, vdup_n_u16(mask))));
    }
    static Floats load_as_f16(const uint8_t* from, int up, int down, uint16_t mask) {
        return vcvt_f32_f16(vreinterpret_f16_s16(vand_s16(up_and_down(from, up, down), vdup_n_s16(mask))));
    }
    static void store_f16(uint16_t* to, Floats a) { vst1_u16(to, vreinterpret_u16_f16(vcvt_f16_f32(a))); }
};

}  // namespace
}  // namespace tensorfold
