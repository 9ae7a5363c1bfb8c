#include "lib/calibrate/stages/compare.h"

/* The held-out windows start at `first` in `stream`. */
static oq_status held_out_kl(oq_streams *s, const oq_divergence *divergence, const oq_stream *stream, size_t first,
                             double *kl, oq_error *err) {
    const oq_samples *samples = s->samples;
    size_t windows = s->n_held_out, length = samples->windows.length;
    float *hidden = oq_block_input(s->block);
    double sum = 0;
    for (size_t done = 0, count; done < windows; done += count) {
        count = oq_runner_batch(s->runner, done, windows);
        oq_stream_read(stream, first + done, count, hidden);
        oq_stream_read(&s->original, samples->n_training + done, count, s->target);
        OQ_TRY(oq_divergence_add(divergence, hidden, s->target, count * length, &sum, err));
        OQ_TRY(oq_meter_add(s->meter, 2 * s->meter->work.head * (double)count, err));
    }
    OQ_TRY(oq_sum_over_ranks(s->team, &sum, 1, err));
    *kl = sum / (double)(samples->all_held_out * length);
    return OQ_OK;
}

static void choose(oq_verdict *verdict) {
    const double *kl = verdict->kl;
    verdict->kept = kl[OQ_POLISHED_MODEL] < kl[OQ_BLOCKWISE_MODEL] ? OQ_POLISHED_MODEL : OQ_BLOCKWISE_MODEL;
    if (isfinite(kl[OQ_RTN_MODEL]) && !(kl[verdict->kept] <= kl[OQ_RTN_MODEL]))
        verdict->kept = OQ_RTN_MODEL;
}

oq_status oq_compare_with_rtn(oq_streams *s, const oq_divergence *divergence, oq_verdict *verdict, oq_error *err) {
    oq_streams_leave_blocks(s);
    oq_divergence_load(divergence);
    OQ_TRY(held_out_kl(s, divergence, &s->rtn, 0, &verdict->kl[OQ_RTN_MODEL], err));
    OQ_TRY(held_out_kl(s, divergence, &s->quantized, s->n_training, &verdict->kl[OQ_BLOCKWISE_MODEL], err));
    choose(verdict);
    return OQ_OK;
}

oq_status oq_compare_polished(oq_streams *s, const oq_divergence *divergence, const oq_polish *polish,
                              oq_verdict *verdict, oq_error *err) {
    for (size_t index = 0; index < s->runner->checkpoint->model.architecture.n_blocks; index++) {
        OQ_TRY(oq_build_polished_block(polish, s->runner, index, err));
        OQ_TRY(oq_advance_stream(s, &s->quantized, s->n_training, s->n_training + s->n_held_out, OQ_EXACT, err));
    }
    oq_divergence_build_gain(divergence);
    OQ_TRY(held_out_kl(s, divergence, &s->quantized, s->n_training, &verdict->kl[OQ_POLISHED_MODEL], err));
    choose(verdict);
    return OQ_OK;
}
