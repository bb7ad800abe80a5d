#include "experiments/training/progress.h"

#include "experiments/support/units.h"

#include <math.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#define CLEAR_LINE "\r\033[K"

static const double terminal_every_seconds = 0.1, plain_every_seconds = 10;

moe_progress moe_progress_begin(bool is_speaker)
{
    return (moe_progress){.is_speaker = is_speaker, .is_terminal = isatty(STDERR_FILENO)};
}

/* A line that wrapped could not be rewritten. */
static int usable_columns(void)
{
    struct winsize size = {0};
    return ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 1 ? size.ws_col - 1 : 79;
}

/* A line too long for the terminal loses its double spaces, and only then its end. */
static void fit_line(char *line, size_t columns)
{
    for (char *gap = strstr(line, "  "); gap && strlen(line) > columns; gap = strstr(gap, "  "))
        memmove(gap, gap + 1, strlen(gap));
    if (strlen(line) > columns)
        line[columns] = '\0';
}

static void print_step(moe_progress *progress, const moe_tally *tally)
{
    const double seconds_left = ceil(moe_tally_seconds_left(tally));
    moe_words left = moe_seconds_words(seconds_left);
    if (seconds_left < 60)
        snprintf(left.text, sizeof left.text, "%.0fs", seconds_left);
    char line[320], bubble[64] = "";
    if (moe_tally_bubble_share(tally) > 0)
        snprintf(bubble, sizeof bubble, "  bubble %s", moe_percent_words(moe_tally_bubble_share(tally)).text);
    snprintf(line, sizeof line, "step %lld/%lld  loss %.3f  %s tok/s  imbalance %.2f  comm %s%s  %s left",
             (long long)tally->state.step, (long long)tally->last_step, tally->state.loss,
             moe_count_words(moe_tally_tokens_per_second(tally)).text, moe_tally_imbalance(tally),
             moe_percent_words(moe_tally_communication_share(tally)).text, bubble, left.text);
    if (progress->is_terminal)
        fit_line(line, usable_columns());
    fprintf(stderr, progress->is_terminal ? CLEAR_LINE "%s" : "%s\n", line);
    progress->is_line_open = progress->is_terminal;
    progress->has_shown = true;
    progress->shown_seconds = moe_seconds();
}

void moe_progress_show_step(moe_progress *progress, const moe_tally *tally)
{
    const double every_seconds = progress->is_terminal ? terminal_every_seconds : plain_every_seconds;
    if (progress->is_speaker && (!progress->has_shown || tally->state.step == tally->last_step ||
                                 moe_seconds() - progress->shown_seconds >= every_seconds))
        print_step(progress, tally);
}

void moe_progress_show_evaluation(moe_progress *progress, const moe_tally *tally)
{
    const moe_run_state *state = &tally->state;
    if (!progress->is_speaker)
        return;
    fprintf(stderr, "%sstep %lld/%lld  validation loss %.4f  (best %.4f)\n",
            progress->is_line_open ? CLEAR_LINE : "", (long long)state->step, (long long)tally->last_step,
            state->val_loss, state->best_val_loss);
    if (progress->is_terminal)
        print_step(progress, tally);
}

void moe_progress_end(moe_progress *progress)
{
    if (progress->is_line_open)
        fputc('\n', stderr);
    progress->is_line_open = false;
}
