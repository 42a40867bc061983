#include "transport/tcp.h"

#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>

namespace tensorfold {
namespace {

// What a send or a receive moved. Either returns zero only once the peer has closed its end.
size_t moved_by(ssize_t result, int peer) {
    if (result > 0) return result;
    if (result < 0 && (errno == EAGAIN || errno == EINTR)) return 0;
    throw ExchangeBroken("the link to rank " + std::to_string(peer) +
                         " broke: " + (result == 0 ? "it was closed" : std::strerror(errno)));
}

}  // namespace

TcpExchange::TcpExchange(const ExchangeSetup& setup, const std::vector<int>& sockets) : Exchange(setup) {
    for (int peer = 0; peer < ranks; ++peer) {
        if (peer != rank) peers_.push_back({peer, sockets[peer], {}, {}});
    }
}

TcpExchange::~TcpExchange() {
    for (const Peer& peer : peers_) close(peer.socket);
}

void TcpExchange::send(size_t bytes) {
    for (Peer& peer : peers_) {
        peer.out = {bytes};
        peer.in = {};
        write_some(peer);
    }
}

void TcpExchange::write_some(Peer& peer) {
    Transfer& out = peer.out;
    const size_t of_size = std::min(out.moved, sizeof out.size), of_piece = out.moved - of_size;
    iovec parts[] = {{reinterpret_cast<std::byte*>(&out.size) + of_size, sizeof out.size - of_size},
                     {piece(rank) + of_piece, out.size - of_piece}};
    msghdr message{};
    message.msg_iov = parts;
    message.msg_iovlen = 2;
    out.moved += moved_by(sendmsg(peer.socket, &message, MSG_DONTWAIT | MSG_NOSIGNAL), peer.rank);
}

void TcpExchange::read_some(Peer& peer) {
    Transfer& in = peer.in;
    const auto receive = [&](std::byte* to, size_t bytes) {
        in.moved += moved_by(recv(peer.socket, to, bytes, MSG_DONTWAIT), peer.rank);
    };
    if (in.moved < sizeof in.size)
        receive(reinterpret_cast<std::byte*>(&in.size) + in.moved, sizeof in.size - in.moved);
    if (in.moved < sizeof in.size || in.done()) return;
    if (in.size > piece_bytes) throw ExchangeBroken("rank " + std::to_string(peer.rank) + " sent too large a piece");
    const size_t of_piece = in.moved - sizeof in.size;
    receive(piece(peer.rank) + of_piece, in.size - of_piece);
}

void TcpExchange::wait() {
    const Clock::time_point start = Clock::now();
    while (true) {
        const Peer* awaited = nullptr;
        for (Peer& peer : peers_) {
            if (!peer.out.done()) write_some(peer);
            if (!peer.in.done()) read_some(peer);
            if (!peer.out.done() || !peer.in.done()) awaited = &peer;
        }
        if (!awaited) return;
        const std::chrono::nanoseconds waited = Clock::now() - start;
        if (waited >= timeout()) throw timeout_for(awaited->rank);
        if (waited >= spin()) sleep_until_ready(timeout() - waited);
    }
}

void TcpExchange::sleep_until_ready(std::chrono::nanoseconds at_most) const {
    std::vector<pollfd> sockets;
    for (const Peer& peer : peers_) {
        const short events = (peer.out.done() ? 0 : POLLOUT) | (peer.in.done() ? 0 : POLLIN);
        if (events) sockets.push_back({peer.socket, events, 0});
    }
    poll(sockets.data(), sockets.size(), static_cast<int>(at_most.count() / 1'000'000 + 1));
}

}  // namespace tensorfold
