// Runs a grid: one block at a time, and each of its warps in turn as far as the next barrier.
#include "machine.h"

#include <unistd.h>

#include <cstdio>

namespace {

// The first slots, as in decoder.py. Slot 0 is unused, so that it can mean "no guard".
constexpr int THREAD_ID = 1, LANE_ID = 2, BLOCK_ID = 3, GRID_SIZE = 6;
constexpr u8 POISON = 0xFF;  // NaN in every float type

struct Definition {
    std::string name;
    int operand_count;
    Handler handler;
};
std::vector<Definition> definitions;

void fill(Slot& slot, u32 value) {
    for (u32& lane : slot.lanes) lane = value;
}

void switch_path(Warp& warp) {
    for (auto path = warp.others.begin(); path != warp.others.end(); ++path) {
        if (!path->waiting || path->lanes == warp.live) {
            warp.next = path->next;
            warp.active = path->lanes;
            warp.others.erase(path);
            return;
        }
    }
    throw Fault{"the lanes of a warp wait for each other at different instructions"};
}

void branch(Warp& warp, const Instruction& instruction, LaneMask taken) {
    if (taken != warp.active) warp.others.push_back({warp.next, warp.active & ~taken, false});
    if (warp.has_polled && u32(instruction.operands[0]) < warp.next) usleep(50);  // it waits for a host thread
    warp.has_polled = false;
    warp.active = taken;
    warp.next = instruction.operands[0];
}

void finish(Warp& warp, const Instruction&, LaneMask finished) {
    warp.live &= ~finished;
    warp.active &= ~finished;
    if (warp.live && !warp.active) switch_path(warp);
}

void barrier(Warp& warp, const Instruction& instruction, LaneMask mask) {
    if (warp.read<u32>(instruction.operands[0], 0) != 0) throw Fault{"only barrier 0 is modelled"};
    warp.at_barrier = warp.converge(mask);
}

LaneMask true_lanes(const Slot& predicate) {
    LaneMask mask = 0;
    for (u32 lane = 0; lane < LANES; ++lane) mask |= (predicate.lanes[lane] & 1) << lane;
    return mask;
}

void run_to_barrier(Warp& warp) {
    const Instruction* code = warp.launch->code;
    for (warp.at_barrier = false; warp.live && !warp.at_barrier;) {
        const Instruction& instruction = code[warp.next++];
        LaneMask mask = warp.active;
        if (instruction.guard > 0) mask &= true_lanes(warp.slots[instruction.guard]);
        if (instruction.guard < 0) mask &= ~true_lanes(warp.slots[-instruction.guard]);
        if (mask) instruction.handler(warp, instruction, mask);
    }
}

// Every other block takes its warps backwards, so that a missing barrier shows whichever warp it favours.
void run_block(std::vector<Warp>& warps, bool backwards, Warp*& running) {
    for (const Warp* waiting = &warps[0]; waiting;) {
        waiting = nullptr;
        for (size_t turn = 0; turn < warps.size(); ++turn) {
            running = &warps[backwards ? warps.size() - 1 - turn : turn];
            run_to_barrier(*running);
            if (!running->live) continue;
            if (waiting && waiting->next != running->next) throw Fault{"warps wait at different barriers"};
            waiting = running;
        }
    }
}

void run_grid(const Launch& launch, std::vector<Warp>& warps, Warp*& running) {
    thread_local std::vector<Slot> slots;  // kept, since fresh pages cost more than most launches do
    if (slots.size() < launch.slot_count * warps.size()) slots.resize(launch.slot_count * warps.size());
    std::vector<u8> shared(launch.shared_bytes), local(launch.local_bytes * LANES * warps.size(), POISON);
    for (u32 index = 0; index < warps.size(); ++index) {
        Warp& warp = warps[index];
        warp.launch = &launch;
        warp.slots = slots.data() + index * launch.slot_count;
        warp.shared = shared.data();
        warp.local = local.data() + index * LANES * launch.local_bytes;
        for (u32 slot = 0; slot < launch.slot_count; ++slot) fill(warp.slots[slot], launch.initial_slots[slot]);
        warp.write(THREAD_ID, ALL_LANES, [&](int lane) { return index * LANES + lane; });
        warp.write(LANE_ID, ALL_LANES, [](int lane) { return lane; });
        for (int axis = 0; axis < 3; ++axis) fill(warp.slots[GRID_SIZE + axis], launch.grid[axis]);
    }
    const u64 columns = launch.grid[0], rows = launch.grid[1];
    for (u64 block = 0; block < columns * rows * launch.grid[2]; ++block) {
        const u64 ids[] = {block % columns, block / columns % rows, block / columns / rows};
        shared.assign(shared.size(), POISON);
        for (Warp& warp : warps) {
            for (int axis = 0; axis < 3; ++axis) fill(warp.slots[BLOCK_ID + axis], ids[axis]);
            warp.next = 0;
            warp.active = warp.live = ALL_LANES;
        }
        run_block(warps, block % 2, running);
    }
}

[[maybe_unused]] const bool all_defined = [] {
    define("bra", 1, branch);
    define("bra.uni", 1, branch);
    define("ret", 0, finish);
    define("bar.sync", 1, barrier);
    define_integers();
    define_floats();
    define_memory();
    define_collectives();
    return true;
}();

}  // namespace

void define(const std::string& name, int operand_count, Handler handler) {
    definitions.push_back({name, operand_count, handler});
}

bool Warp::converge(LaneMask executing) {
    if (executing != active) throw Fault{"a guard that differs within the warp is not modelled here"};
    if (active == live) return true;
    Path here{next - 1, active, true};
    std::erase_if(others, [&](const Path& path) {
        if (path.next == here.next) here.lanes |= path.lanes;
        return path.next == here.next;
    });
    others.push_back(here);
    switch_path(*this);
    return false;
}

void Warp::blend(s32 slot, LaneMask mask, const Slot& __restrict values) {
    u32* lanes = slots[slot].lanes;
    for (u32 lane = 0; lane < LANES; ++lane) {
        const u32 chosen = -(mask >> lane & 1);
        lanes[lane] = (values.lanes[lane] & chosen) | (lanes[lane] & ~chosen);
    }
}

struct Report {
    s32 instruction, region;
    char reason[200];
};

extern "C" [[gnu::visibility("default")]] Handler find_handler(const char* name, int operand_count) {
    for (const Definition& each : definitions) {
        if (each.name == name && each.operand_count == operand_count) return each.handler;
    }
    return nullptr;
}

// False after a fault, which `report` then describes.
extern "C" [[gnu::visibility("default")]] bool run(const Launch* launch, Report* report) {
    std::vector<Warp> warps(launch->warps);
    Warp* running = nullptr;
    try {
        run_grid(*launch, warps, running);
        return true;
    } catch (const Fault& fault) {
        const auto id = [&](int axis) { return running->read<u32>(BLOCK_ID + axis, 0); };
        report->instruction = running->next - 1;
        report->region = fault.region;
        std::snprintf(report->reason, sizeof report->reason, "%s, in warp %d of program (%u, %u, %u)",
                      fault.reason.c_str(), int(running - warps.data()), id(0), id(1), id(2));
        return false;
    }
}
