// A connection to each other rank. A piece crosses as its size, then its bytes.
#pragma once

#include <vector>

#include "exchange.h"

namespace tensorfold {

class TcpExchange final : public Exchange {
   public:
    // Takes over the sockets, one for each rank. Its own rank's is ignored.
    TcpExchange(const ExchangeSetup& setup, const std::vector<int>& sockets);
    ~TcpExchange() override;

    void wait() override;

   private:
    struct Transfer {
        uint64_t size = 0;  // of the piece
        size_t moved = 0;   // counting the size itself

        bool done() const { return moved == sizeof size + size; }
    };
    struct Peer {
        int rank;
        int socket;
        Transfer out, in;
    };

    void send(size_t bytes) override;
    void write_some(Peer& peer);
    void read_some(Peer& peer);
    void sleep_until_ready(std::chrono::nanoseconds at_most) const;

    std::vector<Peer> peers_;
};

}  // namespace tensorfold
