#include "experiments/training/schedule.h"

#include <math.h>
#include <sys/param.h>

enum { WSD_DECAY_DIVISOR = 5 }; /* it decays over the last fifth of a run */

double moe_learning_rate(const moe_options *options, int64_t step)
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
