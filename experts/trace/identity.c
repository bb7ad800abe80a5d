#include "experts/trace/identity.h"

#include "runtime/ranks/world.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define GROUP "/stretches"

const char *const moe_input_keys[MOE_INPUTS] = {[MOE_INPUT_DATA] = "data_fingerprint",
                                                [MOE_INPUT_HELD_OUT] = "held_out_fingerprint",
                                                [MOE_INPUT_TOKENIZER] = "tokenizer_fingerprint",
                                                [MOE_INPUT_INIT] = "init_fingerprint"};

static moe_status print_attribute(moe_hdf5_file *file, const char *name, FILE *stream)
{
    bool exists = false;
    char *text = NULL;
    MOE_TRY(moe_hdf5_has_attribute(file, "/", name, &exists));
    if (exists) {
        MOE_TRY(moe_hdf5_get_text(file, "/", name, &text));
        fprintf(stream, "; %s %s", name, text);
    }
    free(text);
    return MOE_OK;
}

static moe_status print_machine(moe_hdf5_file *file, FILE *stream)
{
    char names[MOE_MAX_RANKS][MOE_HDF5_NAME_BYTES];
    int ranks = 0;
    MOE_TRY(moe_hdf5_get_list(file, "/", "device_names", MOE_HDF5_NAME, names, MOE_MAX_RANKS, &ranks));
    for (int rank = 0; rank < ranks; rank++)
        fprintf(stream, "%s%.*s", rank > 0 ? ", " : "", MOE_HDF5_NAME_BYTES, names[rank]);
    MOE_TRY(print_attribute(file, "transport", stream));
    MOE_TRY(print_attribute(file, "path", stream));
    return print_attribute(file, "layout", stream);
}

static moe_status read_root(moe_hdf5_file *file, moe_trace_stretch *stretch)
{
    MOE_TRY(moe_hdf5_get_text(file, "/", "config", &stretch->config));
    size_t length = 0;
    FILE *stream = open_memstream(&stretch->machine, &length);
    if (!stream)
        return MOE_FAIL("out of host memory for the trace");
    const moe_status status = print_machine(file, stream);
    return fclose(stream) == 0 ? status : MOE_FAIL("out of host memory for the trace");
}

typedef struct {
    char text[32];
} attribute_name;

static attribute_name numbered(const char *stem, int index)
{
    attribute_name name;
    snprintf(name.text, sizeof name.text, "%s_%d", stem, index);
    return name;
}

static moe_status read_stretch(moe_hdf5_file *file, int index, moe_trace_stretch *stretch)
{
    MOE_TRY(moe_hdf5_get_number(file, GROUP, numbered("first_step", index).text, MOE_HDF5_INT64,
                                &stretch->first_step));
    MOE_TRY(moe_hdf5_get_text(file, GROUP, numbered("config", index).text, &stretch->config));
    return moe_hdf5_get_text(file, GROUP, numbered("machine", index).text, &stretch->machine);
}

static moe_status write_stretch(moe_hdf5_file *file, int index, const moe_trace_stretch *stretch)
{
    MOE_TRY(moe_hdf5_set_number(file, GROUP, numbered("first_step", index).text, MOE_HDF5_INT64,
                                &stretch->first_step));
    MOE_TRY(moe_hdf5_set_text(file, GROUP, numbered("config", index).text, stretch->config));
    return moe_hdf5_set_text(file, GROUP, numbered("machine", index).text, stretch->machine);
}

moe_status moe_trace_identity_read(moe_hdf5_file *file, int64_t known_step, moe_trace_identity *identity)
{
    for (moe_input_kind input = 0; input < MOE_INPUTS; input++)
        MOE_TRY(moe_hdf5_get_optional(file, "/", moe_input_keys[input], MOE_HDF5_UINT64,
                                      &identity->inputs.fingerprints[input]));
    int32_t listed = 0;
    MOE_TRY(moe_hdf5_get_optional(file, "/", "stretch_count", MOE_HDF5_INT32, &listed));
    for (int index = 0; index == 0 || index < listed; index++) { /* a damaged count must not size anything */
        moe_trace_stretch *stretches = realloc(identity->stretches, (index + 1) * sizeof *stretches);
        if (!stretches)
            return MOE_FAIL("out of host memory for the trace");
        identity->stretches = stretches;
        identity->stretch_count++;
        stretches[index] = (moe_trace_stretch){.first_step = known_step};
        MOE_TRY(listed > 0 ? read_stretch(file, index, &stretches[index])
                           : read_root(file, &stretches[index]));
    }
    return MOE_OK;
}

static moe_status write_stretches(moe_hdf5_file *file, const moe_trace_identity *earlier,
                                  const moe_trace_stretch *own)
{
    int32_t count = 0;
    for (; count < earlier->stretch_count && earlier->stretches[count].first_step < own->first_step; count++)
        MOE_TRY(write_stretch(file, count, &earlier->stretches[count]));
    if (count == 0 || strcmp(earlier->stretches[count - 1].config, own->config) != 0 ||
        strcmp(earlier->stretches[count - 1].machine, own->machine) != 0)
        MOE_TRY(write_stretch(file, count++, own));
    return moe_hdf5_set_number(file, "/", "stretch_count", MOE_HDF5_INT32, &count);
}

moe_status moe_trace_identity_write(moe_hdf5_file *file, const moe_run_inputs *inputs,
                                    const moe_trace_identity *earlier, int64_t first_step)
{
    for (moe_input_kind input = 0; input < MOE_INPUTS; input++)
        if (inputs->fingerprints[input] != 0)
            MOE_TRY(moe_hdf5_set_number(file, "/", moe_input_keys[input], MOE_HDF5_UINT64,
                                        &inputs->fingerprints[input]));
    moe_trace_stretch own = {.first_step = first_step};
    moe_status status = read_root(file, &own);
    if (status == MOE_OK)
        status = write_stretches(file, earlier, &own);
    free(own.config);
    free(own.machine);
    return status;
}

void moe_trace_identity_free(moe_trace_identity *identity)
{
    for (int index = 0; index < identity->stretch_count; index++) {
        free(identity->stretches[index].config);
        free(identity->stretches[index].machine);
    }
    free(identity->stretches);
    *identity = (moe_trace_identity){0};
}
