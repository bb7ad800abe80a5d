/* Options to and from INI text.
 *
 * inih parses each line's form: section, comment, or name and separator. Its lines are limited to 200 bytes,
 * and it knows no quotes, so it sees only the start of a line, and the value comes from the whole line. */
#include "experiments/formats/option_table.h"
#include "experiments/formats/pasted_text.h"

#include <ctype.h>
#include <errno.h>
#include <ini.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

enum { LARGEST_CONFIG_BYTES = 1 << 24 };

static const char BLANKS[] = " \t";
static const char NO_BREAK_SPACE[] = "\xc2\xa0"; /* comes with lines copied from web pages */
static const char BYTE_ORDER_MARK[] = "\xef\xbb\xbf";

typedef struct {
    moe_options *options;
    const char *name;
    moe_source source;
    char *line, *rest; /* in a copy of the text, which is cut up as it is read */
    int line_number;
    int line_of[MOE_MAX_OPTIONS]; /* where each option was set */
    moe_status status;
} config_reader;

static char *skip_blanks(char *at)
{
    at += strspn(at, BLANKS);
    while (strncmp(at, NO_BREAK_SPACE, strlen(NO_BREAK_SPACE)) == 0)
        at += strlen(NO_BREAK_SPACE) + strspn(at + strlen(NO_BREAK_SPACE), BLANKS);
    return at;
}

static char *next_line(char *start, int room, void *context)
{
    config_reader *reader = context;
    if (!*reader->rest || reader->status != MOE_OK)
        return NULL;
    char *end = reader->rest + strcspn(reader->rest, "\r\n");
    reader->line = skip_blanks(reader->rest); /* an indented line continues nothing */
    reader->rest = end + (end[0] == '\r' && end[1] == '\n') + (end[0] != '\0');
    *end = '\0';
    reader->line_number++;
    snprintf(start, (size_t)room, "%.*s\n", room - 3, reader->line);
    return start;
}

/* Gives the byte that the escape at `*from` stands for, and moves to its last character. 0 if it is none. */
static char read_escape(char **from)
{
    const char *at = *from;
    if (at[1] == '\\' || at[1] == '"')
        return *++*from;
    if (at[1] != 'x' || !isxdigit((unsigned char)at[2]) || !isxdigit((unsigned char)at[3]))
        return 0;
    *from += 3;
    return (char)strtol((char[]){at[2], at[3], '\0'}, NULL, 16);
}

static moe_status unquote(char *value)
{
    const char quote = value[0];
    char *from = value + 1;
    for (; *from != quote; from++) {
        char byte = *from;
        if (!byte)
            return MOE_REFUSE("the value has no closing %c; add one", quote);
        if (byte == '\\' && quote == '"')
            byte = read_escape(&from);
        if (!byte)
            return MOE_REFUSE(
                "between double quotes, a backslash begins \\\\, \\\" or \\xNN; use single quotes");
        *value++ = byte;
    }
    from += 1 + strspn(from + 1, BLANKS);
    if (*from && !strchr("#;", *from))
        return MOE_REFUSE("'%s' follows the closing quote; give each value a line of its own", from);
    *value = '\0';
    return MOE_OK;
}

/* Cuts off a comment, which follows a blank, and the blanks before it. */
static void trim(char *value)
{
    char *end = value;
    for (char *at = value; *at && !(strchr("#;", *at) && strchr(BLANKS, at[-1])); at++)
        if (!strchr(BLANKS, *at))
            end = at + 1;
    *end = '\0';
}

static moe_status read_setting(config_reader *reader, const char *name, const char *place)
{
    name += strspn(name, "-");
    const moe_option *option = moe_option_find(name);
    if (!option || (option->commands && !(option->commands & MOE_FOR_TRAIN)))
        return moe_option_refuse_name(name, MOE_FOR_TRAIN, "");
    if (option == moe_option_find("config"))
        return MOE_REFUSE("a config file cannot name another; copy its lines here");
    int *earlier_line = &reader->line_of[option - moe_option_table];
    if (*earlier_line && option->type != MOE_OPTION_PATHS)
        return MOE_REFUSE("%s is already set on line %d; remove one of the two", option->name, *earlier_line);
    *earlier_line = reader->line_number;

    char *value = skip_blanks(reader->line + strcspn(reader->line, "=:") + 1);
    if (*value == '"' || *value == '\'')
        MOE_TRY(unquote(value));
    else
        trim(value);
    return moe_option_set(reader->options, option, value, reader->source, place);
}

static int on_setting(void *context, const char *section, const char *name, const char *cut_value)
{
    (void)section; /* sections only group the lines for their reader */
    (void)cut_value;
    config_reader *reader = context;
    char place[512];
    if (reader->source == MOE_SOURCE_PRESET)
        snprintf(place, sizeof place, "%s", reader->name);
    else
        snprintf(place, sizeof place, "%s:%d", reader->name, reader->line_number);
    reader->status = read_setting(reader, name, place);
    if (reader->status != MOE_OK)
        moe_set_error("%s: %s", place, moe_error_message());
    return 1;
}

