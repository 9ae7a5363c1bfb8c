/* How many steps and tokens each stage takes, and at which rates it learns. */
#ifndef OQ_CALIBRATE_PLAN_SCHEDULE_H
#define OQ_CALIBRATE_PLAN_SCHEDULE_H

#include "lib/calibrate/plan/settings.h"

/* They depend on how many given windows there are to train on, on all ranks. */
void oq_choose_schedule(const oq_calibrate_options *options, size_t training_windows, oq_settings *settings);

#endif
