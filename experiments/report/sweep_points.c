#include "experiments/report/sweep_points.h"

#include <ctype.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_NAMED = 12 };

static const struct {
    const char *field;
    const char *name, *title, *label; /* of its figures, if it has any */
} measures[MOE_MEASURES] = {
    [MOE_MEASURE_LOSS] = {"val_loss", "loss", "Validation loss", "final validation loss (nats/token)"},
    [MOE_MEASURE_SPEED] = {"tokens_per_s", "speed", "Speed", "speed (tokens/s)"},
    [MOE_MEASURE_IMBALANCE] = {"max_vio", "imbalance", "Load imbalance", "MaxVio (multiple of mean load)"},
    [MOE_MEASURE_PARAMETERS] = {.field = "parameters"},
    [MOE_MEASURE_ACTIVE_PARAMETERS] = {.field = "active_parameters"},
};

static moe_point over_seeds(const moe_sweep_point *point, moe_measure measure)
{
    moe_point result = {0, 0, NAN, NAN};
    int count = 0;
    for (const moe_sweep_run *run = point->runs; run < point->runs + point->run_count; run++) {
        const double value = moe_sweep_number(run->results, measures[measure].field);
        if (run->status != MOE_SWEEP_FINISHED || !isfinite(value))
            continue;
        result = (moe_point){0, result.y + value, fmin(result.low, value), fmax(result.high, value)};
        count++;
    }
    if (count == 0 || (measure == MOE_MEASURE_SPEED && point->shared_gpu))
        return (moe_point){0, NAN, NAN, NAN};
    return count == 1 ? (moe_point){0, result.y, NAN, NAN}
                      : (moe_point){0, result.y / count, result.low, result.high};
}

/* From the point's name, as a run's options are as planned, which --match may have changed. */
static void read_values(moe_contents *contents, const moe_strings *varied, moe_sweep_point *point)
{
    const char *rest = point->name;
    for (int option = 0; option < varied->count; option++) {
        rest += strcspn(rest, "=");
        rest += *rest == '=';
        const char *end = option + 1 < varied->count
                              ? strstr(rest, moe_contents_text(contents, " %s=", varied->items[option + 1]))
                              : NULL;
        const int length = (int)(end ? (size_t)(end - rest) : strlen(rest));
        point->values[option] = moe_contents_text(contents, "%.*s", length, rest);
        rest += length;
    }
}

moe_sweep_points moe_gather_points(moe_contents *contents, const moe_sweep *sweep)
{
    moe_sweep_points points = {sweep, moe_contents_allocate(contents, sweep->run_count, sizeof *points.items),
                               0};
    for (const moe_sweep_run *run = sweep->runs; points.items && run < sweep->runs + sweep->run_count;
         run++) {
        if (points.count == 0 || strcmp(run->point, run[-1].point) != 0)
            points.items[points.count++] =
                (moe_sweep_point){.name = moe_contents_text(contents, "%s", run->point), .runs = run};
        moe_sweep_point *point = &points.items[points.count - 1];
        point->run_count++;
        point->statuses[run->status]++;
        point->shared_gpu |= json_is_true(json_object_get(run->results, "shared_gpu")) ||
                             moe_sweep_number(run->results, "shared_gpu") > 0;
    }
    for (moe_sweep_point *point = points.items; point && point < points.items + points.count; point++) {
        for (moe_measure measure = 0; measure < MOE_MEASURES; measure++)
            point->measures[measure] = over_seeds(point, measure);
        point->values =
            (const char **)moe_contents_allocate(contents, sweep->varied.count, sizeof *point->values);
        if (!point->values)
            return (moe_sweep_points){sweep, NULL, 0};
        read_values(contents, &sweep->varied, point);
    }
    return points;
}

static int find_mark(const moe_tick *marks, int count, const char *label)
{
    int index = 0;
    while (index < count && strcmp(marks[index].label, label) != 0)
        index++;
    return index;
}

static int compare_marks(const void *a, const void *b)
{
    const double first = ((const moe_tick *)a)->value, second = ((const moe_tick *)b)->value;
    return (first > second) - (first < second);
}

