#include "experiments/training/checkpoint.h"

#include "experiments/training/run_folder.h"
#include "experiments/training/tensor_stream.h"
#include "kernels/gates/table.h"

#include <stdlib.h>
#include <string.h>

struct moe_checkpoint {
    moe_world *world;
    moe_hdf5_file *file; /* on rank 0 */
    char *options;
    struct {
        moe_model_config config;
        moe_run_state state;
        size_t options_bytes;
    } header;
};

typedef enum { INTEGER, REAL, FLAG } field_kind;

#define FIELD(field, kind) #field, kind, offsetof(moe_model_config, field)
static const struct {
    const char *name;
    field_kind kind;
    size_t offset;
} fields[] = {
    {FIELD(layers, INTEGER)},    {FIELD(width, INTEGER)},     {FIELD(context, INTEGER)},
    {FIELD(vocab, INTEGER)},     {FIELD(heads, INTEGER)},     {FIELD(kv_heads, INTEGER)},
    {FIELD(head_size, INTEGER)}, {FIELD(experts, INTEGER)},   {FIELD(expert_width, INTEGER)},
    {FIELD(top_k, INTEGER)},     {FIELD(renormalise, FLAG)},  {FIELD(tied_embeddings, FLAG)},
    {FIELD(rotary_base, REAL)},  {FIELD(norm_epsilon, REAL)}, {FIELD(qk_norm, INTEGER)},
};
enum {
    FIELDS = sizeof fields / sizeof *fields,
    REQUIRED_FIELDS = 14, /* older files lack the rest, which are then 0 */
};

static double value_of(const moe_model_config *config, int field)
{
    const void *place = (const char *)config + fields[field].offset;
    if (fields[field].kind == REAL)
        return *(const float *)place;
    return fields[field].kind == FLAG ? *(const bool *)place : *(const int *)place;
}

/* The gate goes by name, as its row may move. */
static moe_status write_routing(moe_hdf5_file *file, const moe_model_config *config)
{
    const moe_routing_policy *routing = &config->routing;
    MOE_TRY(moe_hdf5_set_text(file, "/model", "router", moe_gate_name(routing->gate)));
    MOE_TRY(moe_hdf5_set_number(file, "/model", "bias_rate", MOE_HDF5_FLOAT64, &routing->bias_rate));
    MOE_TRY(
        moe_hdf5_set_number(file, "/model", "capacity_factor", MOE_HDF5_FLOAT64, &routing->capacity_factor));
    return moe_hdf5_set_number(file, "/model", "shared_experts", MOE_HDF5_INT32, &config->shared_experts);
}

/* A checkpoint that names no router is of a dropless softmax model with no shared experts. */
static moe_status read_routing(moe_hdf5_file *file, moe_model_config *config)
{
    moe_routing_policy *routing = &config->routing;
    bool is_named = false;
    MOE_TRY(moe_hdf5_has_attribute(file, "/model", "router", &is_named));
    if (!is_named)
        return MOE_OK;
    char *name = NULL;
    MOE_TRY(moe_hdf5_get_text(file, "/model", "router", &name));
    routing->gate = moe_routing_find_gate(name);
    const moe_status status = routing->gate >= 0
                                  ? MOE_OK
                                  : MOE_REFUSE("the checkpoint's router is '%s', but this build has only %s; "
                                               "use the build that trained it",
                                               name, MOE_GATE_WORDS);
    free(name);
    MOE_TRY(status);
    MOE_TRY(moe_hdf5_get_number(file, "/model", "bias_rate", MOE_HDF5_FLOAT64, &routing->bias_rate));
    MOE_TRY(
        moe_hdf5_get_number(file, "/model", "capacity_factor", MOE_HDF5_FLOAT64, &routing->capacity_factor));
    return moe_hdf5_get_number(file, "/model", "shared_experts", MOE_HDF5_INT32, &config->shared_experts);
}

static moe_status write_config(moe_hdf5_file *file, const moe_model_config *config)
{
    for (int field = 0; field < FIELDS; field++) {
        const bool is_real = fields[field].kind == REAL;
        const float real = (float)value_of(config, field);
        const int32_t integer = is_real ? 0 : (int32_t)value_of(config, field);
        MOE_TRY(moe_hdf5_set_number(file, "/model", fields[field].name,
                                    is_real ? MOE_HDF5_FLOAT32 : MOE_HDF5_INT32,
                                    is_real ? (const void *)&real : &integer));
    }
    return MOE_OK;
}

static moe_status read_config(moe_hdf5_file *file, moe_model_config *config)
{
    for (int field = 0; field < FIELDS; field++) {
        const field_kind kind = fields[field].kind;
        void *place = (char *)config + fields[field].offset;
        int32_t flag = 0;
        bool is_stored = field < REQUIRED_FIELDS;
        if (!is_stored)
            MOE_TRY(moe_hdf5_has_attribute(file, "/model", fields[field].name, &is_stored));
        if (is_stored)
            MOE_TRY(moe_hdf5_get_number(file, "/model", fields[field].name,
                                        kind == REAL ? MOE_HDF5_FLOAT32 : MOE_HDF5_INT32,
                                        kind == FLAG ? &flag : place));
        if (kind == FLAG)
            *(bool *)place = flag != 0;
    }
    if (moe_model_config_check(config) != MOE_OK)
        return MOE_REFUSE("the checkpoint describes an impossible model: %s", moe_error_message());
    return MOE_OK;
}

