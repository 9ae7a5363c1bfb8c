#include "lib/ranks/ranks.h"

#include <stdlib.h>

#include "kernels/sizes.h"
#include "lib/module.h"

/* As Open MPI, MPICH's and Intel's launchers and srun tell it. */
static long launched_ranks(void) {
    static const char *const variables[] = {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"};
    const char *wanted = getenv("OMNIQ_MPI");
    if (wanted && strcmp(wanted, "0") == 0)
        return 1;
    for (size_t i = 0; i < OQ_COUNT(variables); i++) {
        const char *value = getenv(variables[i]);
        if (value)
            return strtol(value, NULL, 10);
    }
    return 1;
}

static oq_status load_mpi(const oq_mpi_module **mpi, oq_error *err) {
    static const oq_module module = {.file = "omniq-mpi.so",
                                     .symbol = OQ_MPI_MODULE_SYMBOL,
                                     .variable = "OMNIQ_MPI_MODULE",
                                     .build_folder = "lib/ranks",
                                     .name = "MPI module",
                                     .advice = "build omniq where MPI is installed, or start one process"};
    const void *entry;
    OQ_TRY(oq_load_module(&module, &entry, err));
    *mpi = entry;
    return (*mpi)->abi_version == OQ_MPI_ABI_VERSION
               ? OQ_OK
               : OQ_FAIL(err, OQ_ERR_UNSUPPORTED, "%s is not the MPI module of this version of omniq; rebuild it",
                         module.file);
}

static oq_status join(oq_team **result, oq_error *err) {
    const oq_mpi_module *mpi;
    OQ_TRY(load_mpi(&mpi, err));
    oq_team *team = malloc(sizeof *team + 2 * OQ_RANKS_BUFFER_BYTES);
    if (!team)
        return OQ_NO_MEMORY(err);
    *team = (oq_team){
        .mpi = mpi, .place = mpi->join(), .sent = team + 1, .received = (char *)(team + 1) + OQ_RANKS_BUFFER_BYTES};
    if (team->place.ranks > 1) {
        *result = team;
        return OQ_OK;
    }
    oq_team_leave(team);
    return OQ_FAIL(err, OQ_ERR_INPUT,
                   "%ld processes were started, but MPI sees each alone; use the mpirun of the MPI that omniq was "
                   "built with, or srun --mpi=pmix",
                   launched_ranks());
}

oq_status oq_team_join(oq_team **team, oq_error *err) {
    *team = NULL;
    oq_status status = launched_ranks() > 1 ? join(team, err) : OQ_OK;
    if (status != OQ_OK)
        oq_set_message(err, "%s. To let each process work alone, set OMNIQ_MPI=0", err->message);
    return status;
}

void oq_team_leave(oq_team *team) {
    if (team)
        team->mpi->leave();
    free(team);
}

bool oq_team_leads(const oq_team *team) {
    return oq_rank(team) == 0;
}

oq_share oq_share_of(size_t count, size_t rank, size_t ranks) {
    return (oq_share){count / ranks * rank + smaller(rank, count % ranks), count / ranks + (rank < count % ranks)};
}

static void learn_of_failure(oq_team *team, oq_status own, const oq_error *err) {
    int first = team->mpi->minimum(own == OQ_OK ? team->place.ranks : team->place.rank);
    if (first == team->place.ranks)
        return;
    if (first == team->place.rank) {
        team->failure = own;
        team->reason = *err;
    }
    team->mpi->broadcast(&team->failure, sizeof team->failure, first);
    team->mpi->broadcast(&team->reason, sizeof team->reason, first);
    if (first)
        oq_add_context(&team->reason, "rank %d", first);
}

oq_status oq_ranks_agree(oq_team *team, oq_status own, oq_error *err) {
    if (!team)
        return own;
    if (team->failure == OQ_OK)
        learn_of_failure(team, own, err);
    if (team->failure == OQ_OK)
        return own;
    *err = team->reason;
    return team->failure;
}

oq_status oq_ranks_finish(oq_team *team, oq_status own, oq_error *err) {
    oq_status status = oq_ranks_agree(team, own, err);
    if (team) {
        team->failure = OQ_OK;
        team->is_linked = false;
    }
    return status;
}

oq_status oq_sum_over_ranks(oq_team *team, double *values, size_t count, oq_error *err) {
    size_t ranks = oq_ranks(team), most = OQ_RANKS_BUFFER_BYTES / sizeof *values / ranks;
    for (size_t done = 0, piece; team && done < count; done += piece) {
        double *all = team->received;
        piece = smaller(most, count - done);
        OQ_TRY(oq_ranks_agree(team, OQ_OK, err));
        memcpy(all + oq_rank(team) * piece, values + done, piece * sizeof *values);
        team->mpi->gather_everywhere(all, piece * sizeof *values);
        for (size_t i = piece; i < ranks * piece; i++)
            all[i % piece] += all[i];
        memcpy(values + done, all, piece * sizeof *values);
    }
    return OQ_OK;
}

oq_status oq_broadcast(oq_team *team, size_t from, void *data, size_t bytes, oq_error *err) {
    OQ_TRY(oq_ranks_agree(team, OQ_OK, err));
    if (team)
        team->mpi->broadcast(data, bytes, (int)from);
    return OQ_OK;
}

static oq_status pass_text(oq_team *team, size_t from, bool has_value, char **text, oq_error *err) {
    size_t size = *text ? strlen(*text) + 1 : 0;
    if (has_value && !*text)
        return OQ_NO_MEMORY(err);
    OQ_TRY(oq_broadcast(team, from, &size, sizeof size, err));
    if (!size)
        return OQ_OK;
    if (!*text)
        *text = malloc(size);
    return *text ? oq_broadcast(team, from, *text, size, err) : OQ_NO_MEMORY(err);
}

oq_status oq_broadcast_json(oq_team *team, size_t from, json_t **value, oq_error *err) {
    if (!team)
        return OQ_OK;
    bool sends = oq_rank(team) == from;
    char *text = sends && *value ? json_dumps(*value, JSON_ENCODE_ANY) : NULL;
    oq_status status = pass_text(team, from, sends && *value, &text, err);
    if (status == OQ_OK && !sends) {
        json_decref(*value);
        *value = text ? json_loads(text, JSON_DECODE_ANY, NULL) : NULL;
        status = text && !*value ? OQ_NO_MEMORY(err) : OQ_OK;
    }
    free(text);
    return status;
}
