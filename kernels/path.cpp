// Compiled once for each vector path.
#include "path.h"

#include "compute/attention.h"
#include "compute/product.h"
#include "compute/rowwise.h"

namespace tensorfold {

const VectorPath TENSORFOLD_PATH = {
    .name = Register::kName,
    .tile_rows = Register::kTileRows,
    .product = product,
    .read_weight_row = read_weight_row,
    .add = add_row,
    .rms_norm = rms_norm,
    .silu_gate = silu_gate,
    .rotate = rotate,
    .store_key_value = store_key_value,
    .attend = attend,
    .max = max_of_row,
    .exp_sum = exp_sum,
};

}  // namespace tensorfold
