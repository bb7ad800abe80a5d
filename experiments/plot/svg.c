#include "experiments/plot/svg.h"

#include "experiments/plot/markup.h"

#include <math.h>

enum { NARROW = 560, WIDE = 1144, EDGE = 8, KEY_WIDTH = 30, PATCH_KEY_WIDTH = 18, LEGEND_LINE = 18 };

/* Okabe and Ito's colours, which stay apart under the common kinds of colour blindness. */
static const char *const colours[] = {"#0072b2", "#d55e00", "#009e73", "#cc79a7",
                                      "#e69f00", "#56b4e9", "#333333"};
static const char *const dashes[] = {NULL, "7 3", "2 2", "9 3 2 3", "4 4", "13 3", "6 2 2 2 2 2", "2 5"};
static const char *const markers[] = {"m-4 0a4 4 0 1 0 8 0a4 4 0 1 0-8 0",
                                      "m-3.5-3.5h7v7h-7z",
                                      "m0-5l4.5 8h-9z",
                                      "m0-5l5 5-5 5-5-5z",
                                      "m0 5l4.5-8h-9z",
                                      "m-1.5-4.5h3v3h3v3h-3v3h-3v-3h-3v-3h3z"};
static const char *const hatchings[] = {"",       "M0 6L6 0", "M3 2.4v1.2",      "M0 0L6 6",
                                        "M3 0v6", "M0 3h6",   "M0 6L6 0M0 0L6 6"};

#define PICK(list, style) (list)[(size_t)(style) % (sizeof(list) / sizeof *(list))]

double moe_svg_width(const moe_figure *figure)
{
    return figure->is_wide ? WIDE : NARROW;
}

void moe_svg_begin(FILE *stream, const moe_figure *figure, double height)
{
    const double width = moe_svg_width(figure);
    fprintf(
        stream,
        "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"%.0f\" height=\"%.0f\" viewBox=\"0 0 %.0f %.0f\" "
        "font-family=\"Helvetica,Arial,'Liberation Sans',sans-serif\" font-size=\"%d\" fill=\"#222\" "
        "role=\"img\"",
        width, height, width, height, MOE_FONT);
    moe_write_element(stream, " aria-label=\"", figure->title, "\">\n");
    moe_write_element(stream, "<desc>", figure->caption, "</desc>\n");
    fprintf(stream, "<rect width=\"%.0f\" height=\"%.0f\" fill=\"#fff\"/>\n", width, height);
    fprintf(stream, "<text x=\"%d\" y=\"19\" font-size=\"14\" font-weight=\"bold\">", EDGE);
    moe_write_fitted(stream, figure->title, 15, width - 2 * EDGE);
    fputs("</text>\n", stream);
}

void moe_svg_text(FILE *stream, moe_svg_label label, const char *text)
{
    if (label.is_upright)
        fprintf(stream, "<text transform=\"translate(%.1f %.1f) rotate(-90)\"", label.x, label.y);
    else
        fprintf(stream, "<text x=\"%.1f\" y=\"%.1f\"", label.x, label.y);
    if (label.anchor != MOE_ANCHOR_START)
        fprintf(stream, " text-anchor=\"%s\"", label.anchor == MOE_ANCHOR_END ? "end" : "middle");
    if (label.font)
        fprintf(stream, " font-size=\"%d\"", label.font);
    if (label.fill)
        fprintf(stream, " fill=\"%s\"", label.fill);
    fputc('>', stream);
    moe_write_fitted(stream, text, label.font ? label.font : MOE_FONT,
                     label.width > 0 ? label.width : INFINITY);
    fputs("</text>\n", stream);
}

void moe_svg_line(FILE *stream, double x1, double y1, double x2, double y2, const char *colour)
{
    fprintf(stream, "<path d=\"M%.1f %.1fL%.1f %.1f\" stroke=\"%s\"/>\n", x1, y1, x2, y2, colour);
}

void moe_svg_ticks_below(FILE *stream, const moe_ruler *ruler, double y, double overhang)
{
    const double gap = 6, least = 60; /* a label up to this wide is never shortened */
    const double most = fmax(least, 0.88 * (ruler->to - ruler->from) / fmax(1, ruler->count) - gap);
    double taken = -INFINITY;
    for (int tick = 0; tick < ruler->count; tick++) {
        const char *text = moe_ruler_label(ruler, tick);
        const double x = moe_ruler_place(ruler, ruler->ticks[tick].value);
        const double half = fmin(moe_text_width(text, MOE_SMALL_FONT), most) / 2;
        const double middle = fmin(fmax(x, ruler->from - overhang + half), ruler->to + overhang - half);
        moe_svg_line(stream, x, y, x, y + 4, "#555");
        if (middle - half < taken + gap)
            continue;
        moe_svg_text(
            stream, (moe_svg_label){middle, y + 16, most, MOE_SMALL_FONT, .anchor = MOE_ANCHOR_MIDDLE}, text);
        taken = middle + half;
    }
}