moe_status moe_checkpoint_check_config(const moe_checkpoint *checkpoint, const moe_model_config *config)
{
    for (int field = 0; field < FIELDS; field++) {
        const double stored = value_of(&checkpoint->header.config, field), wanted = value_of(config, field);
        if (stored != wanted)
            return MOE_REFUSE("the checkpoint's model has %s %.9g, not %.9g; keep that, or start a new run",
                              fields[field].name, stored, wanted);
    }
    return MOE_OK;
}

static moe_status begin_file(const char *path, moe_model *model, const moe_run_state *state,
                             moe_hdf5_file **file)
{
    MOE_TRY(moe_checkpoint_file_create(path, state, file));
    MOE_TRY(write_routing(*file, &moe_model_options_of(model)->config));
    return write_config(*file, &moe_model_options_of(model)->config);
}

moe_status moe_checkpoint_save(const char *path, moe_model *model, const moe_run_state *state)
{
    moe_world *world = moe_model_rank(model)->world;
    moe_hdf5_file *file = NULL;
    moe_status status =
        moe_world_agree(world, world->rank == 0 ? begin_file(path, model, state, &file) : MOE_OK);
    if (status == MOE_OK)
        status = moe_tensors_save(model, file);
    if (status == MOE_OK)
        status = moe_world_agree(world, file ? moe_hdf5_publish(file) : MOE_OK);
    return moe_hdf5_close(file, status);
}

static moe_status read_header(moe_checkpoint *checkpoint, const char *run)
{
    char path[PATH_MAX];
    MOE_TRY(moe_find_checkpoint(run, path));
    MOE_TRY(
        moe_checkpoint_file_open(path, &checkpoint->header.state, &checkpoint->options, &checkpoint->file));
    checkpoint->header.options_bytes = strlen(checkpoint->options) + 1;
    MOE_TRY(moe_checkpoint_advise(read_routing(checkpoint->file, &checkpoint->header.config)));
    return moe_checkpoint_advise(read_config(checkpoint->file, &checkpoint->header.config));
}

static moe_status share_header(moe_checkpoint *checkpoint)
{
    moe_world *world = checkpoint->world;
    MOE_TRY(moe_world_broadcast(world, MOE_TEAM_ALL, 0, &checkpoint->header, sizeof checkpoint->header));
    if (world->rank != 0)
        checkpoint->options = malloc(checkpoint->header.options_bytes);
    checkpoint->header.state.options = checkpoint->options;
    MOE_TRY(moe_world_agree(world, checkpoint->options ? MOE_OK : MOE_FAIL("out of host memory")));
    return moe_world_broadcast(world, MOE_TEAM_ALL, 0, checkpoint->options, checkpoint->header.options_bytes);
}

moe_status moe_checkpoint_open(moe_world *world, const char *run, moe_checkpoint **checkpoint)
{
    moe_checkpoint *opened = calloc(1, sizeof *opened);
    moe_status status = opened ? MOE_OK : MOE_FAIL("out of host memory");
    if (opened && world->rank == 0)
        status = read_header(opened, run);
    status = moe_world_agree(world, status);
    if (opened && status == MOE_OK) {
        opened->world = world;
        status = share_header(opened);
    }
    if (status != MOE_OK) {
        moe_checkpoint_close(opened);
        opened = NULL;
    }
    *checkpoint = opened;
    return status;
}

moe_status moe_checkpoint_load(moe_checkpoint *checkpoint, moe_model *model)
{
    MOE_TRY(moe_checkpoint_advise(moe_tensors_load(model, checkpoint->file)));
    return moe_world_agree(checkpoint->world, moe_parameters_refresh(moe_model_parameters(model),
                                                                     moe_model_rank(model)->backend));
}

moe_status moe_checkpoint_load_weights(moe_checkpoint *checkpoint, moe_model *model)
{
    MOE_TRY(moe_checkpoint_advise(moe_tensors_load_weights(model, checkpoint->file)));
    return moe_world_agree(checkpoint->world, moe_parameters_refresh(moe_model_parameters(model),
                                                                     moe_model_rank(model)->backend));
}

moe_status moe_checkpoint_read_piece(moe_checkpoint *checkpoint, const moe_tensor *tensor, moe_piece piece,
                                     float *values)
{
    const moe_stored_tensor stored = {
        .name = tensor->name, .experts = tensor->experts, .rows = tensor->rows, .columns = tensor->columns};
    moe_hdf5_dataset dataset = {0};
    moe_status status = moe_stored_tensor_open(checkpoint->file, &stored, &dataset);
    if (status == MOE_OK)
        status = moe_piece_read(&dataset, piece, values);
    return moe_checkpoint_advise(moe_hdf5_close_dataset(&dataset, status));
}

const moe_model_config *moe_checkpoint_config(const moe_checkpoint *checkpoint)
{
    return &checkpoint->header.config;
}

const moe_run_state *moe_checkpoint_state(const moe_checkpoint *checkpoint)
{
    return &checkpoint->header.state;
}

void moe_checkpoint_close(moe_checkpoint *checkpoint)
{
    if (!checkpoint)
        return;
    moe_hdf5_close(checkpoint->file, MOE_FAILED); /* so that it sets no message */
    free(checkpoint->options);
    free(checkpoint);
}
