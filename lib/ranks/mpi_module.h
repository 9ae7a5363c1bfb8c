/* All that omniq asks of MPI. A failure in one of these ends the whole job, as MPI's default has it. */
#ifndef OQ_RANKS_MPI_MODULE_H
#define OQ_RANKS_MPI_MODULE_H

#include <stdbool.h>
#include <stddef.h>

#define OQ_MPI_ABI_VERSION 2
#define OQ_MPI_MODULE_SYMBOL "oq_mpi"

typedef struct {
    int rank, ranks;
    int rank_on_node, ranks_on_node;
    int ranks_on_processors; /* those of the node that may run on the same processors as this one */
} oq_place;

/* Sizes are in bytes, and below 2 GiB. */
typedef struct {
    int abi_version;
    oq_place (*join)(void);
    void (*leave)(void);
    int (*minimum)(int value);
    void (*broadcast)(void *data, size_t size, int from);
    void (*gather_everywhere)(void *pieces, size_t piece_size);                /* each rank has filled in its own */
    void (*trade_pieces)(const void *sent, void *received, size_t piece_size); /* piece i goes to rank i */

    /* A minimum that nobody waits for, one at a time. It moves on only while the ranks poll. */
    void (*start_minimum)(int value);
    bool (*poll_minimum)(int *result);
} oq_mpi_module;

#endif
