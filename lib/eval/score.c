/* Windows go through in rounds: all of a round through one block, then the next, so that one block is in memory at a
 * time and the streams stay small however long the text is. */
#include "lib/eval/score.h"

#include "kernels/sizes.h"
#include "lib/notify.h"
#include "lib/run/head.h"
#include "lib/run/runner.h"
#include "lib/run/windows.h"

/* ---- From the outputs of the last blocks to scores ---- */

typedef struct {
    double positions, predicted;               /* a window's last position predicts nothing */
    double nll, reference_nll, kl, agreements; /* nll is the negative log-likelihood */
} score_sums;

/* A checkpoint and the output of its last block. */
typedef struct {
    const oq_checkpoint *checkpoint;
    oq_stream stream;
} scored_model;

typedef struct {
    oq_device *device;
    const scored_model *models;
    oq_head heads[2];
    float *hidden[2];
    size_t n_heads, length;
    bool share_weight;
    int32_t *next;
    oq_token_score *scores;
    oq_extents extents;
} scorer;

static size_t lay_out(scorer *s, void *memory) {
    oq_arena arena = {memory, 0};
    size_t chunk = smaller(OQ_HEAD_TOKENS, s->length);
    for (size_t i = 0; i < s->n_heads; i++) {
        oq_head_lay_out(&s->heads[i], s->device, s->models[i].checkpoint, i && s->share_weight ? s->heads : NULL, chunk,
                        &arena);
        s->hidden[i] = oq_take(&arena, s->length * s->heads[i].width, sizeof(float));
        s->extents.columns = larger(s->extents.columns, s->heads[i].width);
    }
    s->next = oq_take(&arena, chunk, sizeof(int32_t));
    s->scores = oq_take(&arena, chunk, sizeof(oq_token_score));
    return arena.used;
}

static scorer describe_heads(oq_device *device, const scored_model *models, size_t n_models, size_t length) {
    return (scorer){
        .device = device,
        .models = models,
        .n_heads = n_models,
        .length = length,
        .share_weight =
            n_models == 2 && oq_same_tensor(models[0].checkpoint->outer[OQ_HEAD], models[1].checkpoint->outer[OQ_HEAD]),
        .extents = {.windows = 1, .length = length, .shape = {1, 1, 1}, .rows = 1},
    };
}

/* `models` is the model and then, if `n_models` is 2, its reference. */
static oq_footprint heads_footprint(oq_device *device, const scored_model *models, size_t n_models, size_t length) {
    scorer s = describe_heads(device, models, n_models, length);
    size_t bytes = lay_out(&s, NULL);
    return (oq_footprint){.device = bytes + device->ops->workspace_bytes(device, &s.extents)};
}

static oq_status score_chunk(const scorer *s, const int32_t *ids, size_t first, score_sums *sums, oq_error *err) {
    oq_device *device = s->device;
    size_t tokens = smaller(OQ_HEAD_TOKENS, s->length - first);
    int32_t next[OQ_HEAD_TOKENS];
    oq_token_score scores[OQ_HEAD_TOKENS];
    for (size_t i = 0; i < tokens; i++)
        next[i] = first + i + 1 < s->length ? ids[first + i + 1] : -1;
    device->ops->upload(device, s->next, next, tokens * sizeof *next);
    for (size_t i = 0; i < s->n_heads; i++)
        oq_head_forward(&s->heads[i], s->hidden[i] + first * s->heads[i].width, tokens, OQ_EXACT);
    device->ops->score(device, &(oq_score_op){.tokens = tokens,
                                              .vocabulary = s->heads[0].vocabulary,
                                              .logits = s->heads[0].logits,
                                              .reference_logits = s->heads[1].logits,
                                              .cap = s->heads[0].cap,
                                              .reference_cap = s->heads[1].cap,
                                              .next = s->next,
                                              .scores = s->scores});
    OQ_TRY(device->ops->download(device, scores, s->scores, tokens * sizeof *scores, err));
    for (size_t i = 0; i < tokens; i++) {
        sums->positions++;
        sums->predicted += next[i] >= 0;
        sums->nll += scores[i].surprise;
        if (s->n_heads == 2) {
            sums->reference_nll += scores[i].reference_surprise;
            sums->kl += scores[i].kl;
            sums->agreements += scores[i].agrees;
        }
    }
    return OQ_OK;
}

static oq_status score_window(const scorer *s, oq_windows windows, size_t window, score_sums *sums, oq_error *err) {
    for (size_t i = 0; i < s->n_heads; i++)
        oq_stream_read(&s->models[i].stream, window, 1, s->hidden[i]);
    for (size_t first = 0; first < s->length; first += OQ_HEAD_TOKENS)
        OQ_TRY(score_chunk(s, windows.ids + window * s->length, first, sums, err));
    return OQ_OK;
}

/* ---- Rounds of windows ---- */

