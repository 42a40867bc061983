// The state that PTX instructions act on. Each instruction runs for the 32 lanes of a warp at once.
#pragma once

#include <bit>
#include <cstdint>
#include <cstring>
#include <string>
#include <type_traits>
#include <vector>

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using s8 = int8_t;
using s16 = int16_t;
using s32 = int32_t;
using s64 = int64_t;

constexpr int LANES = 32;
using LaneMask = u32;
constexpr LaneMask ALL_LANES = ~0u;

// 32 bits for each lane. A register, a constant or a parameter takes one slot, and one of 64 bits takes the next too.
struct alignas(64) Slot {
    u32 lanes[LANES];
};

struct Warp;
struct Instruction;
using Handler = void (*)(Warp&, const Instruction&, LaneMask);

// These three structures are filled in by native.py.
struct Instruction {
    Handler handler;
    s32 guard;         // a predicate's slot, negated for @!p, or 0
    s32 operands[15];  // slots, in PTX's order. An address is a slot and an offset, and a label is an index.
};

// What one pointer argument may reach: rows of a tensor, without the gaps between them.
struct Region {
    u8* data;
    u64 address;  // as the kernel sees it. Its top bits are the region's index, so a stray pointer keeps its origin.
    u64 span_bytes, row_bytes, stride_bytes;
};
constexpr int REGION_SHIFT = 44;

struct Launch {
    const Instruction* code;
    const u32* initial_slots;
    const Region* regions;
    u32 slot_count, region_count, grid[3], warps, shared_bytes, local_bytes;
};

struct Fault {
    std::string reason;
    s32 region = -1;
};

struct Warp {
    // Lanes that a branch has parted from the rest. They meet again only where an instruction needs them all.
    struct Path {
        u32 next;
        LaneMask lanes;
        bool waiting;
    };

    const Launch* launch;
    Slot* slots;
    u8 *shared, *local;
    u32 next;
    LaneMask active, live;
    bool at_barrier, has_polled;
    std::vector<Path> others;
    Slot carry;

    // True once every live lane is at this instruction. Until then, other lanes run.
    bool converge(LaneMask executing);

    template <class T>
    T read(s32 slot, int lane) const {
        const u32 low = slots[slot].lanes[lane];
        if constexpr (sizeof(T) == 8) {
            return std::bit_cast<T>(u64(slots[slot + 1].lanes[lane]) << 32 | low);
        } else if constexpr (sizeof(T) == 4) {
            return std::bit_cast<T>(low);
        } else {
            return T(low);
        }
    }

    template <class ValueOfLane>
    void write(s32 slot, LaneMask mask, ValueOfLane value_of) {
        using T = decltype(value_of(0));
        Slot low, high;
        for (int lane = 0; lane < LANES; ++lane) {
            if constexpr (sizeof(T) == 8) {
                const u64 bits = std::bit_cast<u64>(value_of(lane));
                low.lanes[lane] = u32(bits);
                high.lanes[lane] = u32(bits >> 32);
            } else if constexpr (sizeof(T) == 4) {
                low.lanes[lane] = std::bit_cast<u32>(value_of(lane));
            } else {
                low.lanes[lane] = u32(value_of(lane));
            }
        }
        assign(slot, mask, low);
        if constexpr (sizeof(T) == 8) assign(slot + 1, mask, high);
    }

    void assign(s32 slot, LaneMask mask, const Slot& values) {
        if (mask == ALL_LANES) {
            slots[slot] = values;
        } else {
            blend(slot, mask, values);
        }
    }

    void blend(s32 slot, LaneMask mask, const Slot& values);
};

// Only an instruction that is defined, by its whole name and its number of operands, can run.
void define(const std::string& name, int operand_count, Handler handler);

void define_integers();
void define_floats();
void define_memory();
void define_collectives();
