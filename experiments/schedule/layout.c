#include "experiments/schedule/layout.h"

#include <sys/param.h>

/* Where share `index` starts, when `count` things are split into `shares`; the first get the spares. */
static int share_start(int count, int index, int shares)
{
    return count / shares * index + MIN(index, count % shares);
}

moe_layout moe_layout_of(moe_mesh mesh, int layers)
{
    moe_layout layout = {.mesh = mesh, .in_flight = 1};
    for (int stage = 0; stage <= mesh.stages; stage++)
        layout.first_layers[stage] = share_start(layers, stage, mesh.stages);
    return layout;
}

moe_stage moe_layout_stage(const moe_layout *layout, int stage)
{
    return (moe_stage){.first_layer = layout->first_layers[stage],
                       .end_layer = layout->first_layers[stage + 1],
                       .is_first = stage == 0,
                       .is_last = stage == layout->mesh.stages - 1};
}

int moe_count_micro_batches(const moe_layout *layout, int batch, int sequences)
{
    return (batch - 1) / sequences / moe_mesh_stage_ranks(&layout->mesh) + 1;
}

moe_sequences moe_micro_batch_sequences(const moe_layout *layout, int batch, int sequences, int micro_batch,
                                        int rank)
{
    const int ranks = moe_mesh_stage_ranks(&layout->mesh);
    const int index = moe_mesh_team_index(&layout->mesh, rank, MOE_TEAM_STAGE);
    const int earlier = micro_batch * sequences * ranks, of_all = MIN(sequences * ranks, batch - earlier);
    const int begin = share_start(of_all, index, ranks);
    return (moe_sequences){earlier + begin, share_start(of_all, index + 1, ranks) - begin, of_all};
}
