/* Lets ranks that work apart hear that one has failed, without waiting for each other. From the start of a watch to its
 * end they make no other call on the team. */
#ifndef OQ_RANKS_WATCH_H
#define OQ_RANKS_WATCH_H

#include "lib/ranks/ranks.h"

typedef struct {
    oq_team *team; /* NULL in a watch that has not started, which sees nothing */
    int verdict;
    bool is_asking;
} oq_watch;

oq_watch oq_watch_start(oq_team *team);

/* Call it often, and stop working once it is true. */
bool oq_watch_sees_failure(oq_watch *watch);

/* Waits until all ranks have finished or one has failed; `progress` can stop the job meanwhile. Gives the status to
 * pass to oq_ranks_agree, which is OQ_OK for a rank that another has stopped, so that the cause is reported. */
oq_status oq_watch_end(oq_watch *watch, oq_status own, const oq_progress *progress, oq_error *err);

#endif
