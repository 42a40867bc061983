// tensorfold._kernels. NumPy owns all memory; shapes are checked here, once, as an operation is
// recorded. Indices (tokens, pages, positions) are checked for each step in ranks/step_rules.py.
#include "bindings.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "ops.h"
#include "program.h"
#include "sampling.h"

using namespace nanobind::literals;
using namespace tensorfold;

namespace {

using Floats = Array<float>;
using Indices = Array<int32_t>;
using Bounds = std::vector<int>;

// Each of these holds its arrays alive, and a recorded operation holds a copy of it.
struct OwnedRows : Rows {
    OwnedRows(Array<float, 2> array, int width)
        : Rows{array.data(), width, static_cast<ptrdiff_t>(array.shape(1))}, capacity(array.shape(0)), array(array) {
        require(width >= 0 && stride >= width + kPanelWidth, "rows need a panel of padding");
    }
    size_t capacity;
    Array<float, 2> array;
};

size_t matrix_bytes(WeightType type, int outputs, int inputs) {
    return ceil_div(outputs, kPanelWidth) * panel_bytes(type, inputs);
}

struct OwnedMatrix : Matrix {
    OwnedMatrix(Bytes storage, WeightType type, int outputs, int inputs, std::optional<Floats> bias)
        : Matrix{bytes_of(storage), type, outputs, inputs, bias ? bias->data() : nullptr},
          storage(storage),
          bias_storage(bias) {
        require(outputs >= 0 && inputs > 0 && storage.size() >= matrix_bytes(type, outputs, inputs),
                "matrix storage is too small");
        require(!bias || bias->size() >= static_cast<size_t>(round_up(outputs, kPanelWidth)),
                "bias needs whole panels");
    }
    Bytes storage;
    std::optional<Floats> bias_storage;
};

struct Recording : Program {
    Recording(Cpu& cpu, int max_rows) : Program{max_rows, {}}, cpu(cpu) {}

    void fits(const OwnedRows& rows, int width) const {
        require(rows.capacity >= static_cast<size_t>(max_rows) && rows.width == width, "rows have the wrong shape");
    }
    void fits(const Indices& indices) const {
        require(indices.size() >= static_cast<size_t>(max_rows), "too few indices");
    }

    template <class Operation>
    void append(Operation operation) {
        operations.emplace_back([&cpu = cpu, operation](int rows) { operation(cpu, rows); });
    }