moe_status moe_options_read_text(moe_options *options, const char *text, const char *name, moe_source source)
{
    while (strncmp(text, BYTE_ORDER_MARK, strlen(BYTE_ORDER_MARK)) == 0)
        text += strlen(BYTE_ORDER_MARK);
    char *copy = strdup(text);
    if (!copy)
        return MOE_FAIL("out of memory");
    config_reader reader = {.options = options, .name = name, .source = source, .rest = copy};
    const int bad_line = ini_parse_stream(next_line, &reader, on_setting, &reader);
    free(copy);
    if (bad_line)
        return MOE_REFUSE(
            "%s:%d: this line is not 'name = value', '[section]' or a comment; a comment begins "
            "with #",
            name, bad_line);
    return reader.status;
}

/* `text` has room for twice the largest config. */
static moe_status load_text(const char *path, char *text)
{
    struct stat facts;
    if (stat(path, &facts) == 0 && !S_ISREG(facts.st_mode)) /* a pipe would be empty for the second reader */
        return MOE_REFUSE("%s is a folder or a pipe; give --config an INI file, which every rank can read",
                          path);
    FILE *file = fopen(path, "rb");
    size_t length = file ? fread(text, 1, LARGEST_CONFIG_BYTES, file) : 0;
    const int error = !file || ferror(file) ? errno : 0;
    if (file)
        fclose(file);
    if (error)
        return MOE_REFUSE("cannot read the config %s: %s; give --config an INI file", path, strerror(error));
    if (length == 0)
        return MOE_REFUSE("the config %s is empty; fill it in, or leave out --config", path);
    const bool is_whole = length < LARGEST_CONFIG_BYTES;
    MOE_TRY(moe_recode_utf16(path, text, &length));
    if (!is_whole || memchr(text, 0, length))
        return MOE_REFUSE("%s is not a config; give --config an INI file of 'name = value' lines in UTF-8",
                          path);
    text[length] = '\0';
    return MOE_OK;
}

moe_status moe_options_read_file(moe_options *options, const char *path)
{
    char *text = malloc(2 * (size_t)LARGEST_CONFIG_BYTES + 1);
    moe_status status = text ? load_text(path, text) : MOE_FAIL("out of memory");
    if (status == MOE_OK)
        status = moe_options_read_text(options, text, path, MOE_SOURCE_CONFIG);
    free(text);
    return status;
}

/* The bytes of the UTF-8 character at `text` that can stand in a line as it is, or 0 if it needs an escape.
 * A saved config is thus valid UTF-8, whatever its paths hold. */
static size_t plain_bytes(const char *text)
{
    return iscntrl((unsigned char)*text) || strchr("\"\\", *text) ? 0
                                                                  : moe_utf8_bytes(text, strnlen(text, 4));
}

static void write_path(FILE *out, const char *name, const char *path)
{
    bool is_plain = !strpbrk(path, " #;'") && !strstr(path, NO_BREAK_SPACE);
    for (const char *at = path; *at && is_plain; at += plain_bytes(at))
        is_plain = plain_bytes(at) > 0;
    fprintf(out, "%s = %s", name, is_plain ? "" : "\"");
    while (*path) {
        const size_t bytes = plain_bytes(path);
        if (bytes)
            fwrite(path, 1, bytes, out);
        else
            fprintf(out, "\\x%02x", (unsigned char)*path);
        path += bytes ? bytes : 1;
    }
    fputs(is_plain ? "\n" : "\"\n", out);
}

static void write_setting(FILE *out, const moe_options *options, const moe_option *option)
{
    if (option->type == MOE_OPTION_PATHS) {
        const moe_strings *paths = (const void *)((const char *)options + option->offset);
        for (int i = 0; i < paths->count; i++)
            write_path(out, option->name, paths->items[i]);
    } else if (option->type == MOE_OPTION_PATH || option->type == MOE_OPTION_TEXT) {
        if (!moe_option_is_open(options, option))
            write_path(out, option->name, *(char *const *)((const char *)options + option->offset));
    } else if (option->initial || !moe_option_is_open(options, option)) {
        char value[MOE_OPTION_TEXT_BYTES];
        moe_option_format(options, option, value);
        fprintf(out, "%s = %s\n", option->name, value);
    }
}

moe_status moe_options_write_rows(const moe_options *options, const bool rows[MOE_MAX_OPTIONS], char **text)
{
    size_t length = 0;
    FILE *out = open_memstream(text, &length);
    if (!out)
        return MOE_FAIL("out of memory");
    const char *unwritten_group = NULL;
    for (int row = 0; row < moe_option_count; row++) {
        const moe_option *option = &moe_option_table[row];
        if (option->group)
            unwritten_group = option->group;
        if (!rows[row])
            continue;
        if (unwritten_group)
            fprintf(out, "%s[%s]\n", ftell(out) ? "\n" : "", unwritten_group);
        unwritten_group = NULL;
        write_setting(out, options, option);
    }
    return fclose(out) == 0 ? MOE_OK : MOE_FAIL("out of memory");
}

moe_status moe_options_write_text(const moe_options *options, char **text)
{
    bool rows[MOE_MAX_OPTIONS] = {0};
    for (int row = 0; row < moe_option_count; row++)
        rows[row] = moe_option_table[row].life != MOE_OPTION_UNSAVED;
    return moe_options_write_rows(options, rows, text);
}
