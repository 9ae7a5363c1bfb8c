#include "lib/calibrate/stages/polish.h"

#include <zlib.h>

#include "lib/calibrate/storage/saved_block.h"
#include "lib/calibrate/storage/snapshot.h"
#include "lib/notify.h"
#include "lib/run/embedding.h"

/* Keeps the gradient of an unlikely token's logit within f16. */
#define FIRST_LOSS_SCALE 256.0F
/* Adam's first steps move every parameter by the full rate, whether its gradient is noise or not. */
#define WARM_UP_STEPS 3
/* Of the parts that a snapshot holds. */
#define SNAPSHOT_VERSION 1

static void size_parts(const oq_polish *polish, const oq_runner *runner, size_t batch, oq_tier tier, size_t *starts) {
    size_t vector = runner->n_continuous * sizeof(float);
    const size_t sizes[OQ_PARTS] = {
        [OQ_PART_OFFSETS] = polish->moves_codes ? runner->n_adjustments * sizeof *polish->units : 0,
        [OQ_PART_ADJUSTMENTS] = vector,
        [OQ_PART_MEAN] = vector,
        [OQ_PART_MEAN_SQUARE] = vector,
        [OQ_PART_HEAD] = 3 * runner->checkpoint->model.architecture.width * sizeof(float),
        [OQ_PART_INPUT] = batch * runner->window_bytes,
        [OQ_PART_RECORD] = tier == OQ_ON_DISK ? 0 : runner->record_bytes,
    };
    starts[0] = 0;
    for (size_t part = 0; part < OQ_PARTS; part++)
        starts[part + 1] = starts[part] + oq_aligned(sizes[part]);
}

void oq_polish_plan(oq_polish *polish, const oq_streams *s, oq_tier tier) {
    polish->tier = tier;
    size_parts(polish, s->runner, s->batch, tier, polish->starts);
    polish->bytes = polish->starts[OQ_PARTS] * s->runner->checkpoint->model.architecture.n_blocks;
}

static size_t learned_bytes(const oq_polish *polish, const oq_runner *runner) {
    size_t starts[OQ_PARTS + 1];
    size_parts(polish, runner, 0, OQ_ON_DISK, starts);
    return starts[OQ_PART_INPUT];
}

/* One file's draft stands beside the others. */
size_t oq_polish_snapshot_bytes(const oq_polish *polish, const oq_runner *runner) {
    return (runner->checkpoint->model.architecture.n_blocks + 1) * learned_bytes(polish, runner);
}

static size_t starts_bytes(const oq_runner *runner) {
    return (runner->extents.experts + 1) * sizeof(uint32_t);
}

