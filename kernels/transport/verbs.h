// The part of libibverbs' stable ABI that posting a write and polling for its end use. Both calls go
// through the device's own table, so building needs no RDMA headers and running links no library.
// The roce suite checks these layouts against <infiniband/verbs.h>.
#pragma once

#include <cstdint>

namespace tensorfold::verbs {

constexpr int kRdmaWrite = 0;
constexpr unsigned kSignaled = 2, kInline = 8;
constexpr int kSuccess = 0, kRetriesExceeded = 12;

struct Span {
    uint64_t address;
    uint32_t bytes;
    uint32_t local_key;
};

struct SendRequest {
    uint64_t id;
    SendRequest* next;
    Span* spans;
    int span_count;
    int opcode;
    unsigned flags;
    uint32_t immediate;
    uint64_t remote_address;
    uint32_t remote_key;
    uint32_t of_other_opcodes[19];
};

struct Completion {
    uint64_t id;
    int status;
    uint32_t of_no_use_here[9];
};

struct QueuePair;
struct CompletionQueue;

struct Context {
    void* device;
    void* earlier_calls[11];
    int (*poll)(CompletionQueue*, int, Completion*);
    void* later_calls[13];
    int (*post_send)(QueuePair*, SendRequest*, SendRequest**);
};

struct CompletionQueue {
    Context* context;
};

struct QueuePair {
    Context* context;
    void* user_data;
    void* protection_domain;
    CompletionQueue* sends;
    CompletionQueue* receives;
    void* shared_receives;
    uint32_t handle;
    uint32_t number;
};

}  // namespace tensorfold::verbs
