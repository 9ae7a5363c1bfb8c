#include "lib/calibrate/stages/rtn.h"

oq_status oq_round_to_nearest(oq_tuner *t, double target_rms, bool rivals, oq_error *err) {
    oq_streams *s = t->streams;
    /* The gaps between a record's parts are saved too, and must not change its checksum. */
    s->device->ops->clear(s->device, s->block->record, s->block->record_bytes);
    t->result = (oq_block_result){.loss = INFINITY};
    t->target_rms = target_rms;
    OQ_TRY(oq_judge(t, OQ_AS_STORED, OQ_PLAIN, err));
    t->result.rtn_loss = t->result.loss;
    if (!isfinite(t->result.rtn_loss))
        return OQ_FAIL(err, OQ_ERR_NUMERIC, "block %zu: the model's own activations overflow; %s", s->runner->index,
                       s->device->compute_type == OQ_F16 ? "run again with --compute-type f32"
                                                         : "check that it works in transformers");
    if (rivals)
        return oq_advance_stream(s, &s->rtn, 0, s->n_held_out, OQ_EXACT, err);
    oq_block_encode(s->block, s->block->record);
    return OQ_OK;
}
