/* A GPU's layout of a model that is only run, in host memory. */
#include "experiments/model/parameters.h"
#include "tests/expect.h"

static void a_lean_model_keeps_floats_only_where_kernels_read_them(void **state)
{
    (void)state;
    moe_model_config config = {.layers = 2,
                               .width = 16,
                               .context = 4,
                               .vocab = 9,
                               .heads = 2,
                               .experts = 3,
                               .expert_width = 8,
                               .top_k = 1,
                               .qk_norm = MOE_QK_NORM_HEAD};
    moe_parameters table;
    moe_device *device = NULL;
    moe_arena arena = {0};
    EXPECT_OK(moe_model_config_complete(&config));
    EXPECT_OK(moe_parameters_create(&table, &config, 1, 0));
    moe_parameters_make_lean(&table, sizeof(uint16_t));
    moe_parameters_lay_out(&table, &arena, sizeof(uint16_t), false);
    assert_true(arena.used_bytes < 3 * table.count);
    EXPECT_OK(moe_device_open(MOE_DEVICE_CPU, 0, &device));
    EXPECT_OK(moe_device_allocate(device, arena.used_bytes, (void **)&arena.base));
    arena.used_bytes = 0;
    moe_parameters_lay_out(&table, &arena, sizeof(uint16_t), false);

    for (const moe_tensor *tensor = table.tensors; tensor < table.tensors + table.tensor_count; tensor++) {
        float values[] = {1.00390625F, -2.01171875F}; /* a tie, and three quarters of bf16's step */
        const size_t offset = tensor->offset + moe_tensor_count(tensor) - 2;
        EXPECT_OK(moe_parameters_store(&table, device, offset, values, 2));
        if (strstr(tensor->name, "norm") || tensor == table.embedding)
            assert_memory_equal(table.weights + offset, ((float[]){1.00390625F, -2.01171875F}), 8);
        else
            assert_memory_equal((uint16_t *)table.operands + offset, ((uint16_t[]){0x3f80, 0xc001}), 4);
    }
    moe_device_free(device, arena.base);
    moe_device_close(device);
    moe_parameters_destroy(&table);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_lean_model_keeps_floats_only_where_kernels_read_them)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