#define ROUND_BYTES ((size_t)512 << 20)

typedef struct {
    const oq_score_job *job;
    scored_model models[2];
    size_t n_models, round_windows, batch;
    oq_tier tier; /* of the streams */
    oq_runner runner;
    score_sums sums;

    const oq_progress *progress;
    double work_done, work_total; /* in weights times windows */
} scoring;

static size_t clamp_count(size_t wanted, size_t most) {
    return larger(smaller(wanted, most), 1);
}

static double block_work(const oq_checkpoint *checkpoint) {
    const oq_architecture *model = &checkpoint->model.architecture;
    return (double)model->width * (double)(oq_qkv_width(model->heads) + model->width + 3 * model->mlp_width);
}

static double head_work(const scoring *s) {
    return (double)(s->n_models * oq_shape_count(s->job->model->outer[OQ_HEAD]->shape));
}

static void describe(scoring *s, const oq_score_job *job) {
    *s = (scoring){.job = job, .models = {{.checkpoint = job->model}, {.checkpoint = job->reference}}};
    s->n_models = job->reference ? 2 : 1;
    size_t window_bytes = job->windows.length * job->model->model.architecture.width * sizeof(float);
    s->round_windows = clamp_count(smaller(ROUND_BYTES, job->host_room / 8) / window_bytes, job->windows.count);
    s->batch = smaller(oq_forward_windows(job->device, job->model, job->windows.length), s->round_windows);
    s->work_total = head_work(s);
    for (size_t i = 0; i < s->n_models; i++)
        s->work_total +=
            block_work(s->models[i].checkpoint) * (double)s->models[i].checkpoint->model.architecture.n_blocks;
    s->work_total *= (double)job->windows.count;
}

static oq_status plan_runner(scoring *s, const oq_checkpoint *checkpoint, oq_error *err) {
    oq_block_shape shape = {.windows = s->batch, .length = s->job->windows.length};
    return oq_runner_plan(&s->runner, s->job->device, checkpoint, shape, err);
}

static oq_status measure(scoring *s, oq_footprint *need, size_t *streams, oq_error *err) {
    oq_device *device = s->job->device;
    oq_footprint head = heads_footprint(device, s->models, s->n_models, s->job->windows.length);
    *need = head;
    *streams = 0;
    for (size_t i = 0; i < s->n_models; i++) {
        OQ_TRY(plan_runner(s, s->models[i].checkpoint, err));
        *streams += s->round_windows * s->runner.window_bytes;
        size_t with_head = head.device + device->ops->workspace_bytes(device, &s->runner.extents);
        need->device = larger(need->device, larger(s->runner.need.device + s->job->extra_bytes, with_head));
        need->host = larger(need->host, s->runner.need.host);
    }
    return OQ_OK;
}

/* A small card gets a smaller batch, and leaves the streams to the host. */
static oq_status plan(scoring *s, const oq_score_job *job, oq_footprint *need, oq_error *err) {
    size_t streams;
    describe(s, job);
    OQ_TRY(measure(s, need, &streams, err));
    while (s->batch > 1 && !job->device->is_host && !oq_fits_device(job->device, need->device)) {
        s->batch /= 2;
        OQ_TRY(measure(s, need, &streams, err));
    }
    s->tier = oq_fits_device(job->device, need->device + streams) ? OQ_ON_DEVICE : OQ_ON_HOST;
    *(s->tier == OQ_ON_DEVICE ? &need->device : &need->host) += streams;
    return OQ_OK;
}

oq_status oq_score_footprint(const oq_score_job *job, oq_footprint *need, oq_error *err) {
    scoring s;
    return plan(&s, job, need, err);
}

static oq_status advance(scoring *s, double work, oq_error *err) {
    s->work_done += work;
    return oq_advance(s->progress, "scoring", s->work_done / s->work_total, err);
}

static oq_status run_blocks(scoring *s, scored_model *model, oq_windows windows, oq_error *err) {
    oq_runner *runner = &s->runner;
    OQ_TRY(plan_runner(s, model->checkpoint, err));
    OQ_TRY(oq_runner_open(runner, err));
    OQ_TRY(oq_embed(runner, windows, &model->stream, err));
    for (size_t index = 0; index < model->checkpoint->model.architecture.n_blocks; index++) {
        if (index)
            OQ_TRY(oq_runner_select(runner, index, err));
        oq_block_build_weights(&runner->block, model->checkpoint->quantizes_activations ? OQ_FLOAT_WEIGHTS : OQ_FLOAT,
                               OQ_PLAIN);
        for (size_t first = 0, count; first < windows.count; first += count) {
            count = oq_runner_batch(runner, first, windows.count);
            oq_runner_forward(runner, &model->stream, first, count, OQ_EXACT);
            oq_stream_write(&model->stream, first, count, oq_block_output(&runner->block));
            OQ_TRY(advance(s, block_work(model->checkpoint) * (double)count, err));
        }
        OQ_TRY(oq_runner_prefetch(runner, err));
    }
    return OQ_OK;
}

