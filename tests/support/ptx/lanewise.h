// Defines an instruction by a function of one lane's operands. The function's types give the registers' widths.
#pragma once

#include <initializer_list>
#include <utility>

#include "machine.h"

template <class Function, class Signature = decltype(&Function::operator())>
struct Lanewise;

template <class Function, class Result, class... Sources>
struct Lanewise<Function, Result (Function::*)(Sources...) const> {
    static constexpr int OPERANDS = 1 + sizeof...(Sources);

    static void run(Warp& warp, const Instruction& instruction, LaneMask mask) {
        [&]<size_t... INDEX>(std::index_sequence<INDEX...>) {
            warp.write(instruction.operands[0], mask, [&](int lane) {
                return Function()(warp.read<Sources>(instruction.operands[1 + INDEX], lane)...);
            });
        }(std::index_sequence_for<Sources...>());
    }
};

template <class Function>
void lanewise(const std::string& name, Function) {
    define(name, Lanewise<Function>::OPERANDS, Lanewise<Function>::run);
}

// For an instruction that does the same to several types, each of which ends a name.
template <class Function>
void lanewise(const char* stem, std::initializer_list<const char*> types, Function function) {
    for (const char* type : types) lanewise(std::string(stem) + "." + type, function);
}
