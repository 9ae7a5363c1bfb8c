/* The first steps that every command shares. */
#ifndef OQ_RUN_SETUP_H
#define OQ_RUN_SETUP_H

#include "kernels/device.h"
#include "lib/omniq.h"
#include "lib/ranks/ranks.h"

/* Bytes needed at once. Pinned memory counts as the host's. */
typedef struct {
    size_t device, host;
} oq_footprint;

/* What a program takes before it has allocated anything: its code, its libraries and their buffers. */
#define OQ_PROGRAM_BYTES ((size_t)32 << 20)

static inline size_t oq_host_bytes(const oq_device *device, oq_footprint need) {
    return OQ_PROGRAM_BYTES + need.host + (device->is_host ? need.device : 0);
}

/* This rank's share of the free memory, or `limit` if that is less and not OQ_AUTO. */
size_t oq_host_room(const oq_team *team, int64_t limit);

/* The ranks on a node each take a GPU of their own, and a share of its processors. */
oq_status oq_open_device(const oq_device_options *options, const oq_team *team, const oq_progress *progress,
                         oq_device **device, oq_error *err);

/* For a rank with a GPU, whose neighbours turn out to have nothing to do. */
void oq_take_all_processors(void);

/* Whether a GPU has that much free, and some to spare. Never on a CPU. */
bool oq_fits_device(oq_device *device, size_t bytes);

/* Refuses work that cannot fit, adding `advice` on the flags that would help. */
oq_status oq_check_fit(oq_device *device, oq_footprint need, size_t host_room, const char *advice, oq_error *err);

/* Seconds on a clock that only goes forward. */
double oq_now(void);

#endif
