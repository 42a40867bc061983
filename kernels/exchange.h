// An all-gather of uneven pieces of bytes: the one operation that ranks share in a step.
#pragma once

#include <stdexcept>

#include "counter.h"

namespace tensorfold {

struct ExchangeTimeout : std::runtime_error {
    using std::runtime_error::runtime_error;
};

class Exchange {
   public:
    Exchange(int rank, int ranks, size_t piece_bytes) : rank(rank), ranks(ranks), piece_bytes(piece_bytes) {}
    virtual ~Exchange() = default;

    // Where this rank writes its next piece.
    virtual std::byte* outbox() = 0;
    // Sends the first `bytes` of the outbox to every rank.
    virtual void start(size_t bytes) = 0;
    // Returns once every rank's piece has arrived, or throws ExchangeTimeout.
    virtual void wait() = 0;
    // A rank's piece, readable until the next start().
    virtual const std::byte* piece(int from_rank) const = 0;

    const int rank;
    const int ranks;
    const size_t piece_bytes;  // the most that one piece may hold
};

// Ranks on one host. Each has two slots in a zeroed, shared region, and uses them
// in turn: a rank can be one gather ahead of the slowest, never two.
class ShmExchange final : public Exchange {
   public:
    static size_t region_bytes(int ranks, size_t piece_bytes);
    ShmExchange(std::byte* region, int rank, int ranks, size_t piece_bytes, double timeout_s, int spin_us = 0);

    std::byte* outbox() override { return slot(rank, started_ + 1); }
    void start(size_t bytes) override;
    void wait() override;
    const std::byte* piece(int from_rank) const override { return slot(from_rank, started_); }

   private:
    std::byte* slot(int of_rank, uint32_t gather) const;

    struct Header;

    Header* header_;
    Counter* started_by_rank_;
    std::byte* slots_;
    std::chrono::duration<double> timeout_;
    std::chrono::microseconds spin_;
    uint32_t started_ = 0;
};

}  // namespace tensorfold
