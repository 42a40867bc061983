// RDMA writes straight into each peer's region: the piece, and then the gather's number as a flag.
// tensorfold/transport/roce.py connects the queue pairs.
#pragma once

#include <functional>
#include <vector>

#include "exchange.h"
#include "transport/verbs.h"

namespace tensorfold {

struct RoceLink {
    int peer;
    int stripe, stripes;           // which of the links to that peer this is
    verbs::QueuePair* queue_pair;  // with a completion queue to itself
    uint32_t local_key, remote_key;
    uint64_t remote_region;
};

class RoceExchange final : public Exchange {
   public:
    static constexpr int kMaxStripes = 2;
    static constexpr int kQueueDepth = 32;

    // `halt` must stop the adapters from touching the region. It is called before any error is thrown.
    RoceExchange(const ExchangeSetup& setup, const std::vector<RoceLink>& links, std::function<void()> halt);

    void wait() override;

   private:
    struct Sender : RoceLink {
        size_t next = 0, end = 0;  // what is left of its stripe of the piece
        bool flagged = true;
        size_t bytes_in_flight = 0;
        int writes_in_flight = 0;
    };

    void send(size_t bytes) override;
    void pump(Sender& sender);
    void post(Sender& sender, const void* source, size_t bytes, const std::byte* place, unsigned flags);
    uint32_t* flag(int of_rank, int stripe) const;
    [[noreturn]] void fail(const Sender& sender, const std::string& cause) const;

    std::vector<Sender> senders_;
    std::function<void()> halt_;
};

}  // namespace tensorfold
