#include "experiments/training/learning_rate.h"

#include <math.h>
#include <sys/param.h>

enum { WSD_DECAY_DIVISOR = 5 }; /* it decays over the last fifth of a run */

/* A warm-up is chosen for fresh weights and for the first length of a run, and may be none. */
enum { LEAST_RAMP_STEPS = 20 };

static double scheduled_rate(const moe_options *options, int64_t step)
{
    if (step <= options->warmup)
        return options->lr * (double)step / (double)options->warmup;

    const int64_t wsd_start = options->steps - MAX(options->steps / WSD_DECAY_DIVISOR, 1);
    const int64_t start =
        options->schedule == MOE_SCHEDULE_WSD ? MAX(wsd_start, options->warmup) : options->warmup;
    if (options->schedule == MOE_SCHEDULE_CONSTANT || step <= start)
        return options->lr;

    const double progress = (double)(step - start) / (double)(options->steps - start);
    const double height =
        options->schedule == MOE_SCHEDULE_COSINE ? (1 + cos(M_PI * progress)) / 2 : 1 - progress;
    return options->min_lr + height * (options->lr - options->min_lr);
}

int64_t moe_ramp_steps(const moe_options *options)
{
    return MAX(options->warmup, LEAST_RAMP_STEPS);
}

double moe_learning_rate(const moe_options *options, moe_rate_ramp ramp, int64_t step)
{
    const double rate = scheduled_rate(options, step);
    const int64_t done = step - ramp.step, steps = moe_ramp_steps(options);
    if (ramp.step == 0 || done >= steps)
        return rate;
    return rate * (ramp.share + (1 - ramp.share) * (double)done / (double)steps);
}

/* Schedules that meet at this step join without a jump, so a ramp that is under way just goes on. */
moe_rate_ramp moe_ramp_after(const moe_options *before, moe_rate_ramp ramp, const moe_options *after,
                             int64_t step)
{
    const double rate = moe_learning_rate(before, ramp, step), wanted = scheduled_rate(after, step);
    if (wanted == scheduled_rate(before, step))
        return ramp;
    return rate < wanted ? (moe_rate_ramp){.step = step, .share = rate / wanted} : (moe_rate_ramp){0};
}

static bool divides(int64_t every, int64_t step)
{
    return every > 0 && step % every == 0;
}

bool moe_evaluates_after(const moe_options *options, int64_t step)
{
    return step == options->steps || divides(options->eval_every, step);
}

bool moe_saves_after(const moe_options *options, int64_t step)
{
    return step == options->steps || divides(options->checkpoint_every, step) ||
           moe_keeps_after(options, step);
}

bool moe_keeps_after(const moe_options *options, int64_t step)
{
    return divides(options->keep_every, step);
}

/* If it is not asked for now, two steps and an evaluation may pass before it is begun. A disk that is too
 * slow for the limit still leaves half of that to train in. */
bool moe_checkpoint_is_due(const moe_checkpoint_timer *timer, double now)
{
    const double age = now - timer->begun, wait = 2 * timer->step + timer->evaluation + timer->saving;
    return timer->limit > 0 && age + wait >= timer->limit && age - timer->saving >= timer->limit / 2;
}