    Cpu& cpu;
};

void require_split(const Exchange& exchange, const Bounds& bounds, int piece_width, int whole_width) {
    require(bounds.size() == exchange.ranks + size_t{1} && std::ranges::is_sorted(bounds) && bounds.front() == 0 &&
                bounds.back() == whole_width && bounds[exchange.rank + 1] - bounds[exchange.rank] == piece_width,
            "the bounds don't match the rows");
}

void bind_storage(nb::module_& module) {
    module.attr("PANEL_WIDTH") = kPanelWidth;
    module.attr("PAGE_ROWS") = kPageRows;
    module.attr("MAX_HEAD_DIM") = kMaxHeadDim;
    module.def("head_page_elements", [](int head_dim) { return head_page_elements(head_dim); });
    module.def("matrix_bytes", matrix_bytes);
    nb::enum_<WeightType>(module, "WeightType")
        .value("BF16", WeightType::bf16)
        .value("F16", WeightType::f16)
        .value("F32", WeightType::f32);
    nb::class_<OwnedRows>(module, "Rows").def(nb::init<Array<float, 2>, int>(), "array"_a.noconvert(), "width"_a);
    nb::class_<OwnedMatrix>(module, "Matrix")
        .def(nb::init<Bytes, WeightType, int, int, std::optional<Floats>>(), "storage"_a.noconvert(), "type"_a,
             "outputs"_a, "inputs"_a, "bias"_a.none())
        .def_prop_ro("outputs", [](const OwnedMatrix& matrix) { return matrix.outputs; })
        .def_prop_ro("inputs", [](const OwnedMatrix& matrix) { return matrix.inputs; })
        .def("fill", [](const OwnedMatrix& matrix, int first_output, Array<const uint8_t, 2> rows) {
            require(first_output >= 0 && first_output + rows.shape(0) <= static_cast<size_t>(matrix.outputs) &&
                        rows.shape(1) == size_t{1} * matrix.inputs * element_bytes(matrix.type),
                    "the rows don't fit the matrix");
            pack(reinterpret_cast<const std::byte*>(rows.data()), first_output, static_cast<int>(rows.shape(0)),
                 matrix);
        });
}

void bind_program(nb::module_& module) {
    nb::class_<Recording>(module, "Program")
        .def(nb::init<Cpu&, int>(), nb::keep_alive<1, 2>())
        .def("run",
             [](const Recording& program, int rows, nb::callable still_working) {
                 nb::gil_scoped_release released;
                 program.run(rows, [&] {
                     nb::gil_scoped_acquire held;
                     still_working();
                 });
             })
        .def("embed",
             [](Recording& program, Indices tokens, OwnedMatrix table, int first_token, OwnedRows out) {
                 program.fits(tokens), program.fits(out, table.inputs);
                 program.append([=](Cpu& cpu, int rows) { embed(cpu, rows, tokens.data(), table, first_token, out); });
             })
        .def("keep_owned",
             [](Recording& program, Indices tokens, Bounds token_bounds, OwnedRows offers, OwnedRows out) {
                 require(token_bounds.size() >= 2, "no ranks");
                 program.fits(tokens), program.fits(out, out.width),
                     program.fits(offers, out.width * static_cast<int>(token_bounds.size() - 1));
                 program.append(
                     [=](Cpu& cpu, int rows) { keep_owned(cpu, rows, tokens.data(), token_bounds, offers, out); });
             })
        .def("select_rows",
             [](Recording& program, Indices sources, OwnedRows x, OwnedRows out) {
                 program.fits(sources), program.fits(out, x.width);
                 program.append([=](Cpu& cpu, int rows) { select_rows(cpu, rows, sources.data(), x, out); });
             })
        .def("linear",
             [](Recording& program, OwnedRows x, OwnedMatrix weights, OwnedRows out) {
                 program.fits(x, weights.inputs), program.fits(out, weights.outputs);
                 program.append([=](Cpu& cpu, int rows) { linear(cpu, rows, x, weights, out); });
             })
        .def("add",
             [](Recording& program, OwnedRows sum, OwnedRows addend) {
                 program.fits(sum, addend.width), program.fits(addend, sum.width);
                 program.append([=](Cpu& cpu, int rows) { add(cpu, rows, sum, addend); });
             })
        .def("rms_norm",
             [](Recording& program, OwnedRows x, Floats weight, float epsilon, OwnedRows out) {
                 program.fits(x, out.width), program.fits(out, x.width);
                 require(weight.size() >= static_cast<size_t>(round_up(x.width, kPanelWidth)),
                         "the weight needs whole panels");
                 program.append([=](Cpu& cpu, int rows) { rms_norm(cpu, rows, x, weight.data(), epsilon, out); });
             })
        .def("norm_heads",
             [](Recording& program, OwnedRows x, int first_column, int heads, int head_dim, Floats weight,
                float epsilon) {
                 program.fits(x, x.width);
                 require(first_column >= 0 && heads >= 0 && head_dim > 0 && head_dim <= kMaxHeadDim &&
                             first_column + heads * head_dim <= x.width &&
                             weight.size() >= static_cast<size_t>(round_up(head_dim, kPanelWidth)),
                         "the heads don't fit the rows");
                 program.append([=](Cpu& cpu, int rows) {
                     norm_heads(cpu, rows, x, first_column, heads, head_dim, weight.data(), epsilon);
                 });
             })
        .def("silu_gate",
             [](Recording& program, OwnedRows gate_up, OwnedRows out) {
                 program.fits(gate_up, 2 * out.width), program.fits(out, out.width);
                 program.append([=](Cpu& cpu, int rows) { silu_gate(cpu, rows, gate_up, out); });
             })
        .def("rope_angles",
             [](Recording& program, Indices positions, std::vector<float> frequencies, float scale, OwnedRows out) {
                 program.fits(positions), program.fits(out, 2 * static_cast<int>(frequencies.size()));
                 program.append([=](Cpu& cpu, int rows) {
                     rope_angles(cpu, rows, positions.data(), frequencies.data(), scale, out);
                 });
             })
        .def("attention",
             [](Recording& program, OwnedRows qkv, OwnedRows angles, int query_heads, int per_kv_head, int skipped,
                int reach, Indices lanes, Indices positions, Array<int32_t, 2> page_tables, Array<uint16_t, 3> pages,
                OwnedRows out) {
                 const int head_dim = angles.width, kv_heads = static_cast<int>(pages.shape(1));
                 require(head_dim <= kMaxHeadDim && pages.shape(2) == static_cast<size_t>(head_page_elements(head_dim)),
                         "pages have the wrong shape");
                 require(reach > 0 && skipped >= 0 && skipped < per_kv_head &&
                             kv_heads == (query_heads ? ceil_div(skipped + query_heads, per_kv_head) : 0),
                         "the query heads don't match the KV heads");
                 program.fits(qkv, (query_heads + 2 * kv_heads) * head_dim), program.fits(out, query_heads * head_dim);
                 program.fits(angles, head_dim), program.fits(lanes), program.fits(positions);
                 program.append([=](Cpu& cpu, int rows) {
                     const RowPlaces places{lanes.data(), positions.data(), page_tables.data(),
                                            static_cast<ptrdiff_t>(page_tables.shape(1))};
                     attention(cpu, rows, qkv, angles, {query_heads, per_kv_head, skipped, reach}, places,
                               {pages.data(), kv_heads, head_dim}, out);
                 });
             })
        .def(
            "gather",
            [](Recording& program, Exchange& exchange, OwnedRows piece, Bounds bounds, OwnedRows out) {
                require_split(exchange, bounds, piece.width, out.width);
                program.fits(piece, piece.width), program.fits(out, out.width);
                program.append([=, &exchange](Cpu& cpu, int rows) { gather(cpu, rows, exchange, piece, bounds, out); });
            },
            nb::keep_alive<1, 2>());
}

void bind_sampling(nb::module_& module) {
    nb::class_<SamplingRule>(module, "SamplingRule")
        .def(nb::init<double, int, double, double, float, float, float, std::vector<TokenValue>, uint64_t, int,
                      std::optional<int>, int>(),
             "temperature"_a, "top_k"_a, "top_p"_a, "min_p"_a, "presence_penalty"_a, "frequency_penalty"_a,
             "repetition_penalty"_a, "logit_bias"_a, "seed"_a, "choice"_a, "logprobs"_a.none(), "prompt_length"_a);

    using DrawArguments = std::tuple<const SamplingRule*, Indices, std::optional<int>>;
    module.def("sample", [](Cpu& cpu, Exchange& exchange, const std::vector<DrawArguments>& arguments,
                            const Bounds& bounds, int known_tokens, const OwnedRows& logits, const OwnedRows& whole) {
        require_split(exchange, bounds, logits.width, whole.width);
        require(arguments.size() <= std::min(logits.capacity, whole.capacity) && known_tokens <= whole.width,
                "too many rows or tokens");
        std::vector<Draw> draws;
        for (const auto& [rule, history, given] : arguments) {
            require(rule && (!given || (*given >= 0 && *given < whole.width)), "no such token");
            draws.push_back({rule, {history.data(), history.size()}, given});
        }
        nb::gil_scoped_release released;
        std::vector<std::tuple<int, std::optional<float>, std::vector<TokenValue>>> results;
        for (Pick& pick : sample(cpu, exchange, draws, {bounds, known_tokens}, logits, whole)) {
            results.emplace_back(pick.token, pick.logprob, std::move(pick.likeliest));
        }
        return results;
    });
}

}  // namespace

NB_MODULE(_kernels, module) {
    module.def("supported_paths", [] {
        std::vector<std::string> names;
        for (const VectorPath* path : supported_paths()) names.emplace_back(path->name);
        return names;
    });
    nb::class_<Cpu>(module, "Cpu").def(nb::init<const std::string&, int, int>());
    bind_storage(module);
    bind_transports(module);
    bind_program(module);
    bind_sampling(module);
}
