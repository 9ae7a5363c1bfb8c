/* The work behind omniq.h's four calls. These expect the C locale. */
#ifndef OQ_ENTRIES_H
#define OQ_ENTRIES_H

#include "lib/omniq.h"

oq_status oq_calibrate_entry(const oq_calibrate_options *options, const oq_progress *progress, char **json,
                             oq_error *err);
oq_status oq_eval_entry(const oq_eval_options *options, const oq_progress *progress, char **json, oq_error *err);
oq_status oq_export_entry(const oq_export_options *options, const oq_progress *progress, char **json, oq_error *err);
oq_status oq_sweep_entry(const oq_sweep_options *options, const oq_progress *progress, char **json, oq_error *err);

#endif
