#include "lib/calibrate/stages/polish.h"

#include "lib/calibrate/storage/saved_block.h"
#include "lib/run/embedding.h"

/* Keeps the gradient of an unlikely token's logit within f16. */
#define FIRST_LOSS_SCALE 256.0F
/* Adam's first steps move every parameter by the full rate, whether its gradient is noise or not. */
#define WARM_UP_STEPS 3

void oq_polish_plan(oq_polish *polish, const oq_streams *s, oq_tier tier) {
    size_t vector = s->runner->n_continuous * sizeof(float);
    const size_t sizes[OQ_PARTS] = {vector, vector, vector, s->batch * s->runner->window_bytes,
                                    tier == OQ_ON_DISK ? 0 : s->runner->record_bytes};
    polish->tier = tier;
    for (size_t part = 0; part < OQ_PARTS; part++)
        polish->starts[part + 1] = polish->starts[part] + oq_aligned(sizes[part]);
    polish->bytes = polish->starts[OQ_PARTS] * s->runner->checkpoint->model.architecture.n_blocks;
}

static size_t starts_bytes(const oq_runner *runner) {
    return (runner->extents.experts + 1) * sizeof(uint32_t);
}

void oq_polish_lay_out(oq_polish *polish, const oq_runner *runner, oq_arenas *arenas) {
    polish->start = oq_take(&arenas->device, 1, sizeof *polish->start);
    polish->expert_starts =
        oq_take(&arenas->host, runner->checkpoint->model.architecture.n_blocks, starts_bytes(runner));
}

oq_status oq_polish_open(oq_polish *polish, const oq_streams *s, const char *directory, oq_error *err) {
    polish->directory = directory;
    oq_status status = oq_store_open(&polish->store, s->device, polish->tier, directory, polish->bytes, err);
    if (status == OQ_ERR_MEMORY && polish->tier == OQ_ON_HOST) { /* some systems pin far less memory than they have */
        oq_polish_plan(polish, s, OQ_ON_DISK);
        status = oq_store_open(&polish->store, s->device, polish->tier, directory, polish->bytes, err);
    }
    if (status == OQ_OK)
        oq_store_clear(&polish->store);
    return status;
}

static void put(const oq_polish *polish, size_t index, oq_part part, const void *from, size_t bytes) {
    oq_store_put(&polish->store, index * polish->starts[OQ_PARTS] + polish->starts[part], from, bytes);
}

static void get(const oq_polish *polish, size_t index, oq_part part, void *to, size_t bytes) {
    oq_store_get(&polish->store, index * polish->starts[OQ_PARTS] + polish->starts[part], to, bytes);
}

void oq_keep_record(const oq_polish *polish, const oq_runner *runner) {
    if (oq_holds_records(polish))
        put(polish, runner->index, OQ_PART_RECORD, runner->block.record, runner->block.record_bytes);
}

oq_status oq_build_polished_block(const oq_polish *polish, oq_runner *runner, size_t index, oq_error *err) {
    oq_block *block = &runner->block;
    OQ_TRY(oq_runner_select_shape(runner, index, err));
    if (oq_holds_records(polish))
        get(polish, index, OQ_PART_RECORD, block->record, block->record_bytes);
    else
        OQ_TRY(oq_load_saved_record(polish->directory, index, block->device, block->record, block->record_bytes, err));
    get(polish, index, OQ_PART_ADJUSTMENTS, block->adjustments, block->n_continuous * sizeof(float));
    oq_block_build_weights(block, OQ_RESCALED, OQ_PLAIN);
    return OQ_OK;
}

typedef struct {
    const oq_polish *own;
    const oq_divergence *divergence;
    oq_streams *streams;
    oq_trainer *trainer;
    const oq_loader *batch;
    oq_block *block;
    oq_device *device;
    size_t n_blocks;
    size_t bytes; /* of the batch's activations */
    oq_optimizer_state state;
    float rate;
} polishing;

static void start_optimizer(const polishing *p) {
    p->device->ops->copy(p->device, p->trainer->state, p->own->start, sizeof p->state);
}

static void *starts_of(const polishing *p, size_t index) {
    return oq_offset(p->own->expert_starts, index * starts_bytes(p->streams->runner));
}

/* Blocks may lay their buffers out differently, so activations and gradients travel between them in `carried`. */
static oq_status run_forward(polishing *p, float *carried, oq_error *err) {
    oq_read_batch(p->batch, &p->streams->quantized, carried);
    for (size_t index = 0; index < p->n_blocks; index++) {
        put(p->own, index, OQ_PART_INPUT, carried, p->bytes);
        OQ_TRY(oq_build_polished_block(p->own, p->streams->runner, index, err));
        p->device->ops->copy(p->device, oq_block_input(p->block), carried, p->bytes);
        oq_block_forward(p->block, p->batch->count, OQ_FAST);
        memcpy(starts_of(p, index), p->block->expert_starts, starts_bytes(p->streams->runner));
        p->device->ops->copy(p->device, carried, oq_block_output(p->block), p->bytes);
        OQ_TRY(oq_meter_add(p->streams->meter, (double)p->batch->count, err));
    }
    return OQ_OK;
}

