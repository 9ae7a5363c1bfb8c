#include "lib/eval/predictions.h"

#include "kernels/sizes.h"
#include "lib/run/head.h"

typedef struct {
    oq_device *device;
    const oq_scored_model *models;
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

static scorer describe(oq_device *device, const oq_scored_model *models, size_t n_models, size_t length) {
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

oq_footprint oq_predictions_footprint(oq_device *device, const oq_scored_model *models, size_t n_models,
                                      size_t length) {
    scorer s = describe(device, models, n_models, length);
    size_t bytes = lay_out(&s, NULL);
    return (oq_footprint){.device = bytes + device->ops->workspace_bytes(device, &s.extents)};
}

static oq_status score_chunk(const scorer *s, const int32_t *ids, size_t first, oq_score_sums *sums, oq_error *err) {
    oq_device *device = s->device;
    size_t tokens = smaller(OQ_HEAD_TOKENS, s->length - first);
    int32_t next[OQ_HEAD_TOKENS];
    oq_token_score scores[OQ_HEAD_TOKENS];
    for (size_t i = 0; i < tokens; i++)
        next[i] = first + i + 1 < s->length ? ids[first + i + 1] : -1;
    device->ops->upload(device, s->next, next, tokens * sizeof *next);
    for (size_t i = 0; i < s->n_heads; i++)
        oq_head_forward(&s->heads[i], s->hidden[i] + first * s->heads[i].width, tokens);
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
        sums->surprise += scores[i].surprise;
        if (s->n_heads == 2) {
            sums->reference_surprise += scores[i].reference_surprise;
            sums->kl += scores[i].kl;
            sums->agreements += scores[i].agrees;
        }
    }
    return OQ_OK;
}

static oq_status score_window(const scorer *s, oq_windows windows, size_t window, oq_score_sums *sums, oq_error *err) {
    for (size_t i = 0; i < s->n_heads; i++)
        oq_stream_read(&s->models[i].stream, window, 1, s->hidden[i]);
    for (size_t first = 0; first < s->length; first += OQ_HEAD_TOKENS)
        OQ_TRY(score_chunk(s, windows.ids + window * s->length, first, sums, err));
    return OQ_OK;
}

oq_status oq_score_predictions(oq_device *device, const oq_scored_model *models, size_t n_models, oq_windows windows,
                               oq_score_sums *sums, oq_tick *tick, void *context, oq_error *err) {
    scorer s = describe(device, models, n_models, windows.length);
    size_t bytes = lay_out(&s, NULL);
    void *memory;
    OQ_TRY(oq_device_reserve(device, &s.extents, err));
    OQ_TRY(device->ops->allocate(device, OQ_DEVICE_MEMORY, bytes, &memory, err));
    lay_out(&s, memory);
    for (size_t i = 0; i < n_models; i++)
        oq_head_load(&s.heads[i]);
    oq_status status = OQ_OK;
    for (size_t window = 0; status == OQ_OK && window < windows.count; window++) {
        status = score_window(&s, windows, window, sums, err);
        if (status == OQ_OK)
            status = tick(context, err);
    }
    device->ops->release(device, OQ_DEVICE_MEMORY, memory);
    return status;
}
