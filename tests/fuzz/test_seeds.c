/* Replays the fuzzer's seeds, from the project's root. Only those named good-* are accepted. */
#include "tests/fuzz/targets.h"

#include <glob.h>
#include <limits.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include <cmocka.h>

static void replay(const fuzz_target *target, const char *path)
{
    static char bytes[1 << 14];
    FILE *file = fopen(path, "rbe");
    assert_non_null(file);
    const fuzz_input input = {bytes, fread(bytes, 1, sizeof bytes, file)};
    assert_int_equal(fclose(file), 0);
    const moe_status status = fuzz_run(target, input);
    if ((status == MOE_OK) != (strstr(path, "/good-") != NULL))
        fail_msg("%s: %s", path, status == MOE_OK ? "accepted" : moe_error_message());
}

static void every_seed_is_accepted_or_refused_as_its_name_says(void **state)
{
    (void)state;
    for (const fuzz_target *target = fuzz_targets; target < fuzz_targets + fuzz_target_count; target++) {
        char pattern[PATH_MAX];
        glob_t seeds;
        snprintf(pattern, sizeof pattern, "tests/fuzz/seeds/%s/*", target->name);
        assert_int_equal(glob(pattern, 0, NULL, &seeds), 0);
        for (size_t i = 0; i < seeds.gl_pathc; i++)
            replay(target, seeds.gl_pathv[i]);
        globfree(&seeds);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(every_seed_is_accepted_or_refused_as_its_name_says)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
