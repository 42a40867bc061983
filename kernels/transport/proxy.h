// Runs an exchange for a GPU, on a thread whose gathers never take the GIL. A kernel stages its piece in the
// exchange's region, rings the bell and waits for the answer, all of which fits inside a CUDA graph.
#pragma once

#include <atomic>
#include <thread>

#include "counter.h"
#include "exchange.h"

namespace tensorfold {

// In host memory that the GPU has mapped. backends/cuda/kernels/staging.py is the other side.
struct Bell {
    std::atomic<int64_t> rung;  // how many gathers the GPU has staged
    std::atomic<int64_t> bytes;
    int64_t spacing[14];
    std::atomic<int64_t> answered;  // how many have arrived, or kAborted
};

class Proxy {
   public:
    static constexpr int64_t kAborted = INT64_MAX;  // ends every wait, now and later

    Proxy(Exchange& exchange, Bell& bell)
        : exchange_(exchange), bell_(bell), thread_([this](std::stop_token stop) { serve(stop); }) {}

    // Throws what ended the exchange, if anything has.
    void check() const {
        if (bell_.answered.load() == kAborted) std::rethrow_exception(failure_);
    }

   private:
    void serve(std::stop_token stop) {
        try {
            for (int64_t gather = 1; await_bell(gather, stop); ++gather) {
                exchange_.start(bell_.bytes.load());
                exchange_.wait();
                bell_.answered.store(gather);
            }
        } catch (...) {
            failure_ = std::current_exception();
        }
        bell_.answered.store(kAborted);
    }

    // A GPU's write wakes nobody, so it polls: flat out within a step, and seldom once steps have stopped.
    bool await_bell(int64_t gather, const std::stop_token& stop) const {
        using namespace std::chrono_literals;
        const auto start = std::chrono::steady_clock::now();
        while (bell_.rung.load() < gather) {
            if (stop.stop_requested()) return false;
            const auto waited = std::chrono::steady_clock::now() - start;
            waited < 10ms ? relax() : std::this_thread::sleep_for(waited < 1s ? 100us : 5000us);
        }
        return true;
    }

    Exchange& exchange_;
    Bell& bell_;
    std::exception_ptr failure_;
    std::jthread thread_;
};

}  // namespace tensorfold
