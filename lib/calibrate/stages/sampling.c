#include "lib/calibrate/stages/sampling.h"

#include <stdlib.h>

#include "kernels/philox.h"
#include "kernels/sizes.h"
#include "lib/notify.h"

/* Longer passages earn no more, and fewer of them fit at once. */
#define PASSAGE_TOKENS ((size_t)32)
#define OPENING_TOKENS ((size_t)4)

typedef struct {
    oq_sampler sampler;
    oq_samples *samples;
    uint64_t seed;
    size_t lead;        /* 1 if every window starts with the same token, and so must every passage; or 0 */
    size_t done, total; /* of the tokens to write, without those */
    size_t n_passages;  /* before the batch in hand */
    oq_windows batch;
    uint32_t *draws;
} sampling;

/* The batches are of equal size, since a small last one would cost nearly as much as the others. */
oq_status oq_sampling_plan(oq_sampler *sampler, oq_device *device, const oq_checkpoint *checkpoint,
                           const oq_settings *settings, oq_error *err) {
    size_t length = smaller(PASSAGE_TOKENS, settings->length);
    size_t tokens = oq_sampled_tokens(settings) / settings->ranks, passages = (tokens - 1) / (length - 1) + 1;
    size_t most = oq_texts_at_once(device, &checkpoint->model, settings->linear_weights, length);
    for (size_t batches = (passages - 1) / most + 1;; batches *= 2) {
        OQ_TRY(oq_sampler_plan(sampler, device, checkpoint, (passages - 1) / batches + 1, length, err));
        if (device->is_host || sampler->texts <= length || sampler->keeps_originals)
            return OQ_OK;
    }
}

/* Each passage has random words of its own, so the size of a batch does not change them. */
static uint32_t draw(const sampling *s, size_t passage, size_t position) {
    return oq_philox_word(s->seed, (s->n_passages + passage) * s->batch.length + position);
}

static size_t draw_below(const sampling *s, size_t passage, size_t count) {
    return (size_t)((uint64_t)draw(s, passage, 0) * count >> 32);
}

/* Half of the passages go on from the given text, which keeps its domain. The others start from any token at all, and
 * so reach what the model knows beyond it. */
static void open_passage(const sampling *s, size_t passage) {
    oq_windows given = s->samples->windows;
    int32_t *ids = s->batch.ids + passage * s->batch.length;
    size_t opening = smaller(OPENING_TOKENS, (s->batch.length - s->lead + 1) / 2);
    memset(ids, -1, s->batch.length * sizeof *ids);
    ids[0] = given.ids[0];
    if ((s->n_passages + passage) % 2) {
        ids[s->lead] = (int32_t)draw_below(s, passage, s->sampler.head.vocabulary);
        return;
    }
    size_t starts = given.length - s->lead - opening + 1, at = draw_below(s, passage, s->samples->n_given * starts);
    memcpy(ids + s->lead, given.ids + at / starts * given.length + s->lead + at % starts, opening * sizeof *ids);
}

static void add_token(sampling *s, int32_t id) {
    const oq_samples *samples = s->samples;
    size_t length = samples->windows.length, stride = length - s->lead, index = samples->n_given + s->done / stride;
    int32_t *window = index < samples->n_training ? samples->windows.ids + index * length
                                                  : samples->fresh.ids + (index - samples->n_training) * length;
    if (s->lead)
        window[0] = samples->windows.ids[0];
    window[s->lead + s->done++ % stride] = id;
}

static oq_status write_batch(sampling *s, const oq_progress *progress, oq_error *err) {
    size_t length = s->batch.length, left = s->total - s->done;
    s->batch.count = smaller(s->sampler.texts, (left - 1) / (length - s->lead) + 1);
    size_t tokens = smaller(left, s->batch.count * (length - s->lead));
    for (size_t i = 0; i < s->batch.count; i++)
        open_passage(s, i);
    for (size_t position = 1; position < length; position++) {
        for (size_t i = 0; i < s->batch.count; i++)
            s->draws[i] = draw(s, i, position);
        OQ_TRY(oq_sample_position(&s->sampler, s->batch, position, s->draws, err));
        double done = (double)s->done + (double)(tokens * position) / (double)(length - 1);
        OQ_TRY(oq_advance(progress, "sampling text", done / (double)s->total, err));
    }
    for (size_t i = 0; i < s->batch.count; i++)
        for (size_t position = s->lead; position < length && s->done < s->total; position++)
            add_token(s, s->batch.ids[i * length + position]);
    s->n_passages += s->batch.count;
    return OQ_OK;
}

static oq_status write_all(sampling *s, const oq_progress *progress, oq_error *err) {
    s->batch = (oq_windows){calloc(s->sampler.texts * s->sampler.length, sizeof(int32_t)), 0, s->sampler.length, NULL};
    s->draws = calloc(s->sampler.texts, sizeof *s->draws);
    if (!s->batch.ids || !s->draws)
        return OQ_NO_MEMORY(err);
    OQ_TRY(oq_sampler_open(&s->sampler, err));
    while (s->done < s->total)
        OQ_TRY(write_batch(s, progress, err));
    return OQ_OK;
}

oq_status oq_sample_windows(oq_device *device, const oq_checkpoint *checkpoint, const oq_settings *settings,
                            oq_samples *samples, oq_store *originals, const oq_progress *progress, oq_error *err) {
    uint64_t series = 1 + oq_rank(settings->options.team); /* 0 draws the given windows */
    sampling s = {
        .samples = samples, .seed = (uint64_t)settings->options.seed ^ series << 32, .lead = samples->start_alike};
    s.total = (settings->sampled_windows + settings->fresh_windows) * (settings->length - s.lead);
    oq_status status = oq_sampling_plan(&s.sampler, device, checkpoint, settings, err);
    if (status == OQ_OK)
        status = write_all(&s, progress, err);
    if (status == OQ_OK && originals) {
        *originals = s.sampler.originals;
        s.sampler.originals = (oq_store){0};
    }
    oq_sampler_close(&s.sampler);
    free(s.batch.ids);
    free(s.draws);
    return status;
}
