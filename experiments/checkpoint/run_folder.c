#include "experiments/checkpoint/run_folder.h"

#include "experiments/checkpoint/superseded.h"
#include "experiments/support/foreign_file.h"
#include "experts/trace/trace.h"
#include "runtime/device/device.h"
#include "runtime/durable.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

enum { LONGEST_NAME = 64 };

#define RESULTS "@(" MOE_RUN_WEIGHTS "|" MOE_RUN_RECORDS ")"

moe_status moe_run_folder_name(moe_run_folder *folder, const char *path)
{
    folder->path = path;
    folder->lock = -1;
    if (!path[0])
        return MOE_REFUSE("the name of the run's folder is empty");
    if (strlen(path) + LONGEST_NAME >= PATH_MAX)
        return MOE_REFUSE("the path %.60s... is too long; choose a shorter one", path);
    MOE_TRY(moe_join_path(path, "config.ini", folder->config));
    MOE_TRY(moe_join_path(path, "trace.h5", folder->trace));
    MOE_TRY(moe_join_path(path, "checkpoint.h5", folder->checkpoint));
    MOE_TRY(moe_join_path(path, "best.h5", folder->best));
    MOE_TRY(moe_join_path(path, "report.html", folder->report));
    return MOE_OK;
}

void moe_run_folder_name_kept(const moe_run_folder *folder, int64_t step, char path[PATH_MAX])
{
    char name[LONGEST_NAME];
    snprintf(name, sizeof name, "checkpoint-%08lld.h5", (long long)step);
    moe_join_path(folder->path, name, path);
}

moe_status moe_find_checkpoint(const char *run, char path[PATH_MAX])
{
    moe_run_folder folder;
    struct stat facts;
    MOE_TRY(moe_run_folder_name(&folder, run));
    if (stat(run, &facts) != 0)
        return MOE_REFUSE("cannot open the run %s: %s; give the folder that train's --out named", run,
                          strerror(errno));
    if (!S_ISDIR(facts.st_mode) && !S_ISREG(facts.st_mode))
        return MOE_REFUSE("%s is neither a run's folder nor a checkpoint", run);
    snprintf(path, PATH_MAX, "%s", S_ISDIR(facts.st_mode) ? folder.checkpoint : run);
    if (!moe_file_exists(path) && moe_file_exists(folder.best))
        return MOE_REFUSE("%s holds no checkpoint.h5; give %s for the weights of its best evaluation", run,
                          folder.best);
    if (!moe_file_exists(path))
        return MOE_REFUSE("%s holds no checkpoint.h5; give the folder of a run that has reached its first "
                          "checkpoint (a sweep keeps them only with --keep-checkpoints)",
                          run);
    return MOE_OK;
}

static moe_status check_results(const moe_run_folder *folder, moe_folder_use use)
{
    char name[NAME_MAX + 1];
    if (use == MOE_FOLDER_NEW && moe_folder_finds(folder->path, RESULTS, name))
        return MOE_REFUSE("%s already holds results (%s); go on with --resume, overwrite them with "
                          "--force, or choose another --out",
                          folder->path, name);
    if (use == MOE_FOLDER_RESUME)
        MOE_TRY(moe_refuse_foreign_path(folder->trace));
    if (use != MOE_FOLDER_RESUME || moe_file_exists(folder->checkpoint))
        return MOE_OK;

    /* The run will start from step 0, which is right only if it never reached a checkpoint. */
    if (moe_folder_finds(folder->path, MOE_KEPT_CHECKPOINTS, name))
        return MOE_REFUSE("%s holds %s but no checkpoint.h5; copy the checkpoint to resume from to that name",
                          folder->path, name);
    if (moe_file_exists(folder->trace) && !moe_file_exists(folder->config))
        return MOE_REFUSE("%s holds a trace, but no checkpoint or config to resume from; overwrite it with "
                          "--force, or choose another --out",
                          folder->path);
    return MOE_OK;
}

