// What the files that define tensorfold._kernels share.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <stdexcept>

namespace tensorfold {

namespace nb = nanobind;

template <class T, int Dimensions = 1>
using Array = nb::ndarray<T, nb::ndim<Dimensions>, nb::c_contig, nb::device::cpu>;
using Bytes = Array<uint8_t>;

inline void require(bool holds, const char* what) {
    if (!holds) throw std::invalid_argument(what);
}

inline std::byte* bytes_of(const Bytes& array) { return reinterpret_cast<std::byte*>(array.data()); }

void bind_transports(nb::module_& module);

}  // namespace tensorfold
