/* The ranks take the minimum of their states, round after round. All see the same rounds, so all stop after the same.
 */
#include "lib/ranks/watch.h"

#include <time.h>

#include "lib/notify.h"

enum { FAILED, WORKING, FINISHED };

oq_watch oq_watch_start(oq_team *team) {
    return (oq_watch){.team = team, .verdict = WORKING};
}

static void exchange(oq_watch *watch, int state) {
    if (watch->verdict != WORKING)
        return;
    if (!watch->is_asking)
        watch->team->mpi->start_minimum(state);
    watch->is_asking = !watch->team->mpi->poll_minimum(&watch->verdict);
}

bool oq_watch_sees_failure(oq_watch *watch) {
    if (!watch->team)
        return false;
    exchange(watch, WORKING);
    return watch->verdict == FAILED;
}

oq_status oq_watch_end(oq_watch *watch, oq_status own, const oq_progress *progress, oq_error *err) {
    if (!watch->team)
        return own;
    if (watch->verdict == FAILED)
        return OQ_OK;
    while (watch->verdict == WORKING) {
        nanosleep(&(struct timespec){.tv_nsec = 2000000}, NULL); /* spinning would slow the ranks that still work */
        if (own == OQ_OK)
            own = oq_advance(progress, "waiting for the other ranks", 0, err);
        exchange(watch, own == OQ_OK ? FINISHED : FAILED);
    }
    return own;
}