/* Gives 0 or an errno, which is EWOULDBLOCK for a live run. The library's holds no lock on its folder. */
static int try_lock(const moe_run_folder *folder, int descriptor)
{
    const int error = flock(descriptor, LOCK_EX | LOCK_NB) == 0 ? 0 : errno;
    return moe_trace_has_writer(folder->trace) ? EWOULDBLOCK : error;
}

void moe_run_folder_await(const moe_run_folder *folder, double seconds, int (*stop_signal)(void))
{
    const double deadline = moe_seconds() + seconds;
    const int probe = open(folder->path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (probe < 0)
        return;
    while (try_lock(folder, probe) == EWOULDBLOCK && moe_seconds() < deadline && stop_signal() == 0)
        nanosleep(&(struct timespec){.tv_nsec = 20000000}, NULL);
    close(probe);
}

moe_status moe_run_folder_claim(moe_run_folder *folder, moe_folder_use use)
{
    /* The lock is on the folder itself: it needs no file, and cannot go stale. */
    folder->lock = open(folder->path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (folder->lock < 0 && errno == ENOENT)
        return MOE_OK;
    if (folder->lock < 0 || access(folder->path, W_OK | X_OK) != 0)
        return MOE_REFUSE("cannot use %s as the run's folder: %s; choose another --out", folder->path,
                          strerror(errno));
    const int error = try_lock(folder, folder->lock);
    if (error == EWOULDBLOCK)
        return MOE_REFUSE("%s is in use by a live run; stop that run, or choose another --out", folder->path);
    if (error != 0)
        return MOE_REFUSE("cannot lock %s: %s; choose another --out", folder->path, strerror(error));
    return check_results(folder, use);
}

void moe_run_folder_release(moe_run_folder *folder)
{
    if (folder->lock >= 0)
        close(folder->lock);
    folder->lock = -1;
}

moe_status moe_run_folder_make(moe_run_folder *folder)
{
    MOE_TRY(moe_make_folders(folder->path, "--out"));
    return moe_run_folder_claim(folder, MOE_FOLDER_OVERWRITE);
}

moe_status moe_run_folder_remove_drafts(const moe_run_folder *folder)
{
    char name[NAME_MAX + 1];
    unlinkat(folder->lock, "report.html" MOE_DRAFT_SUFFIX, 0); /* a report is no reason to fail */
    while (moe_folder_finds(folder->path, RESULTS MOE_DRAFT_SUFFIX, name))
        if (unlinkat(folder->lock, name, 0) != 0)
            return MOE_FAIL("cannot remove %s from %s: %s", name, folder->path, strerror(errno));
    return MOE_OK;
}

moe_status moe_run_folder_begin(moe_run_folder *folder, moe_folder_use use, char superseded[PATH_MAX])
{
    superseded[0] = '\0';
    if (folder->lock < 0) {
        MOE_TRY(moe_make_folders(folder->path, "--out"));
        /* Whatever is in it by now is another command's. */
        MOE_TRY(moe_run_folder_claim(folder, MOE_FOLDER_NEW));
        return moe_check_results_folder(folder->path, MOE_RESULTS_RUN);
    }
    /* A run that resumes before its first checkpoint keeps its best.h5, and still replaces what it set aside.
     */
    const bool is_afresh = use != MOE_FOLDER_RESUME;
    if (is_afresh)
        MOE_TRY(moe_disown_superseded(folder->path));
    if (!moe_folder_finds(folder->path, is_afresh ? RESULTS : "@(" MOE_RUN_RECORDS ")", NULL))
        return MOE_OK;
    MOE_TRY(moe_make_superseded(folder->path, superseded));
    MOE_TRY(moe_supersede_run(folder->path, superseded, is_afresh));
    if (use == MOE_FOLDER_OVERWRITE) /* it can be made again from them */
        unlink(folder->report);
    return MOE_OK;
}
