#include "lib/run/setup.h"

#include <omp.h>
#include <stdlib.h>
#include <time.h>

#include "kernels/cpu/host_memory.h"
#include "lib/notify.h"

/* A scheduler may show each rank a single card. */
static int own_card(oq_place place) {
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    return visible && !strchr(visible, ',') ? 0 : place.rank_on_node;
}

/* Several ranks may be bound to one socket, or confined to one container's processors. */
static int own_threads(oq_place place) {
    int processors = omp_get_num_procs(), sharers = place.ranks_on_processors;
    if (sharers == 1 || getenv("OMP_NUM_THREADS"))
        return 0;
    return processors > sharers ? processors / sharers : 1;
}

void oq_take_all_processors(void) {
    if (!getenv("OMP_NUM_THREADS"))
        omp_set_num_threads(omp_get_num_procs());
}

oq_status oq_open_device(const oq_device_options *options, const oq_team *team, const oq_progress *progress,
                         oq_device **device, oq_error *err) {
    oq_device_request request = {.name = options->device,
                                 .compute_type = options->compute_type,
                                 .threads = options->threads == OQ_AUTO ? own_threads(oq_place_in(team))
                                                                        : (int)options->threads,
                                 .own_card = own_card(oq_place_in(team))};
    OQ_TRY(oq_device_open(&request, device, err));
    if ((*device)->note[0])
        oq_note(progress, "using the CPU: %s", (*device)->note);
    return OQ_OK;
}

static oq_status check_one(const char *where, size_t need, size_t available, const char *advice, oq_error *err) {
    if (need > available)
        return OQ_FAIL(err, OQ_ERR_INPUT, "this needs %.1f MB of memory on %s, and %.1f MB are free; %s",
                       (double)need / 1e6, where, (double)available / 1e6, advice);
    return OQ_OK;
}

size_t oq_host_room(const oq_team *team, int64_t limit) {
    size_t room = oq_host_available_bytes() / (size_t)oq_place_in(team).ranks_on_node;
    return limit != OQ_AUTO && (size_t)limit < room ? (size_t)limit : room;
}

/* Every plan counts a workspace, which replaces the one that the device has. */
static size_t device_room(oq_device *device) {
    return device->ops->available_bytes(device) + device->workspace_size;
}

bool oq_fits_device(oq_device *device, size_t bytes) {
    size_t available = device->is_host ? 0 : device_room(device);
    return bytes <= available - available / 16;
}

oq_status oq_check_fit(oq_device *device, oq_footprint need, size_t host_room, const char *advice, oq_error *err) {
    if (!device->is_host)
        OQ_TRY(check_one(device->name, need.device, device_room(device), advice, err));
    return check_one("the host", oq_host_bytes(device, need), host_room, advice, err);
}

double oq_now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}