/* Numbers lie to scale where their labels then have room; anything else is evenly spaced. */
static moe_axis option_axis(moe_contents *contents, moe_sweep_points points, int option, bool *are_numbers)
{
    moe_tick *marks = moe_contents_allocate(contents, points.count, sizeof *marks);
    moe_axis axis = {.label = moe_contents_text(contents, "%s", points.sweep->varied.items[option]),
                     .marks = marks};
    *are_numbers = true;
    for (int index = 0; marks && index < points.count; index++) {
        const char *text = points.items[index].values[option];
        long double value = 0;
        *are_numbers &= moe_read_number(text, &value);
        if (find_mark(marks, axis.mark_count, text) == axis.mark_count)
            marks[axis.mark_count++] = (moe_tick){(double)value, text};
    }
    if (axis.mark_count == 0)
        return axis;
    if (*are_numbers)
        qsort(marks, axis.mark_count, sizeof *marks, compare_marks);
    const double low = marks[0].value, high = marks[axis.mark_count - 1].value;
    double gap = 1, log_gap = low > 0;
    for (int index = 1; index < axis.mark_count; index++) {
        gap = fmin(gap, (marks[index].value - marks[index - 1].value) / (high - low));
        log_gap =
            low > 0 ? fmin(log_gap, log(marks[index].value / marks[index - 1].value) / log(high / low)) : 0;
    }
    const bool is_to_scale = *are_numbers && high > low && fmax(gap, log_gap) * axis.mark_count >= 0.3;
    axis.scale = is_to_scale && log_gap > gap + 1e-9 ? MOE_SCALE_LOG : MOE_SCALE_LINEAR;
    for (int index = 0; !is_to_scale && index < axis.mark_count; index++)
        marks[index].value = index;
    return axis;
}

/* Whether two points differ in nothing but one option. */
static bool share_a_line(moe_sweep_points points, int a, int b, int option)
{
    for (int other = 0; other < points.sweep->varied.count; other++)
        if (other != option && strcmp(points.items[a].values[other], points.items[b].values[other]) != 0)
            return false;
    return true;
}

static const char *line_name(moe_contents *contents, moe_sweep_points points, int point, int option)
{
    const char *name = "";
    for (int other = 0; other < points.sweep->varied.count; other++)
        if (other != option)
            name = moe_contents_text(contents, "%s%s%s=%s", name, name[0] ? " " : "",
                                     points.sweep->varied.items[other], points.items[point].values[other]);
    return name;
}

static void add_lines(moe_contents *contents, moe_figure *figure, moe_sweep_points points, int option,
                      moe_measure measure)
{
    const moe_axis *axis = &figure->x;
    bool *is_placed = moe_contents_allocate(contents, points.count, sizeof *is_placed);
    for (int first = 0, lines = 0; is_placed && first < points.count; first++) {
        if (is_placed[first])
            continue;
        moe_point *line = moe_add_plot(contents, figure, line_name(contents, points, first, option),
                                       lines < MOST_NAMED ? lines : MOE_STYLE_GREY, axis->mark_count);
        lines++;
        for (int mark = 0; line && mark < axis->mark_count; mark++)
            line[mark] = (moe_point){axis->marks[mark].value, NAN, NAN, NAN};
        for (int index = first; line && index < points.count; index++)
            if (!is_placed[index] && share_a_line(points, first, index, option)) {
                const int mark = find_mark(axis->marks, axis->mark_count, points.items[index].values[option]);
                line[mark] = points.items[index].measures[measure];
                line[mark].x = axis->marks[mark].value;
                is_placed[index] = true;
            }
    }
}

static const char *file_name(moe_contents *contents, const char *measure, const char *option)
{
    char name[64];
    snprintf(name, sizeof name, "%s-by-%s", measure, option);
    for (char *letter = name; *letter; letter++)
        *letter = isalnum((unsigned char)*letter) ? *letter : '-';
    return moe_contents_text(contents, "%s", name);
}

static void add_against(moe_contents *contents, moe_sweep_points points, int option, moe_measure measure)
{
    bool has_value = false, has_seeds = false, are_numbers = false;
    for (int index = 0; index < points.count; index++) {
        has_value |= isfinite(points.items[index].measures[measure].y);
        has_seeds |= isfinite(points.items[index].measures[measure].low);
    }
    const moe_axis axis = option_axis(contents, points, option, &are_numbers);
    if (!has_value || axis.mark_count == 0)
        return;
    const bool is_disturbed = measure == MOE_MEASURE_SPEED && points.sweep->jobs > 1;
    moe_figure *figure = moe_add_figure(
        contents,
        (moe_figure){
            .kind = MOE_FIGURE_POINTS,
            .name = file_name(contents, measures[measure].name, axis.label),
            .title = moe_contents_text(contents, "%s against %s%s", measures[measure].title, axis.label,
                                       is_disturbed ? " (disturbed by --jobs)" : ""),
            .caption =
                has_seeds
                    ? "The mean of the seeds that finished, with a whisker from the lowest to the highest."
                    : "One finished run a point.",
            .is_unjoined = !are_numbers,
            .x = axis,
            .y = {.label = measures[measure].label, .is_from_zero = measure != MOE_MEASURE_LOSS}});
    if (figure)
        add_lines(contents, figure, points, option, measure);
}

void moe_add_sweep_figures(moe_contents *contents, moe_sweep_points points)
{
    for (moe_measure measure = 0; measure < MOE_MEASURES && measures[measure].name; measure++)
        for (int option = 0; option < points.sweep->varied.count; option++)
            add_against(contents, points, option, measure);
}
