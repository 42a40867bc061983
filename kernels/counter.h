// A counter that threads or processes wait on. Zeroed memory, shared or not, is a valid one.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>

namespace tensorfold {

class alignas(128) Counter {
   public:
    uint32_t value() const { return value_.load(std::memory_order_acquire); }
    void advance();
    // Waits for the counter to reach `target`, allowing for wrap-around: it spins for `spin`, and then
    // sleeps. Returns false on timeout.
    bool wait_for(uint32_t target, std::chrono::microseconds spin, std::chrono::nanoseconds timeout);

   private:
    std::atomic<uint32_t> value_{0};
    std::atomic<uint32_t> sleepers_{0};
};

}  // namespace tensorfold