void oq_polish_lay_out(oq_polish *polish, const oq_runner *runner, oq_arena *device, oq_arena *host) {
    polish->start = oq_take(device, 1, sizeof *polish->start);
    polish->units = oq_take(device, learned_bytes(polish, runner), 1);
    polish->host_copy = oq_take(host, learned_bytes(polish, runner), 1);
    polish->expert_starts = oq_take(host, runner->checkpoint->model.architecture.n_blocks, starts_bytes(runner));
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

static oq_sign_step_op offsets_op(const oq_polish *polish, const oq_block *block) {
    return (oq_sign_step_op){.count = block->n_adjustments - block->n_continuous,
                             .units = polish->units,
                             .offsets = block->adjustments + block->n_continuous};
}

oq_status oq_build_polished_block(const oq_polish *polish, oq_runner *runner, size_t index, oq_error *err) {
    oq_block *block = &runner->block;
    OQ_TRY(oq_runner_select_shape(runner, index, err));
    if (oq_holds_records(polish))
        get(polish, index, OQ_PART_RECORD, block->record, block->record_bytes);
    else
        OQ_TRY(oq_load_saved_record(polish->directory, index, block->device, block->record, block->record_bytes, err));
    get(polish, index, OQ_PART_ADJUSTMENTS, block->adjustments, block->n_continuous * sizeof(float));
    if (polish->moves_codes) {
        oq_sign_step_op op = offsets_op(polish, block);
        get(polish, index, OQ_PART_OFFSETS, op.units, op.count * sizeof *op.units);
        block->device->ops->sign_step(block->device, &op);
    }
    oq_block_build_weights(block, polish->moves_codes ? OQ_REROUNDED : OQ_RESCALED, OQ_PLAIN);
    return OQ_OK;
}

typedef struct {
    const oq_polish *own;
    const oq_divergence *divergence;
    oq_streams *streams;
    oq_trainer *trainer;
    const oq_settings *settings;
    oq_loader *loader;
    oq_block *block;
    oq_device *device;
    size_t n_blocks;
    oq_optimizer_state state;

    /* Of the step in hand. */
    size_t fresh;          /* the first of its windows among the fresh ones, or OQ_NONE for the loader's batch */
    size_t windows, bytes; /* the second of their activations */
    float rate;
    int stride;
} polishing;

/* The fresh batches are spread evenly over the steps, and each serves once. */
static oq_status plan_step(polishing *p, size_t step, oq_error *err) {
    const oq_streams *s = p->streams;
    size_t steps = p->settings->polish_steps, batches = s->samples->fresh.count / s->batch;
    size_t used = step * batches / steps;
    p->fresh = (step + 1) * batches / steps > used ? used * s->batch : OQ_NONE;
    if (p->fresh == OQ_NONE)
        OQ_TRY(oq_next_batch(p->loader, err));
    p->windows = p->fresh == OQ_NONE ? p->loader->count : s->batch;
    p->bytes = p->windows * s->runner->window_bytes;
    double warmth = fmin(((double)step + 1) / WARM_UP_STEPS, 1), left = 1 - (double)step / (double)steps;
    p->rate = (float)(p->settings->polish_rate * warmth * left);
    p->stride = (int)rint(p->settings->polish_code_rate * left / OQ_OFFSET_UNIT);
    return OQ_OK;
}

static void read_batch(const polishing *p, const oq_stream *trained_on, const oq_stream *fresh, float *to) {
    if (p->fresh == OQ_NONE)
        oq_read_batch(p->loader, trained_on, to);
    else
        oq_stream_read(fresh, p->fresh, p->windows, to);
}

static void start_optimizer(const polishing *p) {
    p->device->ops->copy(p->device, p->trainer->state, p->own->start, sizeof p->state);
}

static void *starts_of(const polishing *p, size_t index) {
    return oq_offset(p->own->expert_starts, index * starts_bytes(p->streams->runner));
}

/* Blocks may lay their buffers out differently, so activations and gradients travel between them in `carried`. */
static oq_status run_forward(polishing *p, float *carried, oq_error *err) {
    read_batch(p, &p->streams->quantized, &p->streams->fresh_inputs, carried);
    for (size_t index = 0; index < p->n_blocks; index++) {
        put(p->own, index, OQ_PART_INPUT, carried, p->bytes);
        OQ_TRY(oq_build_polished_block(p->own, p->streams->runner, index, err));
        p->device->ops->copy(p->device, oq_block_input(p->block), carried, p->bytes);
        oq_block_forward(p->block, p->windows, OQ_FAST);
        memcpy(starts_of(p, index), p->block->expert_starts, starts_bytes(p->streams->runner));
        p->device->ops->copy(p->device, carried, oq_block_output(p->block), p->bytes);
        OQ_TRY(oq_meter_add(p->streams->meter, (double)p->windows, err));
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
    read_batch(p, &p->streams->original, &p->streams->fresh_targets, original);
    oq_divergence_build_gain(d);
    oq_divergence_backward(d, oq_block_output(p->block), original, p->windows * p->block->shape.length, OQ_FAST,
                           p->fresh != OQ_NONE || p->loader->all ? p->state.loss_scale : 0,
                           oq_block_output_gradient(p->block));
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
    oq_adam_op adam = oq_trainer_adam(trainer, p->rate, 0);
    adam.segments[1].count = 0; /* Adam would need 12 bytes for each offset */
    p->device->ops->adam(p->device, &adam);
    if (p->own->moves_codes) {
        oq_sign_step_op op = offsets_op(p->own, p->block);
        op.gradient = p->block->d_adjustments + p->block->n_continuous;
        op.stride = p->stride;
        p->device->ops->sign_step(p->device, &op);
        put(p->own, index, OQ_PART_OFFSETS, op.units, op.count * sizeof *op.units);
    }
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
    oq_block_forward(p->block, p->windows, OQ_FAST);
    p->device->ops->copy(p->device, oq_block_output_gradient(p->block), d_output, p->bytes);
    return OQ_OK;
}

/* An overflow anywhere reaches block 0, so its optimizer's state is the one that the next step starts from. */
static oq_status run_backward(polishing *p, float *carried, oq_error *err) {
    for (size_t index = p->n_blocks; index--;) {
        if (index + 1 < p->n_blocks)
            OQ_TRY(run_again(p, index, carried, err));
        oq_block_backward(p->block, p->windows, OQ_FAST, true);
        p->device->ops->copy(p->device, carried, oq_block_input_gradient(p->block), p->bytes);
        OQ_TRY(update_block(p, index, err));
        OQ_TRY(oq_meter_add(p->streams->meter, (OQ_POLISH_PASSES - 1) * (double)p->windows, err));
    }
    return p->device->ops->download(p->device, &p->state, p->trainer->state, sizeof p->state, err);
}

static oq_status take_step(polishing *p, float *carried, oq_error *err) {
    p->device->ops->upload(p->device, p->own->start, &p->state, sizeof p->state);
    OQ_TRY(run_forward(p, carried, err));
    OQ_TRY(learn_head(p, carried, err));
    OQ_TRY(oq_meter_add(p->streams->meter, 3 * p->streams->meter->work.head * (double)p->windows, err));
    return run_backward(p, carried, err);
}

static void move_head(const polishing *p, bool to_store) {
    const oq_divergence *d = p->divergence;
    float *vectors[] = {d->log_factors, d->mean, d->mean_square};
    size_t bytes = d->original.width * sizeof(float), place = p->own->starts[OQ_PART_HEAD];
    for (size_t i = 0; i < OQ_COUNT(vectors); i++, place += bytes)
        if (to_store)
            oq_store_put(&p->own->store, place, vectors[i], bytes);
        else
            oq_store_get(&p->own->store, place, vectors[i], bytes);
}

static oq_status save(const polishing *p, oq_snapshot *snapshot, size_t steps_done, oq_error *err) {
    move_head(p, true);
    json_t *progress = json_pack("{s:I, s:I, s:f}", "step", (json_int_t)steps_done, "good_steps",
                                 (json_int_t)p->state.steps, "loss_scale", (double)p->state.loss_scale);
    return oq_save_snapshot(snapshot, progress, err);
}

/* Gives the number of steps that an interrupted run has done. */
static oq_status restore(polishing *p, oq_snapshot *snapshot, size_t *steps_done, oq_error *err) {
    json_t *progress;
    oq_status status = oq_restore_snapshot(snapshot, &progress, err);
    *steps_done = (size_t)json_integer_value(json_object_get(progress, "step"));
    if (progress) {
        p->state.steps = (uint32_t)json_integer_value(json_object_get(progress, "good_steps"));
        p->state.loss_scale = (float)oq_number_in(progress, "loss_scale");
        move_head(p, false);
        oq_note(p->streams->meter->progress, "polishing goes on after step %zu of %zu", *steps_done,
                p->settings->polish_steps);
    }
    json_decref(progress);
    return status;
}

static uint32_t key_of(const oq_settings *s) {
    uint64_t values[] = {s->polish_steps, s->sampled_windows, s->fresh_windows};
    return (uint32_t)crc32_z(0, (const Bytef *)values, sizeof values);
}

oq_status oq_polish_model(const oq_polish *polish, oq_tuner *t, const oq_divergence *divergence,
                          const oq_settings *settings, const oq_resume *resume, size_t *steps, oq_error *err) {
    oq_streams *s = t->streams;
    polishing p = {.own = polish,
                   .divergence = divergence,
                   .streams = s,
                   .trainer = &t->trainer,
                   .settings = settings,
                   .loader = &t->loader,
                   .block = s->block,
                   .device = s->device,
                   .n_blocks = s->runner->checkpoint->model.architecture.n_blocks,
                   .state = {.loss_scale = FIRST_LOSS_SCALE}};
    oq_snapshot snapshot = {.resume = resume,
                            .key = key_of(settings),
                            .version = SNAPSHOT_VERSION,
                            .store = &polish->store,
                            .blocks = p.n_blocks,
                            .stride = polish->starts[OQ_PARTS],
                            .bytes = polish->starts[OQ_PART_INPUT],
                            .on_device = polish->units,
                            .on_host = polish->host_copy};
    size_t done;
    oq_loader_start(&t->loader, 0, OQ_SERIES_POLISH);
    OQ_TRY(oq_embed(s->runner, s->samples->windows, &s->quantized, err));
    OQ_TRY(restore(&p, &snapshot, &done, err));
    s->meter->work.calibration -= (double)done * s->meter->work.polish_step;
    for (size_t step = 0; step < settings->polish_steps; step++) {
        OQ_TRY(plan_step(&p, step, err));
        if (step > done && oq_snapshot_is_due(&snapshot))
            OQ_TRY(save(&p, &snapshot, step, err));
        if (step >= done)
            OQ_TRY(take_step(&p, s->target, err));
    }
    *steps = p.state.steps;
    return OQ_OK;
}
