#include "counter.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>

namespace tensorfold {
namespace {

using Clock = std::chrono::steady_clock;

}  // namespace

void Counter::advance() {
    value_.fetch_add(1);
    if (sleepers_.load() > 0) syscall(SYS_futex, &value_, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

bool Counter::wait_for(uint32_t target, std::chrono::microseconds spin, std::chrono::nanoseconds timeout) {
    if (reached(value(), target)) return true;
    const Clock::time_point start = Clock::now();
    for (uint32_t seen = value(); !reached(seen, target); seen = value()) {
        const std::chrono::nanoseconds waited = Clock::now() - start;
        if (waited >= timeout) return reached(value(), target);
        if (waited < spin) {
            relax();
            continue;
        }
        const int64_t left_ns = (timeout - waited).count();
        const timespec left{left_ns / 1'000'000'000, left_ns % 1'000'000'000};
        sleepers_.fetch_add(1);
        syscall(SYS_futex, &value_, FUTEX_WAIT, seen, &left, nullptr, 0);
        sleepers_.fetch_sub(1);
    }
    return true;
}

}  // namespace tensorfold
