#include "lib/calibrate/experts.h"

#include "kernels/sizes.h"

void oq_count_expert_tokens(const oq_block *block, oq_expert_use *use) {
    use->count = block->graph.experts.count;
    for (size_t i = 0; i < use->count; i++)
        use->tokens[i] += block->expert_starts[i + 1] - block->expert_starts[i];
}

/* Adam takes full steps however slight the evidence, so an expert would learn a handful of tokens by heart. The
 * held-out windows could not show that, since they rarely reach it. */
void oq_freeze_starved_experts(oq_workbench *bench, oq_expert_use *use) {
    use->enough = (double)larger(16, bench->runner.checkpoint->model.architecture.width / 8);
    for (size_t i = 0; i < use->count; i++)
        bench->starved[bench->runner.index * use->count + i] = use->tokens[i] < use->enough;
}