void moe_svg_x_axis(FILE *stream, const moe_ruler *x, const char *label, double y)
{
    moe_svg_line(stream, x->from, y, x->to, y, "#555");
    moe_svg_ticks_below(stream, x, y, MOE_RIGHT_MARGIN - 2);
    moe_svg_text(stream,
                 (moe_svg_label){(x->from + x->to) / 2, y + 35, x->to - x->from, .anchor = MOE_ANCHOR_MIDDLE},
                 label);
}

const char *moe_svg_colour(int style)
{
    return style == MOE_STYLE_GREY ? "#bbb" : PICK(colours, style);
}

void moe_svg_dashes(FILE *stream, int style)
{
    fprintf(stream, " fill=\"none\" stroke=\"%s\" stroke-width=\"%s\" stroke-linejoin=\"round\"",
            moe_svg_colour(style), style == MOE_STYLE_GREY ? "1" : "1.6");
    if (style != MOE_STYLE_GREY && PICK(dashes, style))
        fprintf(stream, " stroke-dasharray=\"%s\"", PICK(dashes, style));
}

void moe_svg_marker_path(FILE *stream, int style, double x, double y)
{
    fprintf(stream, " d=\"M%.1f %.1f%s\" fill=\"%s\"", x, y, PICK(markers, style), moe_svg_colour(style));
}

/* Colours and hatchings would start over together, so the patch after the last is grey. */
static const char *patch_colour(int style)
{
    return moe_svg_colour(style == sizeof colours / sizeof *colours ? MOE_STYLE_GREY : style);
}

void moe_svg_hatchings(FILE *stream, const moe_figure *figure)
{
    fputs("<defs>", stream);
    for (const moe_plot *plot = figure->plots; plot; plot = plot->next)
        fprintf(stream,
                "<pattern id=\"%s-hatch%d\" width=\"6\" height=\"6\" patternUnits=\"userSpaceOnUse\">"
                "<rect width=\"6\" height=\"6\" fill=\"%s\"/>"
                "<path d=\"M0 0%s\" stroke=\"#fff\" stroke-opacity=\".6\"/></pattern>",
                figure->name, plot->style, patch_colour(plot->style), PICK(hatchings, plot->style));
    fputs("</defs>\n", stream);
}

void moe_svg_patch(FILE *stream, const moe_figure *figure, int style, const double box[4], const char *tip)
{
    fprintf(stream, "<rect x=\"%.1f\" y=\"%.1f\" width=\"%.1f\" height=\"%.1f\" fill=\"url(#%s-hatch%d)\">",
            box[0], box[1], box[2], box[3], figure->name, style);
    if (tip)
        moe_write_element(stream, "<title>", tip, "</title>");
    fputs("</rect>\n", stream);
}

static void draw_key(FILE *stream, const moe_figure *figure, int style, double x, double y)
{
    if (figure->kind == MOE_FIGURE_BARS) {
        moe_svg_patch(stream, figure, style, (double[]){x, y - 6, PATCH_KEY_WIDTH - 4, 12}, NULL);
        return;
    }
    fprintf(stream, "<path d=\"M%.1f %.1fh%d\"", x, y, KEY_WIDTH - 4);
    moe_svg_dashes(stream, style);
    fputs("/>\n", stream);
    if (figure->kind == MOE_FIGURE_POINTS || figure->has_markers) {
        fputs("<path", stream);
        moe_svg_marker_path(stream, style, x + (KEY_WIDTH - 4) / 2.0, y);
        fputs("/>\n", stream);
    }
}

double moe_svg_legend(FILE *stream, const moe_figure *figure)
{
    const double right = moe_svg_width(figure) - EDGE;
    const double key = figure->kind == MOE_FIGURE_BARS ? PATCH_KEY_WIDTH : KEY_WIDTH;
    double x = EDGE, y = MOE_TITLE_HEIGHT;
    bool has_grey = false;
    for (const moe_plot *plot = figure->plots; plot; plot = plot->next) {
        const bool is_grey = plot->style == MOE_STYLE_GREY;
        const char *name = is_grey ? "the others" : plot->name;
        if (!name[0] || (is_grey && has_grey))
            continue;
        has_grey |= is_grey;
        const double width = fmin(moe_text_width(name, MOE_FONT), right - EDGE - key);
        if (x > EDGE && x + key + width > right) {
            x = EDGE;
            y += LEGEND_LINE;
        }
        if (stream) {
            draw_key(stream, figure, plot->style, x, y + 8);
            moe_svg_text(stream, (moe_svg_label){.x = x + key, .y = y + 12, .width = width}, name);
        }
        x += key + width + 10;
    }
    return x > EDGE ? y + LEGEND_LINE : y;
}
