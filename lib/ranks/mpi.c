/* The MPI module. It only moves bytes: sums are ours, since MPI does not fix their order. */
#include <dlfcn.h>
#include <limits.h>
#include <mpi.h>
#include <sched.h>
#include <stdbool.h>

#include "lib/ranks/mpi_module.h"

static bool started_here;
static MPI_Request pending;
static int pending_minimum;

/* Open MPI's plugins expect its symbols to be global, which those of a module's libraries are not. */
static void publish_symbols(void) {
    Dl_info library;
    if (dladdr((void *)MPI_Init_thread, &library))
        dlopen(library.dli_fname, RTLD_NOW | RTLD_NOLOAD | RTLD_GLOBAL);
}

/* FNV-1a of the processors that this rank may run on. */
static int hash_affinity(void) {
    cpu_set_t mask[8] = {0}; /* one holds only 1,024 */
    unsigned hash = 2166136261U;
    sched_getaffinity(0, sizeof mask, mask);
    for (size_t i = 0; i < sizeof mask; i++)
        hash = (hash ^ ((const unsigned char *)mask)[i]) * 16777619U;
    return (int)(hash & INT_MAX);
}

static oq_place join(void) {
    int running, threading;
    oq_place place;
    MPI_Comm node, processors;
    publish_symbols();
    MPI_Initialized(&running);
    started_here = !running;
    if (started_here)
        MPI_Init_thread(NULL, NULL, MPI_THREAD_FUNNELED, &threading);
    MPI_Comm_rank(MPI_COMM_WORLD, &place.rank);
    MPI_Comm_size(MPI_COMM_WORLD, &place.ranks);
    MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, place.rank, MPI_INFO_NULL, &node);
    MPI_Comm_rank(node, &place.rank_on_node);
    MPI_Comm_size(node, &place.ranks_on_node);
    MPI_Comm_split(node, hash_affinity(), 0, &processors);
    MPI_Comm_size(processors, &place.ranks_on_processors);
    MPI_Comm_free(&processors);
    MPI_Comm_free(&node);
    return place;
}

static void leave(void) {
    MPI_Barrier(MPI_COMM_WORLD); /* or a rank's exit status could end the job before rank 0 has printed */
    if (started_here)
        MPI_Finalize();
}

static int minimum(int value) {
    MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_INT, MPI_MIN, MPI_COMM_WORLD);
    return value;
}

static void broadcast(void *data, size_t size, int from) {
    MPI_Bcast(data, (int)size, MPI_BYTE, from, MPI_COMM_WORLD);
}

static void gather_everywhere(void *pieces, size_t piece_size) {
    MPI_Allgather(MPI_IN_PLACE, 0, MPI_BYTE, pieces, (int)piece_size, MPI_BYTE, MPI_COMM_WORLD);
}

static void trade_pieces(const void *sent, void *received, size_t piece_size) {
    MPI_Alltoall(sent, (int)piece_size, MPI_BYTE, received, (int)piece_size, MPI_BYTE, MPI_COMM_WORLD);
}

static void start_minimum(int value) {
    pending_minimum = value;
    MPI_Iallreduce(MPI_IN_PLACE, &pending_minimum, 1, MPI_INT, MPI_MIN, MPI_COMM_WORLD, &pending);
}

static bool poll_minimum(int *result) {
    int arrived;
    MPI_Test(&pending, &arrived, MPI_STATUS_IGNORE);
    if (arrived)
        *result = pending_minimum;
    return arrived;
}

const oq_mpi_module oq_mpi = {OQ_MPI_ABI_VERSION, join,         leave,         minimum,     broadcast,
                              gather_everywhere,  trade_pieces, start_minimum, poll_minimum};
