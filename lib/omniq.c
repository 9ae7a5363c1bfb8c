#include "lib/omniq.h"

const char *oq_version(void) {
    return OQ_VERSION;
}

oq_calibrate_options oq_calibrate_defaults(void) {
    return (oq_calibrate_options){
        .device = {.threads = OQ_AUTO},
        .wbits = OQ_AUTO,
        .abits = 16,
        .group_size = OQ_AUTO,
        .nsamples = OQ_AUTO,
        .seqlen = OQ_AUTO,
        .epochs = OQ_AUTO,
        .batch_size = OQ_AUTO,
        .seed = 2,
        .lwc_lr = OQ_AUTO,
        .let_lr = OQ_AUTO,
        .alpha = OQ_AUTO,
        .rounding_steps = OQ_AUTO,
        .polish_steps = OQ_AUTO,
        .rounding_lr = OQ_AUTO,
        .max_shard_size = OQ_AUTO,
        .target_bits = OQ_AUTO,
        .max_memory = OQ_AUTO,
    };
}

oq_eval_options oq_eval_defaults(void) {
    return (oq_eval_options){
        .device = {.threads = OQ_AUTO}, .seqlen = OQ_AUTO, .windows = OQ_AUTO, .max_new_tokens = OQ_AUTO};
}

oq_export_options oq_export_defaults(void) {
    return (oq_export_options){.device = {.threads = OQ_AUTO}, .max_shard_size = OQ_AUTO};
}

oq_sweep_options oq_sweep_defaults(void) {
    return (oq_sweep_options){.eval_seqlen = OQ_AUTO, .eval_windows = OQ_AUTO};
}
