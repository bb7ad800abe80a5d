#include "runtime/durable.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

moe_status moe_draft_path(const char *path, char draft[PATH_MAX])
{
    if (snprintf(draft, PATH_MAX, "%s" MOE_DRAFT_SUFFIX, path) >= PATH_MAX)
        return MOE_REFUSE("the path %.60s... is too long; choose a shorter one", path);
    return MOE_OK;
}

moe_status moe_sync_path(const char *path)
{
    int file = open(path, O_RDONLY | O_CLOEXEC);
    if (file < 0)
        return MOE_FAIL("cannot open %s to sync it: %s", path, strerror(errno));
    int error = fsync(file) == 0 ? 0 : errno;
    close(file);
    if (error != 0 && error != EINVAL) /* some file systems cannot sync a folder */
        return MOE_FAIL("cannot write %s to the disk: %s", path, strerror(error));
    return MOE_OK;
}

moe_status moe_publish_draft(const char *path)
{
    char draft[PATH_MAX];
    MOE_TRY(moe_draft_path(path, draft));
    MOE_TRY(moe_sync_path(draft));
    if (rename(draft, path) != 0)
        return MOE_FAIL("cannot rename %s to %s: %s", draft, path, strerror(errno));
    return moe_sync_path(dirname(draft));
}

moe_status moe_replace_text(const char *path, const char *text)
{
    char draft[PATH_MAX];
    MOE_TRY(moe_draft_path(path, draft));
    FILE *file = fopen(draft, "we");
    if (!file)
        return MOE_FAIL("cannot write %s: %s", path, strerror(errno));
    bool is_written = fputs(text, file) >= 0;
    if (fclose(file) == 0 && is_written)
        return moe_publish_draft(path);
    moe_set_error("cannot write %s: %s", path, strerror(errno));
    unlink(draft);
    return MOE_FAILED;
}
