#include "lib/rewrite/regrid.h"

#include <stdlib.h>

static oq_group_grid as_stored(const oq_grid *grid, oq_group_grid fit, double *largest_rounding) {
    oq_group_grid stored = {oq_round_to(grid->step_type, fit.step), fit.zero};
    if (grid->kind == OQ_OFFSET_GRID && stored.step != 0)
        stored.zero = oq_round_to(grid->step_type, fit.zero * fit.step) / stored.step;
    for (int end = 0; end < 2 && fit.step != 0; end++) {
        double code = end ? oq_grid_top(grid) : 0,
               moved = fabs((code - stored.zero) * stored.step / fit.step - (code - fit.zero));
        *largest_rounding = fmax(*largest_rounding, moved > 1e-4 ? moved : 0); /* less is the noise of float */
    }
    return stored;
}

/* The target's groups may be parts of the source's. */
static void regrid(const oq_layer *from, const oq_group_grid *given, const oq_layer *to, oq_group_grid *grids,
                   double *largest_rounding) {
    size_t groups = oq_layer_groups(to), size = oq_layer_grid(to).group_size,
           given_size = oq_layer_grid(from).group_size;
    for (size_t i = 0; i < to->rows * groups; i++)
        grids[i] = as_stored(&to->grid, given[i / groups * oq_layer_groups(from) + i % groups * size / given_size],
                             largest_rounding);
}

oq_status oq_rewrite_layer(oq_export *export, const oq_layer *layer, double *largest_rounding, oq_error *err) {
    oq_packed packed;
    OQ_TRY(oq_inspect_layer(export->source, layer, &packed, err));
    uint8_t *codes = calloc(layer->rows, layer->columns);
    oq_group_grid *given = calloc(layer->rows * oq_layer_groups(&packed.layer), sizeof *given);
    oq_group_grid *grids = calloc(layer->rows * oq_layer_groups(layer), sizeof *grids);
    oq_status status = codes && given && grids ? OQ_OK : OQ_NO_MEMORY(err);
    if (status == OQ_OK) {
        oq_unpack_layer(export->source, &packed, codes, given);
        regrid(&packed.layer, given, layer, grids, largest_rounding);
        status = oq_export_linear(export, &(oq_quantized){.layer = layer, .codes = codes, .grids = grids}, err);
    }
    free(codes);
    free(given);
    free(grids);
    return status;
}
