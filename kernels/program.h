// A recorded pass through a model. Python defines it once; each step replays it without the GIL.
#pragma once

#include <chrono>
#include <functional>
#include <stdexcept>
#include <vector>

namespace tensorfold {

struct Program {
    // Calls `still_working` about once a second, so that slow work can be told from stuck work.
    template <class Callback>
    void run(int rows, Callback still_working) const {
        if (rows < 0 || rows > max_rows) throw std::out_of_range("more rows than the program was recorded for");
        auto last_report = std::chrono::steady_clock::now();
        for (const auto& operation : operations) {
            operation(rows);
            const auto now = std::chrono::steady_clock::now();
            if (now - last_report < std::chrono::seconds{1}) continue;
            still_working();
            last_report = now;
        }
    }

    int max_rows;
    std::vector<std::function<void(int rows)>> operations;
};

}  // namespace tensorfold
