#include "exchange.h"

#include <string>

namespace tensorfold {
namespace {

size_t slot_bytes(size_t piece_bytes) { return (piece_bytes / sizeof(Counter) + 1) * sizeof(Counter); }

}  // namespace

// The last rank to arrive completes the gather, so each sleeper is woken once.
struct ShmExchange::Header {
    std::atomic<int> arrivals;
    Counter completed;
};

size_t ShmExchange::region_bytes(int ranks, size_t piece_bytes) {
    return sizeof(Header) + ranks * (sizeof(Counter) + 2 * slot_bytes(piece_bytes));
}

ShmExchange::ShmExchange(std::byte* region, int rank, int ranks, size_t piece_bytes, double timeout_s, int spin_us)
    : Exchange(rank, ranks, piece_bytes),
      header_(reinterpret_cast<Header*>(region)),
      started_by_rank_(reinterpret_cast<Counter*>(header_ + 1)),
      slots_(reinterpret_cast<std::byte*>(started_by_rank_ + ranks)),
      timeout_(timeout_s),
      spin_(spin_us) {}

std::byte* ShmExchange::slot(int of_rank, uint32_t gather) const {
    return slots_ + (2 * of_rank + gather % 2) * slot_bytes(piece_bytes);
}

void ShmExchange::start(size_t) {
    ++started_;
    started_by_rank_[rank].advance();
    if (header_->arrivals.fetch_add(1) + 1 < ranks) return;
    header_->arrivals.store(0);
    header_->completed.advance();
}

void ShmExchange::wait() {
    const auto timeout = std::chrono::duration_cast<std::chrono::nanoseconds>(timeout_);
    if (header_->completed.wait_for(started_, spin_, timeout)) return;
    std::string missing = "a rank";
    for (int peer = 0; peer < ranks; ++peer) {
        if (started_by_rank_[peer].value() != started_) missing = "rank " + std::to_string(peer);
    }
    throw ExchangeTimeout(missing + " did not reach a gather within " +
                          std::to_string(static_cast<int>(timeout_.count())) + " s");
}

}  // namespace tensorfold