/* The last block is still selected, with its activations. */
static oq_status learn_head(polishing *p, float *original, oq_error *err) {
    const oq_divergence *d = p->divergence;
    oq_adam_op adam = {
        .segments = {{d->original.width, p->rate}},
        .gradient = d->d_log_factors,
        .parameters = d->log_factors,
        .mean = d->mean,
        .mean_square = d->mean_square,
        .state = p->trainer->state,
    };
    oq_read_batch(p->batch, &p->streams->original, original);
    oq_divergence_build_gain(d);
    oq_divergence_backward(d, oq_block_output(p->block), original, p->batch->count * p->block->shape.length, OQ_FAST,
                           p->batch->all ? p->state.loss_scale : 0, oq_block_output_gradient(p->block));
    OQ_TRY(oq_all_reduce(p->streams->team, p->device, OQ_SUM, d->d_log_factors, d->original.width, err));
    start_optimizer(p);
    p->device->ops->adam(p->device, &adam);
    return OQ_OK;
}

static oq_status update_block(polishing *p, size_t index, oq_error *err) {
    oq_trainer *trainer = p->trainer;
    size_t bytes = p->block->n_continuous * sizeof(float);
    get(p->own, index, OQ_PART_MEAN, trainer->mean, bytes);
    get(p->own, index, OQ_PART_MEAN_SQUARE, trainer->mean_square, bytes);
    start_optimizer(p);
    OQ_TRY(oq_trainer_sum(trainer, p->streams->team, err));
    oq_trainer_update(trainer, p->rate, 0);
    put(p->own, index, OQ_PART_MEAN, trainer->mean, bytes);
    put(p->own, index, OQ_PART_MEAN_SQUARE, trainer->mean_square, bytes);
    put(p->own, index, OQ_PART_ADJUSTMENTS, p->block->adjustments, bytes);
    return OQ_OK;
}

static oq_status run_again(polishing *p, size_t index, const float *d_output, oq_error *err) {
    OQ_TRY(oq_build_polished_block(p->own, p->streams->runner, index, err));
    get(p->own, index, OQ_PART_INPUT, oq_block_input(p->block), p->bytes);
    memcpy(p->block->expert_starts, starts_of(p, index), starts_bytes(p->streams->runner));
    p->block->knows_starts = true;
    oq_block_forward(p->block, p->batch->count, OQ_FAST);
    p->device->ops->copy(p->device, oq_block_output_gradient(p->block), d_output, p->bytes);
    return OQ_OK;
}

/* An overflow anywhere reaches block 0, so its optimizer's state is the one that the next step starts from. */
static oq_status run_backward(polishing *p, float *carried, oq_error *err) {
    for (size_t index = p->n_blocks; index--;) {
        if (index + 1 < p->n_blocks)
            OQ_TRY(run_again(p, index, carried, err));
        oq_block_backward(p->block, p->batch->count, OQ_FAST, true);
        p->device->ops->copy(p->device, carried, oq_block_input_gradient(p->block), p->bytes);
        OQ_TRY(update_block(p, index, err));
        OQ_TRY(oq_meter_add(p->streams->meter, (OQ_POLISH_PASSES - 1) * (double)p->batch->count, err));
    }
    return p->device->ops->download(p->device, &p->state, p->trainer->state, sizeof p->state, err);
}

static oq_status take_step(polishing *p, float *carried, oq_error *err) {
    p->device->ops->upload(p->device, p->own->start, &p->state, sizeof p->state);
    OQ_TRY(run_forward(p, carried, err));
    OQ_TRY(learn_head(p, carried, err));
    OQ_TRY(oq_meter_add(p->streams->meter, 3 * p->streams->meter->work.head * (double)p->batch->count, err));
    return run_backward(p, carried, err);
}

oq_status oq_polish_model(const oq_polish *polish, oq_tuner *t, const oq_divergence *divergence,
                          const oq_settings *settings, size_t *steps, oq_error *err) {
    oq_streams *s = t->streams;
    polishing p = {.own = polish,
                   .divergence = divergence,
                   .streams = s,
                   .trainer = &t->trainer,
                   .batch = &t->loader,
                   .block = s->block,
                   .device = s->device,
                   .n_blocks = s->runner->checkpoint->model.architecture.n_blocks,
                   .state = {.loss_scale = FIRST_LOSS_SCALE}};
    oq_loader_start(&t->loader, 0, OQ_SERIES_POLISH);
    OQ_TRY(oq_embed(s->runner, s->samples->windows, &s->quantized, err));
    for (size_t step = 0; step < settings->polish_steps; step++) {
        OQ_TRY(oq_next_batch(&t->loader, err));
        p.bytes = t->loader.count * s->runner->window_bytes;
        double warmth = fmin(((double)step + 1) / WARM_UP_STEPS, 1),
               left = 1 - (double)step / (double)settings->polish_steps;
        p.rate = (float)(settings->polish_rate * warmth * left);
        OQ_TRY(take_step(&p, s->target, err));
    }
    *steps = p.state.steps;
    return OQ_OK;
}
