/* The processes that share one job under MPI. NULL is a process on its own, for which nothing here costs anything.
 *
 * Every rank makes the same calls in the same order, and each starts by asking whether any rank has failed. So a rank
 * that fails just returns, and its oq_ranks_finish meets whichever call the others make next. */
#ifndef OQ_RANKS_RANKS_H
#define OQ_RANKS_RANKS_H

#include "kernels/backend.h"
#include "lib/io/json.h"
#include "lib/omniq.h"
#include "lib/ranks/mpi_module.h"

/* Arrays travel in parts of this size, which stay in the cache. */
#define OQ_RANKS_BUFFER_BYTES ((size_t)1 << 20)

struct oq_team {
    const oq_mpi_module *mpi;
    oq_place place;
    void *sent, *received;
    bool is_linked;    /* the GPUs of this job sum by themselves */
    oq_status failure; /* that all ranks know of */
    oq_error reason;
};

static inline oq_place oq_place_in(const oq_team *team) {
    return team ? team->place : (oq_place){0, 1, 0, 1, 1};
}

static inline size_t oq_rank(const oq_team *team) {
    return (size_t)oq_place_in(team).rank;
}

static inline size_t oq_ranks(const oq_team *team) {
    return (size_t)oq_place_in(team).ranks;
}

/* A rank's run of `count` things. The first ranks have one more, if they do not divide evenly. */
typedef struct {
    size_t first, count;
} oq_share;
oq_share oq_share_of(size_t count, size_t rank, size_t ranks);

/* Gives every rank the status and the message of the first that has failed. */
oq_status oq_ranks_agree(oq_team *team, oq_status own, oq_error *err);

/* The same, at the end of a job. The team can then take another. */
oq_status oq_ranks_finish(oq_team *team, oq_status own, oq_error *err);

/* These take host memory. Sums add the ranks in order. */
oq_status oq_sum_over_ranks(oq_team *team, double *values, size_t count, oq_error *err);
oq_status oq_broadcast(oq_team *team, size_t from, void *data, size_t bytes, oq_error *err);

/* Replaces the other ranks' value, which may be NULL, and so may the sender's. */
oq_status oq_broadcast_json(oq_team *team, size_t from, json_t **value, oq_error *err);

/* Links the ranks' devices until the end of the job, if all are GPUs. If that fails, all get the `reason`, and go on.
 */
oq_status oq_ranks_link(oq_team *team, oq_device *device, oq_error *reason, oq_error *err);

/* These take device memory. */
oq_status oq_all_reduce(oq_team *team, oq_device *device, oq_combination how, float *values, size_t count,
                        oq_error *err);
oq_status oq_broadcast_from_device(oq_team *team, oq_device *device, size_t from, void *data, size_t bytes,
                                   oq_error *err);

#endif
