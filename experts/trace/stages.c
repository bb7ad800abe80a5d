#include "experts/trace/stages.h"

#include <stdio.h>
#include <stdlib.h>

static void print_list(FILE *stream, const char *name, const int32_t *values, int count)
{
    fputs(name, stream);
    for (int index = 0; index < count; index++)
        fprintf(stream, "%c%d", index == 0 ? ' ' : ',', values[index]);
}

/* A stretch keeps these words, since its config may say auto. */
static moe_status write_words(moe_hdf5_file *file, const moe_trace_stages *stages, const int32_t *order)
{
    char *text = NULL;
    size_t length = 0;
    FILE *stream = open_memstream(&text, &length);
    if (!stream)
        return MOE_FAIL("out of host memory for the trace");
    fprintf(stream, "--stages %d --expert-ranks %d --micro-batch %d --in-flight %d --slack %d",
            stages->mesh.stages, stages->mesh.expert_ranks, stages->micro_batch, stages->in_flight,
            stages->slack);
    print_list(stream, " --stage-layers", stages->stage_layers, stages->mesh.stages);
    print_list(stream, " --rank-order", order, stages->mesh.ranks);
    const moe_status status = fclose(stream) == 0 ? moe_hdf5_set_text(file, "/", "layout", text)
                                                  : MOE_FAIL("out of host memory for the trace");
    free(text);
    return status;
}

moe_status moe_trace_stages_write(moe_hdf5_file *file, const moe_trace_stages *stages)
{
    const moe_mesh *mesh = &stages->mesh;
    if (mesh->stages == 0)
        return MOE_OK;
    int32_t order[MOE_MAX_RANKS], rank_stages[MOE_MAX_RANKS];
    bool is_plain = mesh->stages == 1 && stages->in_flight == 1;
    for (int rank = 0; rank < mesh->ranks; rank++) {
        order[rank] = mesh->order[rank];
        rank_stages[rank] = moe_mesh_team_index(mesh, rank, MOE_TEAM_PIPELINE);
        is_plain = is_plain && order[rank] == rank;
    }
    MOE_TRY(moe_hdf5_set_number(file, "/", "stages", MOE_HDF5_INT32, &mesh->stages));
    MOE_TRY(moe_hdf5_set_list(file, "/", "stage_layers", MOE_HDF5_INT32, stages->stage_layers, mesh->stages));
    MOE_TRY(moe_hdf5_set_list(file, "/", "rank_order", MOE_HDF5_INT32, order, mesh->ranks));
    MOE_TRY(moe_hdf5_set_list(file, "/", "rank_stages", MOE_HDF5_INT32, rank_stages, mesh->ranks));
    MOE_TRY(moe_hdf5_set_number(file, "/", "in_flight", MOE_HDF5_INT32, &stages->in_flight));
    MOE_TRY(moe_hdf5_set_number(file, "/", "slack", MOE_HDF5_INT32, &stages->slack));
    MOE_TRY(moe_hdf5_set_number(file, "/", "micro_batch", MOE_HDF5_INT32, &stages->micro_batch));
    return is_plain ? MOE_OK : write_words(file, stages, order);
}

moe_status moe_trace_stages_read(moe_hdf5_file *file, moe_trace_stages *stages)
{
    *stages = (moe_trace_stages){0};
    moe_mesh *mesh = &stages->mesh;
    bool exists = false;
    MOE_TRY(moe_hdf5_has_attribute(file, "/", "stages", &exists));
    if (!exists)
        return MOE_OK;
    int32_t order[MOE_MAX_RANKS];
    MOE_TRY(moe_hdf5_get_list(file, "/", "stage_layers", MOE_HDF5_INT32, stages->stage_layers, MOE_MAX_RANKS,
                              &mesh->stages));
    MOE_TRY(moe_hdf5_get_list(file, "/", "rank_order", MOE_HDF5_INT32, order, MOE_MAX_RANKS, &mesh->ranks));
    for (int index = 0; index < mesh->ranks; index++)
        mesh->order[index] = (uint8_t)order[index];
    MOE_TRY(moe_hdf5_get_number(file, "/", "expert_ranks", MOE_HDF5_INT32, &mesh->expert_ranks));
    MOE_TRY(moe_hdf5_get_number(file, "/", "in_flight", MOE_HDF5_INT32, &stages->in_flight));
    MOE_TRY(moe_hdf5_get_number(file, "/", "slack", MOE_HDF5_INT32, &stages->slack));
    return moe_hdf5_get_number(file, "/", "micro_batch", MOE_HDF5_INT32, &stages->micro_batch);
}
