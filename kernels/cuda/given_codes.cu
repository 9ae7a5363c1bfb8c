/* The fake-quant op on codes that are already chosen, as learned rounding moves them. A team of lanes takes a group. */
#include "kernels/cuda/device.cuh"
#include "kernels/cuda/quantizer.cuh"
#include "kernels/cuda/reduce.cuh"

namespace oq {
namespace {

unsigned team_size(const oq_fake_quant_op &op) {
    return team_for(smaller(op.grid.group_size, op.columns));
}

launch_shape team_shape(const oq_fake_quant_op &op) {
    return per_element(op.rows * oq_grid_groups(&op.grid, op.columns) * team_size(op));
}

/* A lane's share of its group. One past the last group has no elements, and still takes part in the shuffles. */
struct group_share {
    size_t group, first = 0, end = 0, stride;
    bool leads = false;
    oq_group_grid fit = {};

    DEVICE group_share(const oq_fake_quant_op &op, unsigned team)
        : group(thread_index() / team), stride(static_cast<size_t>(team) * CHUNK) {
        size_t groups = oq_grid_groups(&op.grid, op.columns), row = group / groups, lane = threadIdx.x % team;
        if (row >= op.rows)
            return;
        size_t column = group % groups * op.grid.group_size;
        first = row * op.columns + column + lane * CHUNK;
        end = row * op.columns + smaller(column + op.grid.group_size, op.columns);
        leads = lane == 0;
        fit = oq_given_grid(&op, group);
    }
};

DEVICE chunk load_levels(const uint8_t *from, size_t left) {
    if (left < CHUNK || reinterpret_cast<uintptr_t>(from) % sizeof(uint64_t) != 0)
        return make_chunk([&](unsigned i) { return i < left ? static_cast<float>(from[i]) : 0.0F; });
    uint64_t bytes = *reinterpret_cast<const uint64_t *>(from);
    return make_chunk([&](unsigned i) { return static_cast<float>(static_cast<uint8_t>(bytes >> 8 * i)); });
}

DEVICE chunk levels_at(const oq_fake_quant_op &op, oq_group_grid fit, const chunk &codes) {
    oq_level_set set = oq_levels_of(op.grid.kind);
    if (set == OQ_INTEGERS)
        return codes - fit.zero;
    return make_chunk([&](unsigned i) { return oq_level_of_code(set, fmaxf(codes.at[i], 0)); });
}

DEVICE chunk adjusted_levels(const oq_fake_quant_op &op, size_t index, size_t left) {
    chunk codes = load_levels(op.given.codes + index, left);
    if (!op.given.offset)
        return codes;
    codes = codes + load(op.given.offset + index, left);
    float top = oq_last_code(&op.grid);
    return make_chunk([&](unsigned i) { return round_even(bounded(codes.at[i], 0, top)); });
}

template <class T> KERNEL given_forward_kernel(oq_fake_quant_op op, unsigned team) {
    group_share own(op, team);
    for (size_t index = own.first; index < own.end; index += own.stride) {
        size_t left = own.end - index;
        chunk codes = adjusted_levels(op, index, left);
        store(as<T>(op.temp_weight) + index, left, levels_at(op, own.fit, codes) * own.fit.scale);
        for (unsigned i = 0; i < CHUNK; i++)
            if (op.codes && i < left)
                op.codes[index + i] = static_cast<uint8_t>(fmaxf(codes.at[i], 0)); /* NaN has no code */
    }
    if (op.codes && own.leads)
        oq_write_given_grid(&op, own.group, own.fit);
}

KERNEL given_backward_kernel(oq_fake_quant_op op, unsigned team) {
    group_share own(op, team);
    float d_log_scale = 0, gap = oq_is_table(op.grid.kind) ? oq_mean_gap(oq_levels_of(op.grid.kind)) : 1;
    for (size_t index = own.first; index < own.end; index += own.stride) {
        size_t left = own.end - index;
        chunk d_level = load(op.d_temp_weight + index, left) * own.fit.scale;
        d_log_scale += sum_of(d_level * levels_at(op, own.fit, adjusted_levels(op, index, left)));
        if (op.given.d_offset)
            store(op.given.d_offset + index, left, d_level * gap);
    }
    unsigned lanes = op.grid.max_sub_scale ? WARP : team; /* a warp holds just one super-block */
    d_log_scale = team_reduce(d_log_scale, lanes, add());
    if (own.leads)
        op.given.d_log_scale_factor[own.group] = threadIdx.x % lanes ? 0 : d_log_scale;
}

} // namespace

void given_forward(cuda_device &device, const oq_fake_quant_op &op) {
    with_type(device.compute_type, [&](auto operand) {
        launch(device, "fake_quant given_forward", given_forward_kernel<decltype(operand)>, team_shape(op), op,
               team_size(op));
    });
}

void given_backward(cuda_device &device, const oq_fake_quant_op &op) {
    launch(device, "fake_quant given_backward", given_backward_kernel, team_shape(op), op, team_size(op));
}

} // namespace oq
