// Turns rows of logits, sharded by token, into tokens and logprobs. Every rank gets the same answer.
#pragma once

#include <optional>
#include <span>
#include <utility>

#include "cpu.h"
#include "exchange.h"

namespace tensorfold {

using TokenValue = std::pair<int, float>;

struct SamplingRule {
    double temperature = 0;
    int top_k = 0;  // 0 keeps all
    double top_p = 1;
    double min_p = 0;
    float presence_penalty = 0;
    float frequency_penalty = 0;
    float repetition_penalty = 1;
    std::vector<TokenValue> logit_bias;
    uint64_t seed = 0;
    int choice = 0;
    std::optional<int> logprobs;  // how many of the likeliest tokens to list
    int prompt_length = 0;
};

// What to make of one row.
struct Draw {
    const SamplingRule* rule;
    std::span<const int32_t> history;  // every token up to the row's own
    std::optional<int> given;          // score this token in place of drawing one
    std::span<const uint8_t> mask{};   // a bit for each token that may be drawn, the lowest first; empty allows all
};

struct Pick {
    int token = -1;  // stays -1 if no logit is a number
    std::optional<float> logprob;
    std::vector<TokenValue> likeliest;
};

struct Vocabulary {
    std::span<const int> bounds;  // rank r holds the logits from bounds[r] to bounds[r + 1]
    int known_tokens;             // the rest pad the embedding, and are never drawn
};

// Overwrites `logits`, this rank's shard. `whole` is scratch space for as many whole rows.
std::vector<Pick> sample(Cpu& cpu, Exchange& exchange, std::span<const Draw> draws, Vocabulary vocabulary, Rows logits,
                         Rows whole);

}  // namespace tensorfold