static oq_status score_predictions(scoring *s, oq_windows windows, oq_error *err) {
    oq_device *device = s->job->device;
    scorer h = describe_heads(device, s->models, s->n_models, windows.length);
    size_t bytes = lay_out(&h, NULL);
    void *memory;
    OQ_TRY(oq_device_reserve(device, &h.extents, err));
    OQ_TRY(device->ops->allocate(device, OQ_DEVICE_MEMORY, bytes, &memory, err));
    lay_out(&h, memory);
    for (size_t i = 0; i < s->n_models; i++)
        oq_head_load(&h.heads[i]);
    oq_status status = OQ_OK;
    for (size_t window = 0; status == OQ_OK && window < windows.count; window++) {
        status = score_window(&h, windows, window, &s->sums, err);
        if (status == OQ_OK)
            status = advance(s, head_work(s), err);
    }
    device->ops->release(device, OQ_DEVICE_MEMORY, memory);
    return status;
}

static oq_status run_model(scoring *s, scored_model *model, oq_windows round, size_t first, oq_error *err) {
    oq_reference_outputs *kept = model == s->models ? NULL : s->job->kept;
    const oq_architecture *architecture = &model->checkpoint->model.architecture;
    size_t window_bytes = round.length * architecture->width * sizeof(float), bytes = round.count * window_bytes;
    if (!model->stream.store.device)
        OQ_TRY(oq_stream_open(&model->stream, s->job->device, s->tier, NULL, s->round_windows, window_bytes, err));
    if (kept && first + round.count <= kept->windows) {
        s->work_done += block_work(model->checkpoint) * (double)(architecture->n_blocks * round.count);
        oq_store_get(&kept->store, first * window_bytes, model->stream.store.data, bytes);
        return OQ_OK;
    }
    oq_status status = run_blocks(s, model, round, err);
    oq_runner_close(&s->runner);
    if (status != OQ_OK || !kept)
        return status;
    oq_store_put(&kept->store, first * window_bytes, model->stream.store.data, bytes);
    kept->windows = first + round.count;
    return OQ_OK;
}

static oq_status run_rounds(scoring *s, oq_error *err) {
    oq_windows all = s->job->windows;
    for (size_t first = 0; first < all.count; first += s->round_windows) {
        oq_windows round = oq_windows_slice(all, first, clamp_count(s->round_windows, all.count - first));
        for (size_t i = 0; i < s->n_models; i++)
            OQ_TRY(run_model(s, &s->models[i], round, first, err));
        OQ_TRY(score_predictions(s, round, err));
    }
    double *sums[] = {&s->sums.positions,     &s->sums.predicted, &s->sums.nll,
                      &s->sums.reference_nll, &s->sums.kl,        &s->sums.agreements};
    for (size_t i = 0; i < OQ_COUNT(sums); i++)
        OQ_TRY(oq_sum_over_ranks(s->job->team, sums[i], 1, err));
    return OQ_OK;
}

static oq_status summarise(const scoring *s, json_t **result, oq_error *err) {
    double predicted = s->sums.predicted, positions = s->sums.positions;
    double perplexity = exp(s->sums.nll / predicted), reference = exp(s->sums.reference_nll / predicted);
    if (!isfinite(perplexity) || !isfinite(reference) || !isfinite(s->sums.kl))
        return OQ_FAIL(err, OQ_ERR_NUMERIC, "the predictions of %s overflow, so they have no score%s",
                       (isfinite(reference) ? s->job->model : s->job->reference)->model.directory.text,
                       s->job->device->compute_type == OQ_F16 ? "; try --compute-type f32" : "");
    *result = json_pack("{s:I, s:I, s:I, s:f}", "tokens", (json_int_t)s->sums.predicted, "windows",
                        (json_int_t)(positions - predicted), "seqlen", (json_int_t)s->job->windows.length, "perplexity",
                        perplexity);
    if (s->job->reference &&
        json_object_update_new(*result, json_pack("{s:f, s:f, s:f}", "reference_perplexity", reference, "kl",
                                                  fmax(s->sums.kl / positions, 0), "top1_agreement",
                                                  s->sums.agreements / positions)) != 0) {
        json_decref(*result);
        *result = NULL;
    }
    return *result ? OQ_OK : OQ_NO_MEMORY(err);
}

oq_status oq_score(const oq_score_job *job, const oq_progress *progress, json_t **result, oq_error *err) {
    scoring s;
    oq_footprint need;
    OQ_TRY(plan(&s, job, &need, err));
    s.progress = progress;
    oq_status status = run_rounds(&s, err);
    for (size_t i = 0; i < s.n_models; i++)
        oq_store_close(&s.models[i].stream.store);
    return status == OQ_OK ? summarise(&s, result, err) : status;
}
