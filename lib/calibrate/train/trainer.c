#include "lib/calibrate/train/trainer.h"

#include <assert.h>

static oq_loss_op loss_op(const oq_trainer *trainer, size_t windows) {
    const oq_block *block = trainer->block;
    return (oq_loss_op){.tokens = windows * block->shape.length,
                        .width = block->graph.nodes[OQ_BLOCK_INPUT].width,
                        .y = oq_block_output(block),
                        .target = trainer->target,
                        .token_loss = trainer->token_loss};
}

void oq_trainer_lay_out(oq_trainer *trainer, oq_block *block, float *target, size_t batch, size_t capacity,
                        oq_arena *arena) {
    *trainer = (oq_trainer){.block = block, .batch = batch, .capacity = capacity};
    trainer->target = target;
    trainer->token_loss = oq_take(arena, block->shape.windows * block->shape.length, sizeof(float));
    trainer->state = oq_take(arena, 1, sizeof *trainer->state);
}

void oq_trainer_lay_out_moments(oq_trainer *trainer, oq_arena *arena) {
    trainer->mean = oq_take(arena, trainer->capacity, sizeof(float));
    trainer->mean_square = oq_take(arena, trainer->capacity, sizeof(float));
}

/* A power of two, so that it costs no precision, which brings the output's gradient to about 1/16. */
static float first_loss_scale(const oq_trainer *trainer, double start_loss, double target_rms) {
    oq_loss_op batch = loss_op(trainer, trainer->batch);
    double gradient_rms = 2 / ((double)(batch.tokens * batch.width) * sqrt(start_loss) * target_rms);
    return (float)exp2(fmin(fmax(rint(log2(1 / (16 * gradient_rms))), -30), 30));
}

void oq_trainer_reset(oq_trainer *trainer, double start_loss, double target_rms) {
    oq_device *device = trainer->block->device;
    start_loss = fmax(start_loss, 1e-14);
    oq_optimizer_state state = {.loss_scale = first_loss_scale(trainer, start_loss, target_rms)};
    trainer->loss_weight = (float)(1 / start_loss);
    device->ops->clear(device, trainer->mean, trainer->capacity * sizeof(float));
    device->ops->clear(device, trainer->mean_square, trainer->capacity * sizeof(float));
    device->ops->upload(device, trainer->state, &state, sizeof state);
}

oq_adam_op oq_trainer_adam(const oq_trainer *trainer, float first_rate, float second_rate) {
    const oq_block *block = trainer->block;
    bool recorded = oq_is_recorded(block->mode);
    size_t offsets = block->mode == OQ_REROUNDED ? block->n_adjustments - block->n_continuous : 0;
    return (oq_adam_op){
        .segments = {{recorded ? block->n_continuous : block->n_logits, first_rate},
                     {recorded ? offsets : block->let.n_parameters, second_rate}},
        .gradient = recorded ? block->d_adjustments : block->gradient,
        .parameters = recorded ? block->adjustments : block->parameters,
        .mean = trainer->mean,
        .mean_square = trainer->mean_square,
        .state = trainer->state,
    };
}

oq_status oq_trainer_sum(oq_trainer *trainer, oq_team *team, oq_error *err) {
    oq_adam_op adam = oq_trainer_adam(trainer, 0, 0);
    return oq_all_reduce(team, trainer->block->device, OQ_SUM, (float *)adam.gradient,
                         adam.segments[0].count + adam.segments[1].count, err);
}

oq_status oq_trainer_average(oq_trainer *trainer, oq_team *team, oq_error *err) {
    oq_device *device = trainer->block->device;
    oq_adam_op adam = oq_trainer_adam(trainer, 0, 0);
    size_t count = adam.segments[0].count + adam.segments[1].count;
    OQ_TRY(oq_all_reduce(team, device, OQ_SUM, adam.parameters, count, err));
    device->ops->blend(device, &(oq_blend_op){count, 0, 1 / (float)oq_ranks(team), trainer->mean, adam.parameters});
    return OQ_OK;
}

void oq_trainer_update(oq_trainer *trainer, float first_rate, float second_rate) {
    oq_adam_op adam = oq_trainer_adam(trainer, first_rate, second_rate);
    assert(adam.segments[0].count + adam.segments[1].count <= trainer->capacity);
    trainer->block->device->ops->adam(trainer->block->device, &adam);
}

void oq_trainer_forward(oq_trainer *trainer, size_t windows, size_t all_windows, oq_precision precision) {
    oq_block *block = trainer->block;
    oq_loss_op loss = loss_op(trainer, windows);
    loss.weight = all_windows ? trainer->loss_weight / (float)(all_windows * block->shape.length) : 0;
    loss.state = trainer->state;
    loss.d_y = oq_block_output_gradient(block);
    oq_block_forward(block, windows, precision);
    block->device->ops->loss(block->device, &loss);
}

oq_status oq_trainer_add_loss(oq_trainer *trainer, size_t windows, double *sum, oq_error *err) {
    oq_device *device = trainer->block->device;
    oq_loss_op loss = loss_op(trainer, windows);
    device->ops->loss(device, &loss);
    float part[16384];
    for (size_t done = 0; done < loss.tokens; done += OQ_COUNT(part)) {
        size_t count = loss.tokens - done < OQ_COUNT(part) ? loss.tokens - done : OQ_COUNT(part);
        OQ_TRY(device->ops->download(device, part, trainer->token_loss + done, count * sizeof(float), err));
        for (size_t i = 0; i < count; i++)
            *sum += part[i];
    }
    return OQ_OK;
}
