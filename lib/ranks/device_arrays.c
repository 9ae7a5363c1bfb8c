/* Sums and copies of device memory across ranks: between linked GPUs, or by way of the host. */
#include "kernels/sizes.h"
#include "lib/ranks/ranks.h"

/* Gives every rank the reason of the first that could not go on, without failing the job. */
static bool all_can(oq_team *team, oq_status own, oq_error *reason) {
    int first = team->mpi->minimum(own == OQ_OK ? team->place.ranks : team->place.rank);
    if (first < team->place.ranks)
        team->mpi->broadcast(reason, sizeof *reason, first);
    return first == team->place.ranks;
}

oq_status oq_ranks_link(oq_team *team, oq_device *device, oq_error *reason, oq_error *err) {
    oq_link_id id;
    OQ_TRY(oq_ranks_agree(team, OQ_OK, err));
    if (!team || !team->mpi->minimum(!device->is_host) ||
        !all_can(team, device->ops->make_link_id(device, oq_team_leads(team) ? &id : NULL, reason), reason))
        return OQ_OK;
    team->mpi->broadcast(&id, sizeof id, 0);
    team->is_linked =
        all_can(team, device->ops->link(device, &id, team->place.rank, team->place.ranks, reason), reason);
    return OQ_OK;
}

/* The other cards would wait forever for one that has failed, so each is asked first. */
static oq_status meet(oq_team *team, oq_device *device, oq_error *err) {
    return oq_ranks_agree(team, device->ops->sync(device, err), err);
}

static void combine_pieces(oq_combination how, const float *pieces, size_t ranks, size_t piece,
                           float *restrict result) {
    memcpy(result, pieces, piece * sizeof *result);
    for (const float *next = pieces + piece; next < pieces + ranks * piece; next += piece)
        for (size_t i = 0; i < piece; i++)
            result[i] = how == OQ_SUM ? result[i] + next[i] : result[i] > next[i] ? result[i] : next[i];
}

/* Each rank combines one piece of everybody's array, so each element is computed once, and all get the same bits. */
oq_status oq_all_reduce(oq_team *team, oq_device *device, oq_combination how, float *values, size_t count,
                        oq_error *err) {
    if (team && team->is_linked && count) {
        OQ_TRY(meet(team, device, err));
        device->ops->all_reduce(device, how, values, count);
        return OQ_OK;
    }
    size_t ranks = oq_ranks(team), most = OQ_RANKS_BUFFER_BYTES / sizeof *values / ranks * ranks;
    for (size_t done = 0, part; team && done < count; done += part) {
        part = smaller(most, count - done);
        size_t piece = (part + ranks - 1) / ranks;
        float *own = team->sent;
        memset(own + part, 0, (piece * ranks - part) * sizeof *own);
        OQ_TRY(oq_ranks_agree(team, device->ops->download(device, own, values + done, part * sizeof *own, err), err));
        team->mpi->trade_pieces(own, team->received, piece * sizeof *own);
        combine_pieces(how, team->received, ranks, piece, own + oq_rank(team) * piece);
        team->mpi->gather_everywhere(own, piece * sizeof *own);
        device->ops->upload(device, values + done, own, part * sizeof *own);
    }
    return OQ_OK;
}

oq_status oq_broadcast_from_device(oq_team *team, oq_device *device, size_t from, void *data, size_t bytes,
                                   oq_error *err) {
    if (team && team->is_linked && bytes) {
        OQ_TRY(meet(team, device, err));
        device->ops->broadcast(device, (int)from, data, bytes);
        return OQ_OK;
    }
    for (size_t done = 0, part; team && done < bytes; done += part) {
        part = smaller(OQ_RANKS_BUFFER_BYTES, bytes - done);
        if (oq_rank(team) == from)
            OQ_TRY(device->ops->download(device, team->sent, (char *)data + done, part, err));
        OQ_TRY(oq_broadcast(team, from, team->sent, part, err));
        if (oq_rank(team) != from)
            device->ops->upload(device, (char *)data + done, team->sent, part);
    }
    return OQ_OK;
}
