// Runs every operation on seeded inputs, on each vector path that this CPU has, and prints
// "path operation hash" for each. It needs no Python, so it runs under an emulator.
#include <cstdio>
#include <cstring>
#include <deque>
#include <numeric>
#include <random>

#include "ops.h"
#include "sampling.h"
#include "transport/shm.h"

using namespace tensorfold;

namespace {

class Trial {
   public:
    explicit Trial(const char* path) : cpu_(path, 2) {}

    void products(WeightType type, const std::string& name) {
        constexpr int kOutputs = 150, kInputs = 67;
        std::vector<std::byte> stored(kOutputs * kInputs * element_bytes(type));
        for (std::byte& byte : stored) byte = static_cast<std::byte>(random_() & 0xbf);  // finite, below 2
        std::vector<std::byte> panels(ceil_div(kOutputs, kPanelWidth) * panel_bytes(type, kInputs));
        const Matrix weights{panels.data(), type, kOutputs, kInputs, rows(1, kOutputs).data};
        pack(stored.data(), 0, kOutputs, weights);
        for (int count : {1, 2, 3, 4, 5, 6, 7, 12, 29}) {
            const Rows out = rows(count, kOutputs);
            linear(cpu_, count, rows(count, kInputs), weights, out);
            report("linear_" + name + "_" + std::to_string(count), count, out);
        }
        const int32_t tokens[] = {0, 17, 149};
        const Rows out = rows(3, kInputs);
        embed(cpu_, 3, tokens, weights, 0, out);
        report("embed_" + name, 3, out);
    }

    void rowwise() {
        const Rows x = rows(5, 202, 100), normed = rows(5, 202), gated = rows(5, 101);
        add(cpu_, 5, x, rows(5, 202));
        report("add", 5, x);
        rms_norm(cpu_, 5, x, rows(1, 202).data, 1e-5f, normed);
        report("rms_norm", 5, normed);
        norm_heads(cpu_, 5, normed, 2, 10, 20, rows(1, 20).data, 1e-6f);
        report("norm_heads", 5, normed);
        silu_gate(cpu_, 5, x, gated);
        report("silu_gate", 5, gated);
    }

    void attention_over(int head_dim, float scale) {
        constexpr int kRows = 290;
        std::vector<int32_t> lanes(kRows), positions(kRows), page_table(ceil_div(kRows, kPageRows));
        std::iota(positions.begin(), positions.end(), 0);
        std::iota(page_table.rbegin(), page_table.rend(), 0);
        std::vector<uint16_t> pages(page_table.size() * 2 * head_page_elements(head_dim));
        const Rows angles = rows(kRows, head_dim), out = rows(kRows, 4 * head_dim);
        rope_angles(cpu_, kRows, positions.data(), rows(1, head_dim).data, 1.1f, angles);
        report("rope_angles_" + std::to_string(head_dim), kRows, angles);
        attention(cpu_, kRows, rows(kRows, 8 * head_dim, scale), angles, {4, 3, 1, head_dim == 64 ? 25 : kRows},
                  {lanes.data(), positions.data(), page_table.data(), 0}, {pages.data(), 2, head_dim}, out);
        report("attention_" + std::to_string(head_dim), kRows, out);
    }

    void sampling() {
        constexpr int kDraws = 48, kTokens = 1001;
        std::vector<Counter> region(ShmExchange::region_bytes(1, 1 << 20) / sizeof(Counter));
        ShmExchange exchange({reinterpret_cast<std::byte*>(region.data()), 0, 1, 1 << 20, 1});
        const int32_t history[] = {5, 900, 5, 77};
        std::vector<SamplingRule> rules(kDraws);
        std::vector<Draw> draws;
        for (int i = 0; i < kDraws; ++i) {
            SamplingRule& rule = rules[i];
            rule.seed = i, rule.temperature = i % 4 * 0.6, rule.top_k = i % 5 ? 0 : 30, rule.top_p = i % 3 ? 1 : 0.9;
            rule.frequency_penalty = 0.3f, rule.repetition_penalty = 1.2f;
            if (i % 2) rule.logprobs = 2;
            draws.push_back({&rule, history, std::nullopt});
        }
        const int bounds[] = {0, kTokens};
        const auto picks =
            sample(cpu_, exchange, draws, {bounds, kTokens}, rows(kDraws, kTokens, 6), rows(kDraws, kTokens));
        const Rows out = rows(kDraws, 2);
        for (int i = 0; i < kDraws; ++i)
            row_of(out, i)[0] = picks[i].token, row_of(out, i)[1] = picks[i].logprob.value_or(0);
        report("sample", kDraws, out);
    }

   private:
    // Seeded by shape, because compilers evaluate a call's arguments in different orders.
    Rows rows(int count, int width, float scale = 1) {
        const int stride = round_up(width, kPanelWidth) + kPanelWidth;
        std::mt19937 random(count * 1000 + width);
        for (float& value : buffers_.emplace_back(count * stride))
            value = static_cast<int32_t>(random()) * 0x1p-31f * scale;
        return {buffers_.back().data(), width, stride};
    }

    void report(const std::string& operation, int count, Rows out) const {
        uint64_t hash = 0;
        for (int row = 0; row < count; ++row) {
            for (int column = 0; column < out.width; ++column) {
                uint32_t bits;
                std::memcpy(&bits, row_of(out, row) + column, sizeof bits);
                hash = hash * 1000003 + bits;
            }
        }
        std::printf("%s %s %016llx\n", cpu_.path.name, operation.c_str(), static_cast<unsigned long long>(hash));
    }

    Cpu cpu_;
    std::mt19937 random_;
    std::deque<std::vector<float>> buffers_;
};

}  // namespace

int main() {
    for (const VectorPath* path : supported_paths()) {
        Trial trial(path->name);
        trial.products(WeightType::bf16, "bf16");
        trial.products(WeightType::f16, "f16");
        trial.products(WeightType::f32, "f32");
        trial.rowwise();
        trial.attention_over(64, 4);
        trial.attention_over(20, 1e-4f);  // float16's subnormals
        trial.attention_over(128, 1e5f);  // past its range
        trial.sampling();
    }
}
