/* GPTQ on a linear of experts: each has a Hessian of its own, from the tokens that are routed to it, and no drift. */
#ifndef OQ_CALIBRATE_STAGES_GPTQ_EXPERTS_H
#define OQ_CALIBRATE_STAGES_GPTQ_EXPERTS_H

#include "lib/calibrate/stages/gptq_solver.h"
#include "lib/calibrate/train/streams.h"

/* It counts as `passes` over the windows. */
oq_status oq_round_experts(oq_streams *s, const oq_gptq_solver *solver, bool search, oq_value linear, double passes,
                           oq_error *err);

#endif
