#include "exchange.h"

#include <string>

namespace tensorfold {
namespace {

size_t slot_bytes(size_t piece_bytes) { return (piece_bytes / sizeof(Counter) + 1) * sizeof(Counter); }

}  // namespace

size_t ShmExchange::region_bytes(int ranks, size_t piece_bytes) {
    return ranks * (sizeof(Counter) + 2 * slot_bytes(piece_bytes));
}

ShmExchange::ShmExchange(std::byte* region, int rank, int ranks, size_t piece_bytes, double timeout_s)
    : Exchange(rank, ranks, piece_bytes),
      counters_(reinterpret_cast<Counter*>(region)),
      slots_(region + ranks * sizeof(Counter)),
      timeout_(timeout_s) {}

std::byte* ShmExchange::slot(int of_rank, uint32_t gather) const {
    return slots_ + (2 * of_rank + gather % 2) * slot_bytes(piece_bytes);
}

void ShmExchange::start(size_t) {
    ++started_;
    counters_[rank].advance();
}

void ShmExchange::wait() {
    const auto timeout = std::chrono::duration_cast<std::chrono::nanoseconds>(timeout_);
    for (int peer = 0; peer < ranks; ++peer) {
        if (counters_[peer].wait_for(started_, timeout)) continue;
        throw ExchangeTimeout("rank " + std::to_string(peer) + " did not reach a gather within " +
                              std::to_string(static_cast<int>(timeout_.count())) + " s");
    }
}

}  // namespace tensorfold
