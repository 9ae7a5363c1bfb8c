/* The CPU back end. */
#ifndef OQ_KERNELS_CPU_H
#define OQ_KERNELS_CPU_H

#include "kernels/backend.h"

/* `isa` is avx512, avx2 or portable; NULL or empty picks the best that this processor runs. */
oq_status oq_cpu_open(const char *isa, oq_device **device, oq_error *err);

/* Sets the `shortcut`, before anything is reserved. Without a type, searches take the one that the processor has. */
oq_status oq_cpu_choose_type(oq_device *device, const oq_float_type *type, oq_error *err);

/* Opens a device on a given build of the kernels, which `install` writes into the table. */
oq_status oq_cpu_open_with(void (*install)(oq_backend *), const char *isa, oq_device **device, oq_error *err);

#endif
