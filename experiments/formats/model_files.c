#include "experiments/formats/model_files.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { LARGEST_SMALL_FILE_BYTES = 1 << 28 };

static const char LFS_POINTER[] = "version https://git-lfs";

moe_status moe_join_path(const char *folder, const char *name, char path[PATH_MAX])
{
    const bool has_slash = folder[0] && folder[strlen(folder) - 1] == '/';
    if (snprintf(path, PATH_MAX, "%s%s%s", folder, has_slash ? "" : "/", name) >= PATH_MAX)
        return MOE_REFUSE("the path %.60s... is too long; choose a shorter one", path);
    return MOE_OK;
}

/* A link that leads nowhere counts, so that opening it says what is wrong. */
bool moe_folder_holds(const char *folder, const char *name)
{
    char path[PATH_MAX];
    struct stat facts;
    return moe_join_path(folder, name, path) == MOE_OK && lstat(path, &facts) == 0;
}

static moe_status check_file(int file, const char *path, int64_t *bytes)
{
    struct stat facts;
    char start[sizeof LFS_POINTER] = "";
    if (fstat(file, &facts) != 0 || !S_ISREG(facts.st_mode))
        return MOE_REFUSE("%s is not a file; download the model again", path);
    *bytes = facts.st_size;
    if (pread(file, start, sizeof start - 1, 0) > 0 && strcmp(start, LFS_POINTER) == 0)
        return MOE_REFUSE("%s is a Git LFS pointer, not the file itself; run 'git lfs pull' in its folder",
                          path);
    return MOE_OK;
}

moe_status moe_model_file_open(const char *path, int *file, int64_t *bytes)
{
    *file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK); /* a pipe would wait for a writer */
    if (*file < 0)
        return MOE_REFUSE("cannot open %s: %s%s", path, strerror(errno),
                          errno == ENOENT ? "; download the whole model" : "");
    const moe_status status = check_file(*file, path, bytes);
    if (status != MOE_OK) {
        close(*file);
        *file = -1;
    }
    return status;
}

moe_status moe_model_file_open_small(const char *path, int *file, int64_t *bytes)
{
    MOE_TRY(moe_model_file_open(path, file, bytes));
    if (*bytes <= LARGEST_SMALL_FILE_BYTES)
        return MOE_OK;
    close(*file);
    *file = -1;
    return MOE_REFUSE("%s is far larger than any file of its kind; download it again", path);
}

moe_status moe_model_file_read(int file, const char *path, int64_t first_byte, void *data, size_t bytes)
{
    for (size_t done = 0; done < bytes;) {
        const ssize_t got = pread(file, (char *)data + done, bytes - done, first_byte + (int64_t)done);
        if (got == 0)
            return MOE_REFUSE("%s is cut short; download it again", path);
        if (got < 0 && errno != EINTR)
            return MOE_REFUSE("cannot read %s: %s", path, strerror(errno));
        done += got > 0 ? got : 0;
    }
    return MOE_OK;
}

static size_t read_some(void *data, size_t bytes, void *file)
{
    return (size_t)read(*(int *)file, data, bytes);
}

moe_status moe_model_file_json(const char *folder, const char *name, json_t **object)
{
    char path[PATH_MAX];
    int file = -1;
    int64_t bytes = 0;
    json_error_t error;
    *object = NULL;
    MOE_TRY(moe_join_path(folder, name, path));
    MOE_TRY(moe_model_file_open_small(path, &file, &bytes));
    *object = json_load_callback(read_some, &file, JSON_REJECT_DUPLICATES, &error);
    close(file);
    if (!*object)
        return MOE_REFUSE("%s:%d: this is not JSON (%s); mend it, or download it again", path, error.line,
                          error.text);
    return json_is_object(*object) ? MOE_OK : MOE_REFUSE("%s is not a JSON object; download it again", path);
}
